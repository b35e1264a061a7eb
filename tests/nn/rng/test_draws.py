"""Random draws under tp, in a world that has no seed."""

import random

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import raypar
from raypar import nn
from raypar.nn.collectives.mappings import all_objects
from tests.nn.oracle import close, on_device

PLAN = {"up": "column", "down": "row"}
NOISES = {
    "torch": torch.randn_like,
    "numpy": lambda x: x.new_tensor(np.random.rand(*x.shape)),
    "python": lambda x: torch.full_like(x, random.random()),
}


class Noisy(torch.nn.Module):
    """No name in it tells that it draws. Its width does not divide, so the ranks draw unequally much in the middle."""

    def __init__(self, kind="torch"):
        super().__init__()
        self.up, self.down, self.kind, self.masks = torch.nn.Linear(4, 65), torch.nn.Linear(65, 4), kind, []

    def forward(self, x):
        hidden = self.up(x + NOISES[self.kind](x))
        self.masks.append(mask := torch.rand_like(hidden) < 0.5)
        output = self.down(hidden * mask)
        return output + NOISES[self.kind](output)


def over(axis, tensor):
    return all_objects(tensor.detach().cpu(), raypar.current().group(axis))


@pytest.mark.parametrize("kind", NOISES)
def test_draws_are_equal_on_shared_activations_and_differ_on_shards_replicas_and_passes(world, kind):
    def run():
        model, x = nn.tensor_parallel(on_device(Noisy(kind)), PLAN), on_device(torch.ones(3, 4))
        outputs = []
        for _ in range(3):
            torch.rand(raypar.current().rank)  # One rank's own draws must not matter.
            outputs.append(model(x))
            assert torch.equal(*over("tp", outputs[-1]))
            assert not torch.equal(*over("tp", model.masks[-1][:, :32]))
            assert not torch.equal(*over("dp", outputs[-1]))
        assert not torch.equal(*outputs[1:])

    world.run(run)


def test_a_head_outside_the_sharded_model_draws_alike_too(world):
    def run():
        torch.seed()
        body = nn.tensor_parallel(on_device(Noisy()), PLAN)
        head = on_device(torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 9)))
        for _ in range(2):
            assert torch.equal(*over("tp", head(body(on_device(torch.ones(8, 4))))))

    world.run(run)


def test_a_pass_that_draws_nothing_leaves_the_generator_as_one_process_would(world):
    def run():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 4))
        model = nn.tensor_parallel(on_device(layers), {"0": "column", "1": "row"})
        torch.manual_seed(3)
        model(on_device(torch.ones(4)))
        assert torch.rand(2).equal(torch.rand(2, generator=torch.Generator().manual_seed(3)))

    world.run(run)


def test_activation_checkpointing_repeats_every_draw(world):
    def run():
        model, x = nn.tensor_parallel(on_device(Noisy()), PLAN), on_device(torch.ones(3, 4))
        model(x)
        gradients = []
        for forward in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
            torch.manual_seed(0)
            gradients.append(torch.autograd.grad(forward(x).square().sum(), list(model.parameters())))
        close(*gradients)

    world.run(run)
