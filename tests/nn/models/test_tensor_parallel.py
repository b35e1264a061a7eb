import copy
import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.collectives.mappings import all_objects
from raypar.nn.shards.spans import Shard, even_groups, spans_for, units_needed
from tests.nn import oracle
from tests.nn.oracle import assert_same, assert_same_step, close, on_device, pair, text, text_for, tiny


@settings(derandomize=True, deadline=None)
@given(pairs=st.integers(1, 8), group=st.integers(1, 8), unit=st.integers(1, 3), data=st.data())
def test_every_query_meets_its_own_key_and_every_row_has_one_owner(pairs, group, unit, data):
    heads = pairs * group
    ranks = data.draw(st.integers(1, heads))
    served = []
    for needed in units_needed(pairs, heads, ranks):
        groups = even_groups(needed)
        served += [needed[0] + each for each in groups for _ in range(len(needed) // len(groups))]
    assert served == [head // group for head in range(heads)]
    spans, width = spans_for([heads, pairs, pairs], heads, unit, ranks), (heads + 2 * pairs) * unit
    owned = [span for rank in range(ranks) for span, _ in Shard((width,), 0, spans, rank).pieces(owned=True)]
    assert sorted(row for span in owned for row in range(*span)) == list(range(width))


def _matches_one_process(name):
    (whole, sharded), batch = pair(name), text_for(name)
    expected, got = whole(**batch), sharded(**on_device(batch))
    close(got.logits, expected.logits)
    expected.loss.backward()
    got.loss.backward()
    assert_same_step(sharded, whole)
    if whole.get_output_embeddings() and whole.config.tie_word_embeddings:
        assert sharded.get_output_embeddings().weight is sharded.get_input_embeddings().weight
    return sum(each.numel() for each in sharded.parameters()) / sum(each.numel() for each in whole.parameters())


@pytest.mark.parametrize("name", oracle.MODELS)
def test_a_family_matches_one_process(world, name):
    assert max(world.with_layout("tp=4").run(_matches_one_process, name)) < 0.8


def test_eager_attention_and_transformers_own_generate_work_on_uneven_groups(world):
    def check():
        (whole, sharded), ids = pair("llama", attn_implementation="eager"), text()["input_ids"][:1, :2]
        return [
            each.generate(ids.to(each.device), max_new_tokens=6, min_new_tokens=6).tolist() for each in (whole, sharded)
        ]

    assert all(expected == got for expected, got in world.run(check))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(11, 6, padding_idx=10), torch.nn.Linear(6, 11)
        self.up, self.gate, self.down = torch.nn.Linear(6, 15), torch.nn.Linear(6, 15), torch.nn.Linear(15, 6)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids)
        return self.head(self.down(self.up(x) * self.gate(x).tanh()))


PLAN = {
    "words": "vocab",
    "[ug]*": functools.partial(nn.ColumnLinear, unit=3),
    "down": functools.partial(nn.RowLinear, unit=3),
    "head": nn.ColumnLinear,
}


def test_an_explicit_plan_and_the_sharded_loss_match_one_process_from_unequal_seeds(world):
    def check():
        torch.manual_seed(dist.get_rank())
        sharded = on_device(nn.tensor_parallel(Block(), PLAN))
        torch.manual_seed(0)
        whole, ids, targets = Block(), torch.tensor([[0, 10, 5], [9, 3, 3]]), torch.tensor([[10, -100, 0], [4, 6, 8]])
        for reduction in ("none", "sum", "mean"):
            expected = functional.cross_entropy(whole(ids).transpose(1, 2), targets, reduction=reduction)
            got = nn.vocab_cross_entropy(sharded(on_device(ids)), on_device(targets), reduction=reduction)
            close(got, expected)
        expected.backward()
        recorder = raypar.current().process.groups.fabric.epoch.recorder
        before = sum(each.count for each in recorder.traffic().tallies.values())
        got.backward()
        in_backward = sum(each.count for each in recorder.traffic().tallies.values()) - before
        assert_same_step(sharded, whole)
        ids, targets = on_device(ids), on_device(targets)
        close(copy.deepcopy(sharded)(ids), sharded(ids))
        for wrong in (lambda: sharded(ids + 1), lambda: nn.vocab_cross_entropy(sharded(ids), targets.abs())):
            with pytest.raises(IndexError, match="outside the vocabulary of 11"):
                wrong()
                torch.optim.SGD(sharded.parameters()).step()  # On a GPU, ids are read only now.
        return in_backward

    assert world.with_layout("tp=4").run(check) == [2] * 4  # `up` and `gate` share one all-reduce.


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"": nn.LocalSizes(4, ("n_heads",))}, "LocalSizes do not fit.*n_heads"),
        ({"dwon": "row"}, "matches no module. Did you mean 'down'"),
        ({"up": "colwise"}, "Use column, row"),
        ({"up": "column", "words": "vocab"}, "one tied weight"),
        ({"up": "column", "words": "row"}, "Cannot shard words: Only a plain Linear"),
        ({"up": functools.partial(nn.ColumnLinear, unit=5)}, "3 heads or columns cannot be shared among 4"),
        ({"up": functools.partial(nn.ColumnLinear, unit=4)}, "15 features is not made of"),
    ],
)
def test_a_bad_plan_is_explained_and_leaves_the_model_whole(world, plan, words):
    def check():
        torch.manual_seed(0)
        model = Block()
        whole = copy.deepcopy(model)
        with pytest.raises(raypar.UsageError, match=words):
            nn.tensor_parallel(model, plan)
        return str(model) == str(whole) and model.head.weight is model.words.weight

    assert all(world.with_layout("tp=4").run(check))


def test_dropout_is_equal_on_replicated_activations_and_differs_on_sharded_ones(world):
    def masks():
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 128), torch.nn.Dropout(), torch.nn.Linear(128, 64), torch.nn.Dropout()
        )
        nn.tensor_parallel(on_device(model), {"0": "column", "2": "row"})
        seen = []
        for index in (1, 3):
            model[index].register_forward_hook(lambda module, args, output: seen.append((output == 0).tolist()))
        torch.manual_seed(0)
        torch.rand(raypar.current().coords.tp)  # The ranks' own generators are out of step.
        model(on_device(torch.ones(4)))
        model(on_device(torch.ones(4)))
        return seen

    first, its_peer, other_replica, _ = world.run(masks)
    assert first[1::2] == its_peer[1::2]
    assert first[0] != its_peer[0] and first[0] != first[2] and first[1] != first[3] and first[1] != other_replica[1]


def test_activation_checkpointing_draws_the_same_dropout_again(world):
    def check():
        grads = []
        for recompute in (False, True):
            model = pair("gpt2", resid_pdrop=0.3, attn_pdrop=0.3, n_embd=40)[1]
            if recompute:
                model.gradient_checkpointing_enable()
            torch.manual_seed(5)
            output = model(**on_device(text()))
            output.loss.backward()
            grads.append([each.grad for each in model.parameters()])
        close(*grads)
        return all_objects(output.loss.item(), raypar.current().group("tp")), model.eval()(
            **on_device(text())
        ).loss.item()

    assert all(losses[0] == losses[1] != still for losses, still in world.run(check))


def test_fsdp_wraps_a_tensor_parallel_model(world, tmp_path):
    def check():
        from torch.distributed.fsdp import fully_shard

        (whole, sharded), batch = pair("llama"), text()
        fully_shard(sharded, mesh=raypar.current().mesh["dp"])
        whole(**batch).loss.backward()
        sharded(**on_device(batch)).loss.backward()
        assert_same_step(sharded, whole)
        nn.save(tmp_path, sharded)
        other = tiny("llama", seed=9)
        nn.load(tmp_path, other)
        assert_same(other, whole)

    assert world.run(check) == [None] * 4


class ShardedMlp(nn.ShardedLayer):
    """A layer of a user's own, as docs/models.md has it."""

    def __init__(self, whole):
        super().__init__(whole)
        self.register_shard("up", whole.up, dim=0)
        self.register_shard("down", whole.down, dim=1)

    def forward(self, x):
        hidden = (self.copy_to_tp_region(x) @ self.up.T).relu()
        return self.reduce_from_tp_region(hidden @ self.down.T)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Parameter(torch.randn(7, 4)), torch.nn.Parameter(torch.randn(4, 7))

    def forward(self, x):
        return (x @ self.up.T).relu() @ self.down.T


def test_a_parallel_layer_of_ones_own_trains_saves_and_loads(world, tmp_path):
    def on_rank():
        me = raypar.current()
        assert (me.size("tp"), me.size("tp", "dp"), me.size(), me.host_group("tp").size()) == (2, 4, 4, 2)
        assert me.peers("tp") == dist.get_process_group_ranks(me.group("tp"))
        torch.manual_seed(0)
        whole = torch.nn.Sequential(torch.nn.Linear(4, 4), Mlp()).to(me.device)
        model, x = nn.tensor_parallel(copy.deepcopy(whole), {"1": ShardedMlp}), torch.randn(3, 4).to(me.device)
        assert len(model[1].up) == (4, 3)[me.coords.tp]
        close(model(x), whole(x))
        assert list(nn.compare(model, x).unchecked) == ["1"]
        for either in (model, whole):
            either(x).square().sum().backward()
        assert_same_step(model, whole)
        nn.save(tmp_path, model)
        nn.load(tmp_path, loaded := torch.nn.Sequential(torch.nn.Linear(4, 4), Mlp()).to(me.device))
        assert_same(loaded, whole)

    world.run(on_rank)


class ScaledMlp(ShardedMlp):
    """With dropout, and a whole parameter that works on this rank's features."""

    def __init__(self, whole, sums_scale=True):
        super().__init__(whole)
        self.scale, self.drop, self.sums_scale = whole.scale, whole.drop, sums_scale

    def forward(self, x):
        self.mask = self.drop(torch.ones_like(hidden := self.copy_to_tp_region(x) @ self.up.T))
        scale = self.copy_to_tp_region(self.scale) if self.sums_scale else self.scale
        return self.reduce_from_tp_region((hidden * self.mask * scale).relu() @ self.down.T)


def _scaled_model():
    mlp = Mlp()
    mlp.scale, mlp.drop = torch.nn.Parameter(torch.tensor(2.0)), torch.nn.Dropout(0.5)
    return torch.nn.Sequential(mlp, torch.nn.Dropout(0.5)).to(raypar.current().device)


def test_a_layer_of_ones_own_draws_apart_inside_and_alike_after(world):
    def on_rank():
        model = nn.tensor_parallel(_scaled_model(), {"0": ScaledMlp})
        (output := model(torch.ones(32, 4, device=raypar.current().device))).sum().backward()
        return model[0].mask.flatten()[:96].tolist(), output.tolist(), float(model[0].scale.grad)

    first, second, *_ = world.run(on_rank)
    assert first[0] != second[0] and first[1:] == second[1:]


def test_a_layer_of_ones_own_may_not_lose_a_tensor_or_a_part_of_a_gradient(world):
    def on_rank():
        x = torch.ones(32, 4, device=raypar.current().device)
        with pytest.raises(raypar.UsageError, match=r"ShardedMlp must keep .* differs in scale"):
            nn.tensor_parallel(_scaled_model(), {"0": ShardedMlp})
        model = nn.tensor_parallel(_scaled_model(), {"0": lambda whole: ScaledMlp(whole, sums_scale=False)})
        with pytest.raises(raypar.UsageError, match=r"ScaledMlp\.scale is whole"):
            model(x).sum().backward()

    def on_other_inputs():
        model = nn.tensor_parallel(_scaled_model(), {"0": ScaledMlp})
        model(torch.full((3, 4), 1.0 + raypar.current().rank, device=raypar.current().device))

    world.run(on_rank)
    with pytest.raises(raypar.RankError, match="input"):
        world.run(on_other_inputs)
