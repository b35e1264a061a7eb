"""A user's plan is checked or refused, and a plan that an error suggests is exact."""

import copy
import threading
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import raypar
from raypar import nn
from tests.nn.oracle import assert_same, close, on_device

PAIR = {"up": "column", "down": "row"}


class Gated(torch.nn.Module):
    """With two parts, `up` fuses two projections, and a plain pair of column and row is wrong."""

    def __init__(self, parts, **attributes):
        super().__init__()
        self.up, self.down, self.parts = torch.nn.Linear(4, 8), torch.nn.Linear(8 // parts, 4), parts
        self.register_buffer("scale", torch.tensor(2.0))
        self.register_buffer("calls", torch.tensor(0))
        vars(self).update(attributes)

    def forward(self, x):
        self.calls += 1
        return self.down(torch.stack(self.up(x).chunk(self.parts, -1)).prod(0)) * self.scale


@pytest.mark.parametrize("kind", ["buffer", "lock", "graph", "compiled"])
def test_a_wrong_plan_is_found_whatever_the_block_holds_and_a_right_one_leaves_no_trace(world, kind):
    def run():
        def sharded(parts):
            held = {"lock": threading.Lock(), "graph": torch.ones(1, requires_grad=True) * 2}.get(kind)
            model = nn.tensor_parallel(on_device(Gated(parts, held=held)), PAIR)
            return torch.compile(model, backend="eager") if kind == "compiled" else model

        x = on_device(torch.arange(8.0).view(2, 4))
        wrong, right = sharded(2), sharded(1)
        for _ in range(2):
            with pytest.raises(raypar.UsageError, match="The plan is wrong: down gets other values"):
                wrong(x)
        right(x)
        assert right.calls == 1

    world.run(run)


def test_a_check_that_cannot_run_has_not_passed(world):
    class Fixed(Gated):
        def forward(self, x):
            return self.down(self.up(x).view(-1, 4).view(len(x), 4))  # It counts on tp=2.

    def run():
        x = on_device(torch.ones(2, 4))
        model = nn.tensor_parallel(on_device(Fixed(1)), PAIR)
        for _ in range(2):
            with pytest.raises(raypar.UsageError, match=r"cannot be checked: with whole layers.*check=False"):
                model(x)
        assert nn.tensor_parallel(on_device(Fixed(1)), PAIR, check=False)(x).shape == (2, 4)

    world.run(run)


def test_an_input_of_zeros_does_not_pass_for_a_check(world):
    def run():
        torch.nn.init.zeros_((whole := Gated(2)).up.bias)
        model = nn.tensor_parallel(on_device(whole), PAIR)
        model(on_device(torch.zeros(2, 4)))
        with pytest.raises(raypar.UsageError, match="The plan is wrong"):
            model(on_device(torch.ones(2, 4)))

    world.run(run)


class Scaled(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.up, self.down, self.by = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4), by
        self.beta, self.after = torch.nn.Parameter(torch.ones(())), torch.nn.LayerNorm(4)

    def forward(self, x):
        factor = {"beta": self.beta, "the input": x.mean(-1, keepdim=True), "nothing": 1}[self.by]
        return self.after(self.down(self.up(x).tanh() * factor)) * self.beta


@pytest.mark.parametrize("by", ["beta", "the input"])
def test_what_is_whole_and_would_get_a_partial_gradient_is_found(world, by):
    def run():
        x = on_device(torch.arange(8.0).view(2, 4))
        right, wrong = (nn.tensor_parallel(on_device(Scaled(each)), PAIR) for each in ("nothing", by))
        checkpoint(right, x, use_reentrant=False).sum().backward()
        with torch.no_grad():
            wrong(x)
        with pytest.raises(raypar.UsageError, match=f"{by}.* is whole, .* gradient would be partial"):
            wrong(x)

    world.run(run)


def test_weights_that_are_initialised_after_sharding_are_not_trained_as_twins(world):
    def run():
        model = nn.tensor_parallel(on_device(Gated(1)), PAIR)
        torch.nn.init.normal_(model.up.weight)
        with pytest.raises(raypar.UsageError, match="before it is sharded"):
            nn.optimizer(torch.optim.SGD, model).step()

    world.run(run)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Gated(2), Gated(1), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
        self.blocks[3].weight = self.blocks[2].weight
        self.norm, self.read, self.score = torch.nn.LayerNorm(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = self.norm(block(x))
        return self.score(x @ self.read.weight)


@pytest.mark.parametrize(
    "build",
    [
        Tied,
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 7, 0.0),
        lambda: torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Softmax(-1), torch.nn.Linear(7, 3)),
    ],
)
def test_a_plan_that_is_worked_out_leaves_whole_what_would_be_wrong(world, build):
    def run():
        torch.manual_seed(0)
        whole, x = on_device(build()), on_device(torch.randn(3, 4))
        with warnings.catch_warnings(action="ignore"):
            nn.tensor_parallel(model := copy.deepcopy(whole))
        outputs = [each(x) for each in (model, whole)]
        close(*outputs)
        sum(each.square().sum() for each in outputs).backward()
        assert_same(model, whole, grads=True)

    world.run(run)
