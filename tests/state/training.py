"""A small stateful trainer for any layout, with faults that go off once at a chosen point of a step."""

import collections
import ctypes
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import raypar
from raypar import nn
from raypar.nn.shards.inventory import inventory


class Injected(Exception):
    pass


def _raise():
    raise Injected


def _die_with_children():
    if os.fork() == 0:
        time.sleep(60)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {
    "raise": _raise,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "crash": lambda: ctypes.string_at(0),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "fork and kill": _die_with_children,
}


class Faults:
    """They are files in a folder, so that they are no part of any call or state."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def arm(self, point, rank, fault="kill", times=1):
        draft = self.folder / "draft"
        draft.write_text("\n".join([fault] * times))
        draft.replace(self.folder / f"{point}-{rank}")

    def are_spent(self):
        return not any(self.folder.glob("*-*"))

    def reach(self, point):
        me = raypar.current()
        file = self.folder / f"{'replay' if me.replaying and point != 'constructor' else point}-{me.rank}"
        if file.exists():
            fault, *rest = file.read_text().split("\n")
            file.write_text("\n".join(rest)) if rest else file.unlink()
            FAULTS[fault]()

    def state_dict(self):
        self.reach("snapshot")
        return {}

    def load_state_dict(self, state):
        pass


class Block(torch.nn.Module):
    def __init__(self, dropout, faults):
        super().__init__()
        self.up, self.down = torch.nn.Linear(6, 10), torch.nn.Linear(10, 6)
        self.dropout, self.reach = torch.nn.Dropout(dropout), faults.reach

    def forward(self, rows):
        self.reach("forward")
        rows = rows + self.dropout(self.down(self.dropout(self.up(rows).tanh())))
        if rows.requires_grad:
            rows.register_hook(lambda _: self.reach("backward"))
        return rows


class Unmarked:
    def __init__(self, faults, dropout=0.2):
        me = raypar.current()
        faults.reach("constructor")
        torch.manual_seed(0)
        self.faults, self.steps = faults, 0
        self.model = torch.nn.Sequential(*(Block(dropout, faults) for _ in range(3))).to(me.device)
        nn.tensor_parallel(self.model, {"*.up": "column", "*.down": "row"}, check=False)
        self.pipeline = nn.pipeline(self.model, loss=lambda out, part: ((out - part[1]).square().sum(), len(out)))
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, lr=0.01)
        self.optimizer.register_step_post_hook(lambda *_: faults.reach("step"))
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)

    @raypar.split(join="list")
    def step(self, batch):
        """Gradients add up over two calls, so that some are waiting at half the snapshots."""
        loss = self.pipeline.step(batch)
        self.steps += 1
        if self.steps % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
        return loss

    @raypar.readonly
    @raypar.split(join="list")
    def evaluate(self, batch):
        """With dropout on, it draws random numbers."""
        with torch.no_grad():
            return self.pipeline.step(batch)

    def train(self, first, count):
        for step in range(first, first + count):
            yield self.step(batch_of(step))

    @raypar.readonly
    def weights(self):
        return [each.detach().cpu().clone() for each in self.model.parameters()]


STATE = ("model", "optimizer", "schedule", "steps", "faults")


@raypar.stateful(*STATE, every=3)
class Trainer(Unmarked):
    pass


Rows = collections.namedtuple("Rows", "inputs targets")


def batch_of(step):
    dice = torch.Generator().manual_seed(step)
    return Rows(torch.randn(7, 6, generator=dice), torch.randn(7, 6, generator=dice))


def losses(trainer, steps):
    """Every third step is followed by a call that is not replayed."""
    found = []
    for step in steps:
        found.append(trainer.step(batch_of(step))[0])
        if step % 3 == 1:
            found.append(trainer.evaluate(batch_of(-step))[0])
    return found


def unbroken(world, faults, steps, **options):
    """The oracle: the losses and weights of a run with no fault, and with no part in snapshots."""
    trainer = world.spawn(Unmarked, faults, **options)
    return losses(trainer, range(steps)), trainer.weights()


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def in_one_process(steps):
    """The losses and weights of the same training with dropout off."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Block(0.0, SimpleNamespace(reach=lambda point: None)) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    found = []
    for step in range(steps):
        inputs, targets = batch_of(step)
        loss = (model(inputs) - targets).square().sum() / len(inputs)
        loss.backward()
        found.append(loss.item())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return found, model.state_dict()


def assert_one_processes_weights(world, trainer, whole):
    @raypar.readonly
    def blocks(it):
        return [(name, *block) for name, held in inventory(it.model).items() for block in held.blocks()]

    held = [each for own in world.run(blocks, trainer) for each in own]
    assert {name for name, _, _ in held} == whole.keys()
    for name, offsets, block in held:
        box = tuple(slice(start, start + size) for start, size in zip(offsets, block.shape, strict=True))
        torch.testing.assert_close(block, whole[name][box], rtol=1e-3, atol=1e-4)
