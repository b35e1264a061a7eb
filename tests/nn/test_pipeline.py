import collections
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.schedule import one_forward_one_backward
from tests.nn.oracle import assert_same, assert_same_step, close, own_rows, pair, text, text_for


@settings(derandomize=True, deadline=None)
@given(n=st.integers(0, 99), pp=st.integers(1, 9), vpp=st.none() | st.integers(1, 5))
def test_each_layer_has_one_owner(n, pp, vpp):
    stages = nn.partition_layers(n, pp, vpp)
    chunks = [stage[turn] for turn in range(vpp or 1) for stage in stages]
    assert [layer for chunk in chunks for layer in chunk] == list(range(n))
    assert max(map(len, chunks)) - min(map(len, chunks)) <= 1


@settings(derandomize=True, deadline=None)
@given(pp=st.integers(2, 6), vpp=st.integers(1, 4), count=st.integers(0, 14))
def test_the_schedule_ends_with_messages_in_order_and_few_open_passes(pp, vpp, count):
    """As on NCCL, the first send of each route waits for its receiver."""
    todo, routes, connected = [], collections.defaultdict(collections.deque), set()
    for stage in range(pp):
        passes, steps, open_passes = one_forward_one_backward(stage, pp, vpp, count), collections.deque(), 0
        assert len(set(passes)) == len(passes) == 2 * vpp * count
        for forward, chunk, index in passes:
            open_passes += 1 if forward else -1
            assert 0 <= open_passes <= (pp - stage if vpp == 1 else (vpp + 1) * pp)
            way = 1 if forward else -1
            if 0 <= chunk - way < pp * vpp:
                steps.append(("receive", (way, stage), (chunk, index)))
            if 0 <= chunk + way < pp * vpp:
                steps.append(("send", (way, (stage + way) % pp), (chunk + way, index)))
        todo.append(steps)
    while any(todo):
        before = sum(map(len, todo)), len(connected)
        for steps in filter(None, todo):
            verb, route, _ = steps[0]
            if verb == "receive":
                connected.add(route)
                if routes[route]:
                    assert routes[route].popleft() == steps.popleft()[2]
            elif route in connected:
                routes[route].append(steps.popleft()[2])
        assert (sum(map(len, todo)), len(connected)) != before


def _matches_one_process(name, rows, length, microbatches):
    (whole, sharded), batch, me = pair(name), text_for(name, rows=rows, length=length), raypar.current()
    pipeline, expected = nn.pipeline(sharded, microbatches=microbatches), whole(**batch)
    expected.loss.backward()
    close(pipeline.step(own_rows(batch)), expected.loss.item())
    assert_same_step(sharded, whole)
    logits = pipeline(own_rows(batch))
    if me.coords.pp == me.layout.pp - 1 and len(own_rows(batch["input_ids"])):
        close(logits, own_rows(expected.logits.detach()))
    else:
        assert logits is None
    return sum(each.numel() for each in sharded.parameters()) / sum(each.numel() for each in whole.parameters())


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
    shares = world.with_layout(layout).run(_matches_one_process, name, rows, length, microbatches)
    assert max(shares) < 0.9 or not ("pp" in layout or "tp" in layout)


def test_eight_ranks(local_ray):
    with raypar.launch("tp=2,dp=2,pp=2,vpp=2", device="cpu") as world:
        assert max(world.run(_matches_one_process, "llama", 5, 7, 2)) < 0.5
        assert max(world.with_layout("tp=2,cp=2,pp=2").run(_matches_one_process, "llama", 3, 7, 2)) < 0.5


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
        with pytest.raises(raypar.UsageError, match=r"Put its parts in a torch\.nn\.Sequential"):
            nn.pipeline(torch.nn.Linear(2, 2))
        with pytest.raises(raypar.UsageError, match="3 layers cannot fill 4 stages"):
            nn.pipeline(_sequential()[:3])

    assert world.with_layout("pp=4").run(check) == [None] * 4
