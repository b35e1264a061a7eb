"""A small model, the ways to parallelise it, and the same training in one process."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import raypar

STYLES = ("ddp", "fsdp", "tp", "fsdp+tp")


def batch(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step))


class Trainer:
    """With `style=None`, this is the oracle."""

    def __init__(self, style=None):
        torch.manual_seed(0)
        self.style = style or ""
        blocks = [nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2)]
        self.device = raypar.current().device if style else "cpu"
        self.layers = self.model = nn.Sequential(*blocks).to(self.device)
        if "tp" in self.style:
            for block in blocks:
                parallelize_module(block, raypar.current().mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if "fsdp" in self.style:
            for module in (*blocks, self.layers):
                fully_shard(module, mesh=raypar.current().mesh["dp"])
        if style == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.layers, process_group=raypar.current().group("dp"))
        self.optimizer = torch.optim.SGD(self.layers.parameters(), lr=0.1)

    def backward(self, step, culprit=None, where="backward"):
        def fail(*_):
            raise ArithmeticError("injected")

        def arm(module, args, output):
            fail() if where == "forward" else output.register_hook(fail)

        rows = batch(step).to(self.device)
        if "dp" in self.style:
            rows = rows.chunk(raypar.current().layout.dp)[raypar.current().coords.dp]
        hook = self.layers[0][1].register_forward_hook(arm) if self.style and raypar.current().rank == culprit else None
        try:
            self.optimizer.zero_grad()
            self.model(rows).square().mean().backward()
        finally:
            hook and hook.remove()

    def step(self):
        self.optimizer.step()

    def weights(self):
        return [_whole(each) for each in self.layers.parameters()]

    def gradients(self):
        return [_whole(each.grad) for each in self.layers.parameters()]


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train_and_compare(trainer, oracle, steps, size=4):
    for step in steps:
        for each in (trainer, oracle):
            each.backward(step)
            each.step()
        torch.testing.assert_close(trainer.gradients(), [oracle.gradients()] * size)
    torch.testing.assert_close(trainer.weights(), [oracle.weights()] * size)
