"""Trainers that a seed puts together from parts, as people write them, and the calls and faults that they then get.

`python -m tests.state.programs --programs 2000`. Each run must equal the unbroken one, or raise a clear error.
"""

import argparse
import collections
import copy
import dataclasses
import os
import random
import signal
import tempfile
import time
import types
import warnings
from pathlib import Path

from tests import loopback

loopback.confine()

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

import raypar  # noqa: E402
from raypar import nn  # noqa: E402
from tests.helpers import eventually  # noqa: E402

HANG_SECONDS = 120
CHOICES = {
    "parallel": ("own", "own", "ddp", "fsdp"),
    "dtype": (torch.float32, torch.float32, torch.bfloat16),
    "optimizer": ("adamw", "sgd", "shared"),
    "schedule": (None, "lambda", "plateau", "sequential"),
    "scaler": (False, False, True),
    "ema": (None, "dict", "module"),
    "lora": (False, False, True),
    "data": ("drawn", "loader", "sampler", "batches", "generator"),
    "dropout": (0.0, 0.2),
    "late": (None, None, "optimizer", "head", "all"),
    "holder": ("self", "dataclass", "closure"),
    "mark": ("bare", "bare", "listed"),
    "every": (None, 1, 3),
    "resumes": (False, True),
}
CALLS = {"step": 10, "evaluate": 2, "save": 2, "load": 1, "sample": 1, "change": 1}


class Injected(Exception):
    pass


def parts_of(seed):
    dice = random.Random(seed)
    parts = types.SimpleNamespace(**{name: dice.choice(values) for name, values in CHOICES.items()})
    if parts.data == "generator" and dice.random() < 0.8:
        parts.data = "batches"
    if parts.parallel == "fsdp":
        parts.optimizer, parts.scaler, parts.lora = "adamw", False, False
        parts.ema = parts.ema and "dict"
    if parts.parallel != "own" and parts.late == "head":
        parts.late = None
    parts.scaler &= parts.dtype is torch.float32 and parts.optimizer != "shared"
    return parts


@dataclasses.dataclass
class Held:
    model: object = None
    optimizer: object = None
    steps: int = 0


def counter():
    count = 0

    def add():
        nonlocal count
        count += 1
        return count

    return add


class Trainer:
    def __init__(self, parts, folder):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.parts, self.folder = parts, folder
        held = Held() if parts.holder != "self" else self
        self.get = (lambda: held) if parts.holder == "closure" else None
        self.held = held if parts.holder == "dataclass" else None
        held.model, held.optimizer, held.steps = None, None, 0
        self.count, self.history, self.dice, self.seconds = counter(), [], np.random.default_rng(0), 0.0
        self.schedule = self.scaler = self.ema = self.batches = None
        if parts.late != "all":
            self.build()
        if parts.resumes and held.optimizer and (folder / "checkpoint.json").exists():
            held.steps = nn.load(folder, held.model, held.optimizer)

    @property
    def own(self):
        return self.get() if self.get else self.held or self

    def build(self):
        parts, me = self.parts, raypar.current()
        layers = [
            torch.nn.Linear(6, 40),
            torch.nn.Dropout(parts.dropout),
            torch.nn.Linear(40, 6),
            torch.nn.Linear(6, 2),
        ]
        model = torch.nn.Sequential(*layers).to(me.device, parts.dtype)
        nn.tensor_parallel(model, {"0": "column", "2": "row"}, check=False)
        if parts.lora:
            import peft

            config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
            (model := peft.get_peft_model(model, config)).add_adapter("other", copy.deepcopy(config))
        if parts.parallel == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(
                model, process_group=me.group("dp"), find_unused_parameters=True
            )
        elif parts.parallel == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=me.mesh["dp"])
        self.own.model = model
        if parts.late != "optimizer":
            self.make_optimizer()
        if parts.ema == "module":
            self.ema = copy.deepcopy(getattr(model, "module", model)).requires_grad_(False)
        rows = TensorDataset(torch.randn(22, 6), torch.randn(22, 2))
        sampler = raypar.data.sampler(rows, drop_last=True) if parts.data in ("sampler", "batches") else None
        self.loader = DataLoader(rows, 4, shuffle=sampler is None, sampler=sampler)

    def make_optimizer(self):
        parts, model = self.parts, self.own.model
        trained = [each for each in model.parameters() if each.requires_grad]
        if parts.optimizer == "shared":
            optimizer = nn.optimizer(torch.optim.AdamW, model, lr=0.01)
        else:
            optimizer = (
                torch.optim.AdamW(trained, 0.01) if parts.optimizer == "adamw" else torch.optim.SGD(trained, 0.01, 0.9)
            )
        kinds = torch.optim.lr_scheduler
        if parts.schedule == "lambda":
            self.schedule = kinds.LambdaLR(optimizer, lambda step: 0.9**step)
        elif parts.schedule == "plateau":
            self.schedule = kinds.ReduceLROnPlateau(optimizer, patience=0)
        elif parts.schedule == "sequential":
            self.schedule = kinds.SequentialLR(
                optimizer, [kinds.LinearLR(optimizer), kinds.ExponentialLR(optimizer, 0.8)], [2]
            )
        self.own.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(raypar.current().device.type, growth_interval=2) if parts.scaler else None

    def next_batch(self):
        if self.parts.data == "drawn":
            return torch.tensor(self.dice.normal(size=(4, 6))), torch.randn(4, 2) + random.random()
        for _ in range(2):
            if self.batches is not None and (batch := next(self.batches, None)) is not None:
                return batch[1]
            if self.parts.data in ("sampler", "batches"):
                self.loader.sampler.set_epoch(self.own.steps)
            source = raypar.data.batches(self.loader) if self.parts.data == "batches" else self.loader
            self.batches = (each for each in enumerate(source)) if self.parts.data == "generator" else enumerate(source)
        return next(self.batches)[1]

    def step(self, fault=None):
        def reach(point):
            if fault and fault[:2] == (point, dist.get_rank()):
                FAULTS[fault[2]](self.folder)

        began, own = time.monotonic(), self.own
        reach("start")
        if own.model is None:
            self.build()
        if own.optimizer is None:
            self.make_optimizer()
        inputs, targets = (each.to(raypar.current().device, self.parts.dtype) for each in self.next_batch())
        loss = (own.model(inputs) - targets).float().square().mean()
        reach("forward")
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        if self.parts.parallel == "own":
            nn.reduce_gradients(own.model, 1)
        if self.scaler:
            self.scaler.unscale_(own.optimizer)
        reach("backward")
        own.steps += 1
        if self.scaler:
            self.scaler.step(own.optimizer)
            self.scaler.update()
        else:
            own.optimizer.step()
        own.optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        total = total.item() / dist.get_world_size()
        if self.schedule:
            self.schedule.step(*[total] * (self.parts.schedule == "plateau"))
        self.average()
        self.history.append({"step": self.count(), "loss": total})
        self.seconds = round(time.monotonic() - began, -3)
        reach("end")
        return total

    @torch.no_grad()
    def average(self):
        if self.parts.ema == "dict":
            earlier = self.ema or {}
            self.ema = {name: (each + earlier.get(name, each)) / 2 for name, each in self.own.model.named_parameters()}
        elif self.parts.ema == "module":
            for average, each in zip(self.ema.parameters(), self.own.model.parameters(), strict=False):
                average.data.lerp_(each.to(average.dtype), 0.5)

    @raypar.readonly
    def evaluate(self):
        """With dropout on, it draws random numbers."""
        if self.own.model is not None:
            with torch.no_grad():
                return self.own.model(torch.ones(1, 6).to(raypar.current().device, self.parts.dtype)).sum().item()

    def save(self):
        if self.own.optimizer is not None:
            nn.save(
                self.folder, self.own.model, self.own.optimizer, extra=self.own.steps, wait=bool(self.own.steps % 2)
            )
            nn.save(self.folder, self.own.model, self.own.optimizer, extra=self.own.steps)

    def load(self):
        if self.own.optimizer is not None and (self.folder / "checkpoint.json").exists():
            self.own.steps = nn.load(self.folder, self.own.model, self.own.optimizer)
        return self.own.steps

    def sample(self):
        if self.parts.lora and self.own.model is not None:
            model = getattr(self.own.model, "module", self.own.model)
            is_merged = any(getattr(each, "merged", False) for each in model.modules())
            model.base_model.set_adapter("other" if self.own.steps % 2 else "default", inference_mode=False)
            model.base_model.set_adapter("default")
            model.merge_adapter() if not is_merged and self.parts.dtype is torch.float32 else None
            self.merged = self.evaluate()
            model.unmerge_adapter() if self.parts.dtype is torch.float32 else None

    def change(self):
        if self.parts.late == "head" and not self.parts.lora:
            self.own.model[3] = torch.nn.Linear(6, 2).to(raypar.current().device, self.parts.dtype)
            self.make_optimizer()

    @raypar.readonly
    def all_of_it(self):
        tensors = [*(self.own.model.parameters() if self.own.model else ())]
        tensors += (
            (self.ema or {}).values() if self.parts.ema != "module" else self.ema.parameters() if self.ema else ()
        )
        local = [getattr(each, "_local_tensor", each).detach().float().cpu().clone() for each in tensors]
        rates = [float(each["lr"]) for each in self.own.optimizer.param_groups] if self.own.optimizer else []
        return {"tensors": local, "steps": self.own.steps, "history": self.history, "rates": rates}


def _raise(folder):
    raise Injected


def _wait(folder):
    (folder.parent / "waiting").touch()
    time.sleep(HANG_SECONDS)


def _die_once(folder):
    if not (mark := folder.parent / "died").exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {"error": _raise, "cancel": _wait, "death": _die_once}


def marked(parts):
    kind = type("Marked", (Trainer,), {})
    listed = ("history", "schedule") if parts.mark == "listed" else ()
    return raypar.stateful(*listed, every=parts.every)(kind) if listed or parts.every else raypar.stateful(kind)


def run_one(world, seed, deaths=False, resizes=()):
    """Returns "equal", or "refused" if a call was, clearly and with nothing lost."""
    parts, dice = parts_of(seed), random.Random(-seed - 1)
    calls = ["step", *dice.choices(list(CALLS), CALLS.values(), k=9), "step"]
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root)
        oracle = world.spawn(Trainer, parts, folder / "unbroken")
        expected = [getattr(oracle, name)() for name in calls]
        final = oracle.all_of_it()
        del oracle
        trainer, found, layout = world.spawn(marked(parts), parts, folder / "broken"), [], world.layout
        kinds = ["error", "error", "cancel", *["death"] * deaths]
        for name in calls:
            try:
                fault = None
                if dice.random() < 0.4:
                    point = dice.choice(["start", "forward", "backward", "end"])
                    fault = point, dice.randrange(layout.world_size), dice.choice(kinds)
                if fault and fault[2] == "death":
                    kinds.remove("death")
                    if name == "step":
                        found.append(trainer.step(fault))
                        continue
                    os.kill(world.ranks[fault[1]].pid, signal.SIGKILL)
                elif fault:
                    _fail(trainer, fault, folder)
                found.append(getattr(trainer, name)())
            except raypar.RankError as error:
                is_expected = parts.data == "generator" or (parts.late == "all" and parts.parallel != "own")
                if not (is_expected and "could not come back after a failure" in str(error)):
                    raise
                assert trainer.all_of_it()[0]["steps"] == 0
                return "refused"
        torch.testing.assert_close((found, trainer.all_of_it()), (expected, final), rtol=0, atol=0, equal_nan=True)
        if parts.mark == "listed" and parts.ema:  # A resize rebuilds what is not listed and cannot be carried.
            return "equal"
        return _resize(world, trainer, dice.choice(resizes), final) if resizes else "equal"


def _fail(trainer, fault, folder):
    future = trainer.step.submit(fault)
    if fault[2] == "cancel":
        eventually(lambda: future.done() or (folder / "waiting").exists(), HANG_SECONDS)
        (folder / "waiting").unlink(missing_ok=True)
        if future.cancel():
            return
    error = future.exception(HANG_SECONDS)
    if not isinstance(error.__cause__, Injected):
        raise error


def _resize(world, trainer, other, final):
    """There and back, which must leave all as it was."""
    layout = world.layout
    try:
        world.resize(other)
    except raypar.UsageError as error:
        assert "cannot be mapped" in str(error)
        return "equal, and not resized"
    assert [each["steps"] for each in trainer.all_of_it()] == [final[0]["steps"]] * world.layout.world_size
    world.resize(layout)
    torch.testing.assert_close(trainer.all_of_it(), final, rtol=0, atol=0, equal_nan=True)
    trainer.step()
    return "equal, and resized"


def run(world, seeds, deaths=0.0, resizes=()):
    """That share of the programs meets a death, and as many a resize to one of `resizes`."""
    tally = collections.Counter()
    for seed in seeds:
        dice = random.Random(f"faults {seed}")
        try:
            with warnings.catch_warnings(action="ignore"):
                tally[run_one(world, seed, dice.random() < deaths, resizes if dice.random() < deaths else ())] += 1
        except BaseException as error:
            error.add_note(f"Program {seed} under {world.layout}: {parts_of(seed)}")
            raise
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for number, (layout, others) in enumerate((("dp=2", ["dp=1", "tp=2"]), ("tp=2", ["dp=1", "dp=2"]))):
        with raypar.launch(layout, on_death="replace", spares=1) as world:
            seeds = range(args.seed + number, args.seed + args.programs, 2)
            for start in range(0, len(seeds), 25):
                print(layout, seeds[start], dict(run(world, seeds[start : start + 25], 0.05, others)), flush=True)


if __name__ == "__main__":
    from tests.state.programs import main  # So that the ranks import this module, and get no copy of it.

    main()
