import collections
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.training.schedule import one_forward_one_backward, steps
from tests.nn.oracle import assert_same, assert_same_step, close, own_rows, pair, step_matches_one_process, text


@settings(derandomize=True, deadline=None)
@given(n=st.integers(0, 99), pp=st.integers(1, 9), vpp=st.none() | st.integers(1, 5))
def test_each_layer_has_one_owner(n, pp, vpp):
    stages = nn.partition_layers(n, pp, vpp)
    chunks = [stage[turn] for turn in range(vpp or 1) for stage in stages]
    assert [layer for chunk in chunks for layer in chunk] == list(range(n))
    assert max(map(len, chunks)) - min(map(len, chunks)) <= 1


@settings(derandomize=True, deadline=None)
@given(pp=st.integers(1, 9), vpp=st.integers(1, 4), count=st.integers(0, 20))
def test_the_schedule_keeps_few_passes_open(pp, vpp, count):
    for stage in range(pp):
        passes, open_passes = one_forward_one_backward(stage, pp, vpp, count), 0
        assert len(set(passes)) == len(passes) == 2 * vpp * count
        for each in passes:
            open_passes += 1 if each.forward else -1
            assert 0 <= open_passes <= (pp - stage if vpp == 1 else (vpp + 1) * pp)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(pp=st.integers(2, 9), vpp=st.integers(1, 4), count=st.integers(0, 20), backward=st.booleans())
def test_the_schedule_ends_even_if_every_send_blocks_until_its_receive(pp, vpp, count, backward):
    todo = [collections.deque(steps(stage, pp, vpp, count, backward)) for stage in range(pp)]
    arrived, ran = set(), set()
    while any(todo):
        before = sum(map(len, todo))
        for own in filter(None, todo):
            action, each = own[0]
            if action == "run":
                assert each in arrived or not 0 <= each.moved(-1).chunk < pp * vpp
                ran.add(own.popleft().of)
            elif action == "send" and (other := todo[each.moved(1).chunk % pp])[0] == ("receive", each.moved(1)):
                assert own.popleft().of in ran
                arrived.add(other.popleft().of)
        assert sum(map(len, todo)) < before
    assert len(ran) == pp * vpp * count * (1 + backward)


@pytest.mark.parametrize(
    ("layout", "name", "rows", "length", "microbatches"),
    [
        ("tp=2,pp=2", "llama", 5, 7, 3),
        ("tp=2,pp=2,vpp=2", "gpt2", 5, 7, 3),
        ("pp=4", "llama", 2, 7, 8),
        ("pp=4,split_rank=2", "gpt2", 7, 7, 6),
        ("dp=2,pp=2,vpp=2", "qwen3", 5, 7, 2),
        ("dp=2,pp=2", "llama", 1, 7, 2),  # One share is empty.
        ("tp=2,pp=2", "bert", 5, 7, 2),
        ("dp=2,pp=2", "roberta", 5, 7, 2),
        ("tp=2,pp=2", "distilbert", 5, 7, 4),
        ("tp=2,dp=2", "phi3", 3, 7, None),
        ("cp=2,dp=2", "llama", 3, 7, 2),
        ("tp=2,cp=2", "mistral", 3, 7, 1),
        ("cp=2,pp=2", "gpt2", 3, 7, 2),
        ("cp=4", "qwen2", 3, 3, 1),  # Fewer tokens than ranks.
    ],
)
def test_a_step_matches_one_process(world, layout, name, rows, length, microbatches):
    shares = world.with_layout(layout).run(step_matches_one_process, name, rows, length, microbatches)
    assert max(shares) < 0.9 or not ("pp" in layout or "tp" in layout)


@pytest.mark.long
def test_eight_ranks(local_ray):
    with raypar.launch("tp=2,dp=2,pp=2,vpp=2") as world:
        assert max(world.run(step_matches_one_process, "llama", 5, 7, 2)) < 0.5
        assert max(world.with_layout("tp=2,cp=2,pp=2").run(step_matches_one_process, "llama", 3, 7, 2)) < 0.5


def test_packed_sequences_over_cp(world):
    def check():
        whole, sharded = pair("llama")
        batch = {"input_ids": text()["input_ids"][:1] + 0, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}
        close(nn.pipeline(sharded)(batch), whole(**batch, use_cache=False).logits)

    assert world.with_layout("tp=2,cp=2").run(check) == [None] * 4


def _sequential():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 5), torch.nn.ReLU(inplace=True), torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)]
    layers += [torch.nn.Linear(5, 5), torch.nn.Linear(5, 2)]
    layers[4].weight = layers[2].weight  # Tied between stages that hold no embedding.
    layers[0].requires_grad_(False)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("layout", ["pp=4", "dp=2,pp=2,vpp=3"])
def test_a_sequential_with_its_own_loss_accumulates_over_microbatches_of_any_shape(world, layout):
    def check():
        whole = _sequential()
        sharded = copy.deepcopy(whole)
        batches = [
            (torch.randn(rows, length, 3), torch.randn(rows, length, 2)) for rows, length in ((3, 2), (1, 5), (2, 1))
        ]
        pipeline = nn.pipeline(sharded, loss=lambda out, batch: ((out - batch[1]).square().sum(), out.numel()))
        own = [(own_rows(x), own_rows(y)) for x, y in batches]
        for _ in range(2):
            expected = functional.mse_loss(
                *(
                    torch.cat([each.flatten() for each in side])
                    for side in zip(*[(whole(x), y) for x, y in batches], strict=True)
                )
            )
            expected.backward()
            close(pipeline.step(own), expected.item())
        with torch.no_grad():
            close(pipeline.step(own), expected.item())
        assert_same_step(sharded, whole)

    assert world.with_layout(layout).run(check) == [None] * 4


class Trainer:
    def __init__(self):
        self.whole, self.model = pair("llama")
        self.pipeline = nn.pipeline(self.model, microbatches=3)

    def step(self, batch):
        self.model.zero_grad()
        return self.pipeline.step(batch)


def test_a_bad_batch_costs_only_its_step(world):
    trainer, good = world.with_layout("tp=2,pp=2,vpp=2").spawn(Trainer), text()
    before = trainer.step(good)
    with pytest.raises(raypar.RankError, match="Token id 99 is outside"):
        trainer.step({**good, "labels": torch.cat([good["labels"][:4], torch.full((1, 7), 99)])})
    with pytest.raises(raypar.RankError, match="equal numbers of rows"):
        trainer.step({**good, "labels": good["labels"][:2]})
    with pytest.raises(raypar.RankError, match=r"one stage of the model. Run it through nn.pipeline"):
        world.run(lambda it: it.model(**good), trainer)
    assert trainer.step(good) == before
    world.run(lambda it: assert_same(it.model, it.whole), trainer)


def test_what_cannot_be_cut_is_explained(world):
    def check():
        with pytest.raises(raypar.UsageError, match=r"Put them in a torch\.nn\.ModuleList"):
            nn.pipeline(torch.nn.Linear(2, 2))
        with pytest.raises(raypar.UsageError, match="3 layers cannot fill 4 stages"):
            nn.pipeline(_sequential()[:3])

    assert world.with_layout("pp=4").run(check) == [None] * 4


def test_tp_ranks_that_hold_different_models_are_refused(world):
    def build():
        torch.seed()
        with pytest.raises(raypar.UsageError, match=r"0\.weight differs between ranks 0 and 1.*nn\.tensor_parallel"):
            nn.pipeline(torch.nn.Sequential(torch.nn.Linear(4, 4)))

    world.run(build)
