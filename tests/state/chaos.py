"""Seeded faults in a training job, which must end with the unbroken run's weights.

`python -m tests.state.chaos --faults 10000 --deaths 300`
"""

import argparse
import collections
import ctypes
import gc
import os
import random
import signal
import tempfile
import threading
import time

from tests import loopback

loopback.confine()

import psutil  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import raypar  # noqa: E402
from tests.helpers import coordinator_pid  # noqa: E402
from tests.state.training import STATE, Faults, Unmarked, assert_same_bits, batch_of  # noqa: E402

HANG_SECONDS = 180
POINTS = ("forward", "backward", "step", "snapshot", "replay")


@raypar.stateful(*STATE)
class Trainer(Unmarked):
    """With the default interval between snapshots."""

    @raypar.split(join="list")
    def step_to(self, batch, step):
        assert self.steps == step, f"WRONG STATE: step {self.steps} for {step}"
        return self.step(batch)


def _step_then(trainer, fault, culprit):
    trainer.step(batch_of(0))
    if fault == "mismatch":
        dist.all_reduce(torch.ones(1 + (dist.get_rank() == culprit), device=raypar.current().device))
    else:
        time.sleep(HANG_SECONDS)


class Job:
    def __init__(self, world, faults, seed):
        self.world, self.faults, self.random = world, faults, random.Random(seed)
        self.trainer = world.spawn(Trainer, faults)
        self.losses = []

    def submit(self):
        return self.trainer.step_to.submit(batch_of(len(self.losses)), len(self.losses))

    def step(self):
        self.losses.append(self.submit().result(HANG_SECONDS)[0])

    def error(self, culprit):
        point = self.random.choice(POINTS[:4])
        self.faults.arm(point, culprit, "raise")
        if point == "snapshot":
            self.expect(
                self.world.submit(lambda it, _: it.step(batch_of(0)), self.trainer, self.world.submit(int)), culprit
            )
        while not self.faults.are_spent():
            if (future := self.submit()).exception(HANG_SECONDS):
                self.expect(future, culprit)
            else:
                self.losses.append(future.result()[0])

    def expect(self, future, culprit):
        error = future.exception(HANG_SECONDS)
        assert type(error) is raypar.RankError and error.rank == culprit and "Injected" in str(error), error

    def mismatch(self, culprit):
        error = self.world.submit(_step_then, self.trainer, "mismatch", culprit).exception(HANG_SECONDS)
        assert type(error) is raypar.CollectiveMismatch and culprit in error.ranks, error

    def cancel(self, culprit):
        future = self.world.submit(_step_then, self.trainer, "sleep", culprit)
        time.sleep(self.random.random() ** 2 * 0.15)  # It may be in the restore after the last fault.
        assert future.cancel(), future.exception()

    def death(self, culprit):
        """At a point of the step, or at any moment from outside. The victim may be the coordinator."""
        kind = self.random.choices(["inside", "outside", "two", "coordinator"], [10, 10, 2, 1])[0]
        before = self.world.events[-1:]
        pids = [each.pid for each in self.world.ranks]
        victims = {"inside": [], "outside": [pids[culprit]], "two": [pids[culprit], pids[culprit - 1]]}
        victims = victims[kind] if kind in victims else [coordinator_pid(self.world)]
        if kind == "inside":
            self.faults.arm(self.random.choice(POINTS[:3]), culprit, self.random.choice(["kill", "crash"]))
        timer = threading.Timer(self.random.random() * 0.1, lambda: [os.kill(each, signal.SIGKILL) for each in victims])
        timer.start()
        while timer.is_alive() or not self.faults.are_spent() or self.world.events[-1:] == before:
            self.step()
        self.step()


def run(world, faults, count, deaths, seed, every_tenth=lambda: None):
    job, tally = Job(world, faults, seed), collections.Counter()
    fatal = set(job.random.sample(range(count), deaths))
    for number in range(count):
        kind = "death" if number in fatal else job.random.choices(["error", "mismatch", "cancel"], [6, 2, 2])[0]
        try:
            getattr(job, kind)(job.random.randrange(world.layout.world_size))
            if job.random.random() < 0.5:  # Otherwise the next fault meets a world that is yet to be restored.
                job.step()
        except BaseException as error:
            error.add_note(f"Fault {number} ({kind}) of seed {seed}.")
            raise
        tally[kind] += 1
        if (number + 1) % max(1, count // 10) == 0:
            job.step()
            every_tenth()
    found = job.losses, job.trainer.weights()
    del job
    oracle = world.spawn(Unmarked, faults)
    assert_same_bits(found, ([oracle.step(batch_of(step))[0] for step in range(len(found[0]))], oracle.weights()))
    return tally, len(found[0])


def usage(world):
    """The most descriptors, threads and MiB of any rank; then of the coordinator, the snapshot store and the caller."""
    world.run(lambda: (gc.collect(), getattr(ctypes.CDLL(None), "malloc_trim", int)(0)))
    snapshot_stores = [each for each in psutil.Process().children(recursive=True) if _is_snapshot_store(each)]
    ranks = [psutil.Process(each.pid) for each in world.ranks]
    figures = []
    for processes in (ranks, [psutil.Process(coordinator_pid(world))], snapshot_stores, [psutil.Process()]):
        each = [(p.num_fds(), p.num_threads(), (p.memory_info().rss - p.memory_info().shared) >> 20) for p in processes]
        figures += [max(column) for column in zip(*each, strict=True)]
    print("descriptors, threads, MiB of a rank, the coordinator, the snapshot store, the caller:", figures, flush=True)
    return figures


def _is_snapshot_store(process):
    try:
        return "SnapshotStore" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--deaths", type=int, help="how many of the faults; by default 3%%")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", default="tp=2,dp=2")
    args, history = parser.parse_args(), []
    deaths = args.faults * 3 // 100 if args.deaths is None else args.deaths
    options = {"runtime_env": {"env_vars": {"MALLOC_TRIM_THRESHOLD_": "131072"}}, "on_death": "replace"}
    with tempfile.TemporaryDirectory() as folder, raypar.launch(args.layout, **options) as world:
        tally, steps = run(world, Faults(folder), args.faults, deaths, args.seed, lambda: history.append(usage(world)))
    print(f"{args.faults} faults in {steps} steps, with the unbroken run's losses and weights: {dict(tally)}")
    # Caches and allocators fill at first, and again in each new process.
    growth = [max(column[5:]) - max(column[:5]) for column in zip(*history, strict=True)]
    print("growth from the first half's most to the second's:", growth)
    assert all(each <= limit for each, limit in zip(growth, (16, 8, 24) * 4, strict=True)), "something leaks"


if __name__ == "__main__":
    main()
