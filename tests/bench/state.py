"""Recovery, snapshots and resizing while SmolLM2-135M is fine-tuned with AdamW, beside checkpoints and Ray Train."""

import contextlib
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ray
import torch

import raypar
from raypar import nn
from tests.bench.common import Result, timed
from tests.bench.training import MODEL, OPTIONS
from tests.helpers import eventually

LAYOUT = "tp=2"
ROWS, LENGTH = 2, 64
ROUNDS, REPLAYED = 3, 10
STEPS, KILLS = 100, (33, 83)


class Unmarked:
    def __init__(self):
        self.model = nn.from_pretrained(MODEL, dtype=torch.float32).train()
        self.pipeline = nn.pipeline(self.model)
        self.optimizer = nn.optimizer(torch.optim.AdamW, self.model, **OPTIONS)
        self.done = 0

    @raypar.one_result
    def step(self, _=None):
        """Returns how long it took."""
        began = time.perf_counter()
        rows = torch.randint(49152, (ROWS, LENGTH), generator=torch.Generator().manual_seed(self.done))
        self.pipeline.step({"input_ids": rows})
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1
        return time.perf_counter() - began

    @raypar.readonly
    def steps_done(self):
        return self.done

    def save(self, folder):
        nn.save(folder, self.model, self.optimizer, extra=self.done)

    def load(self, folder):
        self.done = nn.load(folder, self.model, self.optimizer)


@raypar.stateful
class Trainer(Unmarked):
    pass


def wait_for_spare(world):
    def ready(coordinator):
        return [each.worker for each in coordinator._world.pool.spares if each.modules > 0]

    (spare,) = eventually(lambda: ray.get(world._session.client.coordinator.__ray_call__.remote(ready)), 120)
    time.sleep(1)
    ray.get(spare.__ray_ready__.remote())


def kill(world):
    os.kill(world.ranks[1].pid, signal.SIGKILL)


def recovery(world, trainer, replayed=0):
    trainer.step(world.submit(int))  # A call that takes a future is not logged, so a snapshot follows it.
    for _ in range(replayed):
        trainer.step()
    if world._session.options.spares:
        wait_for_spare(world)
    return timed(lambda: (kill(world), trainer.steps_done()))


def with_checkpoints(folder, layouts):
    """The times of a save, of restarts with a load, and of a move through a checkpoint to each of the layouts."""

    def restart():
        kill(world)
        with contextlib.suppress(raypar.RankDied):
            trainer.steps_done()
        world.restart()
        trainer.load(folder)

    world = raypar.launch(LAYOUT)
    trainer = world.spawn(Unmarked)
    trainer.step()
    save = timed(lambda: trainer.save(folder))
    restarts = [timed(restart) for _ in range(ROUNDS - 1)]
    moves = []
    for layout in layouts:
        began = time.perf_counter()
        trainer.save(folder)
        world.close()
        world = raypar.launch(layout)
        trainer = world.spawn(Unmarked)
        trainer.load(folder)
        moves.append(time.perf_counter() - began)
    world.close()
    return save, restarts, moves


def _train_loop(config):
    import ray.train

    raypar.init(LAYOUT)
    trainer, folder = Unmarked(), Path(config["folder"])
    if (folder / "checkpoint" / "checkpoint.json").exists():
        trainer.load(folder / "checkpoint")
    if not (folder / "began").exists():
        (folder / "began").touch()
    while trainer.done < STEPS:
        killed = folder / f"killed-{trainer.done}"
        if trainer.done in KILLS and raypar.current().rank == 1 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.step()
        if trainer.done % config["every"] == 0 and trainer.done < STEPS:
            trainer.save(folder / "checkpoint")
    (folder / "ended").touch()
    ray.train.report({})


def ray_train(folder, every):
    """From its first step to its last."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    folder.mkdir()
    TorchTrainer(
        _train_loop,
        train_loop_config={"folder": str(folder), "every": every},
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=RunConfig(storage_path=str(folder), failure_config=FailureConfig(max_failures=len(KILLS))),
    ).fit()
    return (folder / "ended").stat().st_mtime - (folder / "began").stat().st_mtime


def with_kills(world, trainer):
    """Beside the time inside the same steps, since the machine's speed may drift from one run to the next."""

    def step(number):
        if number % 50 == KILLS[0]:
            kill(world)
        return trainer.step()

    # The interval between snapshots follows the time between failures, so the clock starts after two.
    for number in range(KILLS[0], STEPS):
        step(number)
    inside = []
    broken = timed(lambda: inside.extend(map(step, range(STEPS))))
    most = round(1.03 / 0.88, 2)  # 88% of the speed that an unbroken run is to have.
    return Result(
        "the same with a kill every 50 steps", [broken], "the time inside those steps", [sum(inside)], at_most=most
    )


def measure():
    layouts = ("pp=2", "tp=2,dp=2")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save, restarts, moves = with_checkpoints(folder / "checkpoint", layouts)
        peer = "`restart()` and `nn.load`"
        with raypar.launch(LAYOUT, on_death="replace", spares=1) as world:
            trainer = world.spawn(raypar.stateful(every=10**6)(type("Seldom", (Trainer,), {})))
            quick = [recovery(world, trainer) for _ in range(ROUNDS)]
            yield Result("from a kill to the next call, with a spare", quick, peer, restarts, at_least=8)
            replay = recovery(world, trainer, REPLAYED) - statistics.median(quick)
            print(f"A replay of {REPLAYED} steps added {replay:.1f} s.", file=sys.stderr)
        with raypar.launch(LAYOUT, on_death="replace") as world:
            trainer = world.spawn(Trainer)
            yield Result("the same with no spare", [recovery(world, trainer)], peer, restarts, at_least=1)
            for layout, move in zip(layouts, moves, strict=True):
                resize = timed(lambda layout=layout: world.resize(layout))
                yield Result(f"a resize to {layout}", [resize], "save, launch and load", [move], at_least=3)
        with raypar.launch(LAYOUT, on_death="replace", spares=1) as world:
            trainer = world.spawn(Trainer)
            wait_for_spare(world)
            inside = []
            unbroken = timed(lambda: inside.extend(trainer.step() for _ in range(STEPS)))
            name = f"{STEPS} steps with the default snapshots and digests"
            yield Result(name, [unbroken], "the time inside those steps", [sum(inside)], at_most=1.03)
            broken = with_kills(world, trainer)
        yield broken
        every = round(math.sqrt(2 * 50 * save / statistics.median(inside)))  # Young's optimum.
        theirs = ray_train(folder / "train", every)
        yield Result(broken.name, broken.ours, f"Ray Train, saving every {every} steps", [theirs], at_least=1)
