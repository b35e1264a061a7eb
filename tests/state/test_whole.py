"""What ordinary objects hold comes back after an error and after a death, as it would be in an unbroken run."""

import datetime
import io
import os
import signal
import time

import numpy as np
import pytest
import torch
import tqdm

import raypar


class Views:
    def __init__(self):
        self.given, self.steps = np.zeros(6).reshape(2, 3), 0

    def step(self):
        if not self.steps:
            self.array, self.tensor, self.source = np.zeros((4, 3), order="F"), torch.zeros(4), np.zeros(4)
            self.views = [
                self.given[1],
                self.array[::-1, :2],
                self.tensor[1:].numpy(),
                torch.from_numpy(self.source[1:]),
            ]
        self.steps += 1
        for each in self.views:
            each[0] += 1
        return [each.tolist() for each in (self.given, self.array, self.tensor, self.source)]


class Trained:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.steps = torch.nn.Linear(2, 1), 0
        self.optimizer = torch.optim.AdamW([self.model.weight])

    def step(self):
        self.steps += 1
        (loss := self.model(torch.ones(2)).sum()).backward()
        self.optimizer.step()
        self.model.zero_grad()
        return loss.item()


class Compiled(Trained):
    def __init__(self):
        super().__init__()
        self.model = torch.compile(self.model, backend="eager")


class Unfreezing(Trained):
    def step(self):
        if self.steps == 1:
            self.optimizer.add_param_group({"params": [self.model.bias]})
        return super().step()


class Timed(Trained):
    def step(self):
        self.mean, self.when = np.mean([time.time()]), datetime.datetime.now()
        return super().step()


class WithBar:
    def __init__(self):
        self.bar = tqdm.tqdm(total=9, file=io.StringIO())  # It can be pickled, and not read back.


class Hooked(Trained):
    def __init__(self):
        super().__init__()
        self.handle = self.model.weight.register_hook(lambda grad: grad * 0)


def step_and_fail(it):
    it.step()
    raise ArithmeticError


def test_ordinary_objects_come_back(local_ray):
    kinds = Views, Compiled, Unfreezing, Timed, Hooked
    expected = {kind: [it.step() for _ in range(5)] for kind in kinds for it in [kind()]}
    with raypar.launch("dp=1", on_death="replace", device="cpu") as world:
        held = {kind: world.spawn(raypar.stateful(every=2)(type(kind.__name__, (kind,), {}))) for kind in kinds}
        for step in range(5):
            if step == 3:
                os.kill(world.ranks[0].pid, signal.SIGKILL)
            for kind, it in held.items():
                if step in (1, 2):
                    with pytest.raises(raypar.RankError, match="ArithmeticError"):
                        world.run(step_and_fail, it)
                assert it.step() == [expected[kind][step]], kind
        for _ in range(2):
            with pytest.raises(raypar.RankError, match="removed one of its hooks"):
                world.run(lambda it: it.handle.remove(), held[Hooked])
        with pytest.raises(raypar.RankError, match=r"bar could not come back.*rebuilt=\['bar'\]"):
            world.spawn(raypar.stateful(type("Marked", (WithBar,), {})))
