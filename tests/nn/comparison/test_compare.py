"""`nn.compare` on sound models, and on planted faults."""

import functools

import pytest
import torch
from torch.nn import functional

import raypar
from raypar import nn
from raypar.nn.models import whole_copy
from tests import architectures
from tests.helpers import beyond_the_sample
from tests.nn.oracle import on_device, own_rows, pair, text, text_for

HEAD = 4


def compared(world, layout, function, *args):
    first, *others = world.with_layout(layout).run(function, *args)
    assert others == [first] * len(others)
    return first


def verdict(result):
    return result.module, result.kind, result.ranks


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)
        self.norm = torch.nn.LayerNorm(HEAD)

    def forward(self, hidden):
        query, key, value = (each.unflatten(-1, (self.heads, HEAD)) for each in self.qkv(hidden).chunk(3, -1))
        heads = (each.transpose(1, 2) for each in (self.norm(query), key, value))
        return hidden + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Unreduced(nn.RowLinear):
    def forward(self, input):
        return functional.linear(input, self.weight, self.bias)


class Unentered(nn.ColumnLinear):
    def forward(self, input):
        return functional.linear(input, self.weight, self.bias)


FUSED = functools.partial(nn.ColumnLinear, unit=HEAD, parts=3)
PLAN = {"qkv": FUSED, "out": functools.partial(nn.RowLinear, unit=HEAD), "norm": "shared"}


def attention(**changes):
    """Four layers, of which the third has the `changes` in its plan."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Attention() for _ in range(4)))
    plans = [PLAN, PLAN, PLAN | changes, PLAN]
    nn.tensor_parallel(
        on_device(model), {f"{at}.{name}": it for at, plan in enumerate(plans) for name, it in plan.items() if it}
    )
    for layer in model:
        layer.heads //= raypar.current().layout.tp
    if raypar.current().layout.pp > 1:
        nn.pipeline(model)
    return model


def tokens():
    return on_device(torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(raypar.current().coords.dp)))


@pytest.mark.parametrize(
    "name, layout",
    [
        ("llama", "tp=4"),
        ("qwen3", "tp=2,pp=2"),
        ("phi3", "tp=2,cp=2"),
        ("gpt2", "tp=2,pp=2,vpp=2"),
        ("bert", "tp=2,dp=2"),
        beyond_the_sample("mistral", "tp=4"),
        beyond_the_sample("distilbert", "tp=2,pp=2"),
    ],
)
def test_a_sound_model_has_no_difference_and_is_left_as_it_was(world, name, layout):
    def run():
        _, model = pair(name)
        batch = own_rows(text_for(name))
        direct = nn.compare(model, batch)
        assert direct.module is None and not direct.unchecked, direct
        nn.pipeline(model.train()).step(batch)
        before = [
            (each, each.clone(), each.grad, each.grad.clone()) for each in model.parameters() if each.grad is not None
        ]
        state = torch.get_rng_state()
        result = nn.compare(model, batch)
        assert all(each.equal(values) and each.grad is grad and grad.equal(sums) for each, values, grad, sums in before)
        assert all(each.training for each in model.modules()) or raypar.current().layout.pp > 1
        assert state.equal(torch.get_rng_state())
        return result

    result = compared(world, layout, run)
    assert verdict(result) == (None, None, []) and not result.unchecked and 0 < result.error < 2e-5
    assert "sharded blocks agree" in str(result)


@pytest.mark.parametrize(
    "name, layout, options",
    [
        ("mixtral", "tp=2,dp=2,ep=2", {}),
        ("gpt_oss", "dp=4,ep=2,etp=2", {}),
        ("gemma2", "tp=2,pp=2", {"sequence_parallel": True}),
        ("qwen3", "tp=4", {"dtype": "bfloat16"}),
    ],
)
def test_experts_shared_tokens_lora_and_16_bits_are_no_difference(world, tmp_path, name, layout, options):
    def run():
        import peft

        model = nn.from_pretrained(tmp_path, **options)
        nn.pipeline(model)
        plain = nn.compare(model, own_rows(text()))
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return plain, nn.compare(peft.get_peft_model(model, config), own_rows(text()))

    assert architectures.save(name, tmp_path) is None
    for result in compared(world, layout, run):
        assert result.module is None and not result.unchecked and result.error > 0, result


@pytest.mark.parametrize(
    "layout, changes, module, kind, ranks, words",
    [
        ("tp=2,dp=2", {}, None, None, [], "4 sharded blocks agree"),
        ("tp=2,dp=2", {"qkv": "column"}, "2.out", "output", [0, 1, 2, 3], "needs parts="),
        ("tp=2,pp=2", {"qkv": "column"}, "2.out", "output", [2, 3], "needs parts="),
        ("tp=2,pp=2", {"out": functools.partial(Unreduced, unit=HEAD)}, "2.out", "output", [2, 3], "sum its output"),
        ("tp=4", {"norm": None}, "2.norm", "gradient", [0, 1, 2, 3], "'shared'"),
        ("tp=4", {"qkv": functools.partial(Unentered, unit=HEAD, parts=3)}, "2", "gradient", [0, 1, 2, 3], "its input"),
    ],
)
def test_a_wrong_plan_and_a_missing_reduction_are_named(world, layout, changes, module, kind, ranks, words):
    result = compared(world, layout, lambda: nn.compare(attention(**changes), tokens()))
    assert verdict(result) == (module, kind, ranks) and words in str(result), result
    assert module is None or result.error > 0.05


def test_in_a_sequential_the_module_that_mixes_features_is_named(world):
    def run():
        linear = functools.partial(torch.nn.Linear, 16, 16)
        model = torch.nn.Sequential(
            linear(), torch.nn.GELU(), linear(), linear(), torch.nn.Softmax(-1), linear(), linear()
        )
        plan = {"0": "column", "2": "row", "3": "column", "5": "row", "6": "column"}
        wrong = nn.compare(nn.tensor_parallel(on_device(model), plan, check=False), tokens())
        model[4] = torch.nn.Tanh()
        return wrong, nn.compare(model, tokens())

    wrong, mended = compared(world, "tp=4", run)
    assert verdict(wrong) == ("4", "output", [0, 1, 2, 3]) and "each feature or head by itself" in str(wrong)
    assert "3 sharded blocks agree" in str(mended)


@pytest.mark.parametrize(
    "layout, rank, name, change",
    [
        ("dp=4", 0, "model.layers.3.mlp.up_proj.weight", 1e-6),
        ("tp=2,dp=2", 3, "model.layers.1.input_layernorm.weight", 0.01),
        ("tp=2,pp=2", 3, "lm_head.weight", 0.02),
    ],
)
def test_a_drifted_replica_is_named_with_its_rank(world, layout, rank, name, change):
    def run():
        _, model = pair("llama")
        nn.pipeline(model)
        if raypar.current().rank == rank:
            model.get_parameter(name).data.mul_(1 + change)
        return nn.compare(model, text())

    result = compared(world, layout, run)
    module = name.removesuffix(".weight").replace("lm_head", "model.embed_tokens")
    assert verdict(result) == (module, "weight", [rank]) and result.error == pytest.approx(change, rel=0.1)


def test_gradients_that_were_never_reduced_are_named(world):
    def run():
        model = attention()
        model(tokens()).sum().backward()
        unreduced = nn.compare(model, tokens())
        nn.reduce_gradients(model, 1)
        return unreduced, nn.compare(model, tokens())

    unreduced, reduced = compared(world, "tp=2,dp=2", run)
    assert verdict(unreduced) == ("0.qkv", "gradient", [2]) and "reduce_gradients" in str(unreduced)
    assert reduced.module is None


def test_a_change_on_one_tp_rank_is_named(world):
    def run():
        model = attention()
        model[1].out.register_forward_hook(lambda module, args, output: output + (raypar.current().rank == 1))
        first = nn.compare(model, tokens())
        model = attention()
        model.insert(2, torch.nn.Identity())
        model[2].register_forward_hook(lambda module, args, output: output + (raypar.current().rank == 1))
        return first, nn.compare(model, tokens())

    inside, between = compared(world, "tp=2,dp=2", run)
    assert verdict(inside) == ("1.out", "output", [1]) and verdict(between) == ("3", "input", [0, 1])


class Root(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, input):
        return input + 0 * (input * 0 + (self.shift if raypar.current().rank == 3 else 1)).sqrt()


@pytest.mark.parametrize("layout", ["dp=4", "tp=2,pp=2"])
@pytest.mark.parametrize("shift, words", [(-1, "in its output"), (0, "SqrtBackward0")])
def test_the_first_nan_is_named_forward_and_backward(world, layout, shift, words):
    def run():
        model = attention()
        if isinstance(model[2], Attention):
            model[2].norm = torch.nn.Sequential(model[2].norm, Root(shift))
        return nn.compare(model, tokens())

    result = compared(world, layout, run)
    assert verdict(result) == ("2.norm.1", "nan", [3]) and words in str(result), result


def test_a_nan_in_a_weight_or_the_batch_is_named(world):
    def run():
        model = attention()
        batch = tokens()
        batch[0, 0, 0] = torch.nan if raypar.current().coords.dp else 0
        in_batch = nn.compare(model, batch)
        model[1].out.weight.data[0, 0] = torch.inf if raypar.current().rank == 2 else 0
        return in_batch, nn.compare(model, tokens())

    in_batch, in_weight = compared(world, "tp=2,dp=2", run)
    assert verdict(in_batch) == ("", "nan", [2, 3]) and verdict(in_weight) == ("1.out", "nan", [2])


def test_only_one_block_at_a_time_is_whole(world):
    def run():
        _, model = pair("llama")
        made, most = [], 0

        def counting(layer, name):
            nonlocal most
            made.append(
                torch.multiprocessing.reductions.StorageWeakRef((tensor := real(layer, name)).untyped_storage())
            )
            most = max(most, sum(not each.expired() for each in made if each not in own))
            return tensor

        own = {torch.multiprocessing.reductions.StorageWeakRef(each.untyped_storage()) for each in model.parameters()}
        real, whole_copy.gathered = whole_copy.gathered, counting
        try:
            nn.compare(model, text())
        finally:
            whole_copy.gathered = real
        return most

    assert compared(world, "tp=4", run) == 7  # An attention's four weights, and three sharded biases.


def test_a_block_that_cannot_run_whole_is_listed(world):
    def run():
        model = attention()
        model[1].forward = functools.partial(lambda self, x: self.out(self.qkv(x).view(2, 5, 3, 8)[:, :, 0]), model[1])
        return nn.compare(model, tokens())

    result = compared(world, "tp=2,dp=2", run)
    assert result.module is None and list(result.unchecked) == ["1"] and "1 could not be run whole" in str(result)
