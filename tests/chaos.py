"""Seeded chaos: faults at random moments in real traffic. `python -m tests.chaos --faults 1000 --seed 0`."""

import argparse
import collections
import concurrent.futures
import ctypes
import gc
import os
import random
import re
import signal
import threading
import time

from tests import loopback

loopback.confine()

import psutil  # noqa: E402
import ray  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import raypar  # noqa: E402
from tests.faults import FAULTS, ON_NCCL, Injected  # noqa: E402
from tests.helpers import assert_works  # noqa: E402
from tests.models import STYLES, Trainer  # noqa: E402

HANG_SECONDS = 60


def traffic(rounds):
    """Checked collectives and messages on every group. With `rounds=None`, for ever."""
    me, step = raypar.current(), 0
    while rounds is None or step < rounds:
        step += 1
        for axes in (("tp",), ("dp",), ()):
            members = me.layout.group_of(me.rank, *axes)
            value = torch.full((7 ** (step % 7),), float(me.rank + step), device=me.device)
            if work := dist.all_reduce(value, group=me.group(*axes), async_op=step % 2 == 0):
                work.wait()
            assert value.eq(sum(members) + step * len(members)).all(), "WRONG RESULT"
        got = torch.zeros(1000, device=me.device)
        ring = [(dist.isend, got + me.rank + step, (me.rank + 1) % 4), (dist.irecv, got, (me.rank - 1) % 4)]
        works = dist.batch_isend_irecv([dist.P2POp(*each) for each in ring])
        assert all(work.wait() for work in works) and got.eq((me.rank - 1) % 4 + step).all(), "WRONG RESULT"


def traffic_then(rounds, fault, culprit, delay):
    traffic(rounds)
    fault(culprit, delay)


def traffic_until_struck(culprit, delay):
    """The culprit raises between any two of its own lines, with its peers anywhere in their collectives."""

    def strike(number, frame):
        # It fires until it is felt: Python ignores an exception that is raised in a finalizer.
        if frame.f_code is traffic.__code__:
            raise Injected("struck")

    if dist.get_rank() == culprit:
        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, delay + 1e-3, 1e-3)
    try:
        traffic(None)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def stream_of_traffic(culprit, fail_at):
    for step in range(100):
        if (step, dist.get_rank()) == (fail_at, culprit):
            raise Injected
        traffic(1)
        yield step


class Chaos:
    def __init__(self, world, seed):
        self.world, self.random = world, random.Random(seed)
        self.trainers = {style: world.spawn(Trainer, style) for style in STYLES}
        on_nccl = world.run(dist.get_backend)[0] == "nccl"
        self.faults = ON_NCCL if on_nccl else list(FAULTS)
        self.oracle = Trainer()
        self.oracle.backward(0)

    def expect(self, future, kind, culprit, words=""):
        error = future.exception(HANG_SECONDS)
        assert type(error) is kind and re.search(words, str(error)), error
        if kind is raypar.CollectiveMismatch:
            assert culprit in error.ranks, error
        else:
            assert error.rank == culprit and not getattr(error, "others", ()), error

    def moment(self):
        return self.random.choice([0, 0, 0.002, 0.01, 0.05]) * self.random.random()

    def listed(self, culprit):
        fault = FAULTS[self.random.choice(self.faults)]
        future = self.world.submit(traffic_then, self.random.randrange(3), fault.run, culprit, self.moment())
        self.expect(future, fault.error, culprit, fault.words)

    def struck(self, culprit):
        self.expect(
            self.world.submit(traffic_until_struck, culprit, self.moment() * 2), raypar.RankError, culprit, "struck"
        )

    def training(self, culprit):
        trainer = self.trainers[self.random.choice(STYLES)]
        self.expect(
            trainer.backward.submit(1, culprit, self.random.choice(["forward", "backward"])), raypar.RankError, culprit
        )
        trainer.backward.submit(0).result(HANG_SECONDS)
        torch.testing.assert_close(trainer.gradients(), [self.oracle.gradients()] * 4)
        torch.testing.assert_close(trainer.weights(), [self.oracle.weights()] * 4)

    def cancel(self, culprit):
        future = self.world.submit(traffic, None)
        time.sleep(self.moment() * 3)
        assert future.cancel(), future.exception()

    def ctrl_c(self, culprit):
        timer = threading.Timer(self.moment() * 3, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            self.world.run(traffic, None)
        except KeyboardInterrupt:
            return

    def stream(self, culprit):
        fail_at, leave_at, seen = self.random.randrange(4), self.random.randrange(4), 0
        try:
            for seen, step in enumerate(self.world.stream(stream_of_traffic, culprit, fail_at), 1):
                assert step == [seen - 1] * 4
                if seen > leave_at:
                    break
        except raypar.RankError as error:
            assert (error.rank, seen) == (culprit, fail_at), error

    def killed(self, culprit):
        future = self.world.submit(traffic, None)
        time.sleep(self.moment() * 3)
        os.kill(self.world.ranks[culprit].pid, self.random.choice([signal.SIGKILL, signal.SIGSEGV]))
        self.expect(future, raypar.RankDied, culprit)
        self.world.restart()

    def frozen(self, culprit):
        future, pid = self.world.submit(traffic, None), self.world.ranks[culprit].pid
        time.sleep(self.moment() * 3)
        os.kill(pid, signal.SIGSTOP)
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                error = pool.submit(self.world.check, 1).exception(HANG_SECONDS)
            assert isinstance(error, raypar.RankTimeout) and error.missing == [culprit], error
            assert future.cancel(), future.exception()
        finally:
            os.kill(pid, signal.SIGCONT)


def run(world, faults, seed, fatal, every_hundred=lambda: None):
    chaos, tally = Chaos(world, seed), collections.Counter()
    weights = {"listed": 50, "struck": 15, "training": 10, "cancel": 10, "ctrl_c": 10, "stream": 5, "frozen": 0.5}
    weights = {"killed": 1, "listed": 1, "struck": 1} if fatal else weights
    for number in range(faults):
        (kind,) = chaos.random.choices(list(weights), list(weights.values()))
        try:
            getattr(chaos, kind)(chaos.random.randrange(4))
            if chaos.random.random() < 0.7:  # Otherwise the next fault meets a world that is still recovering.
                world.submit(traffic, 1).result(HANG_SECONDS)
        except BaseException as error:
            error.add_note(f"Fault {number} ({kind}) of seed {seed}.\n" + "\n".join(world.stacks()))
            raise
        tally[kind] += 1
        if number % 100 == 99:
            every_hundred()
    assert_works(world)
    return tally


def usage(world):
    """The most descriptors, threads and MiB of any rank; then the coordinator's; then the caller's."""
    world.run(traffic, 2)
    time.sleep(2)  # Old transports close in the background.
    # Freed memory that the C library has yet to give back swings by 10 MiB or so.
    world.run(lambda: (gc.collect(), getattr(ctypes.CDLL(None), "malloc_trim", int)(0)))
    coordinator = next(p for p in psutil.Process().children(recursive=True) if "Coordinator" in " ".join(p.cmdline()))
    figures = []
    for processes in ([psutil.Process(rank.pid) for rank in world.ranks], [coordinator], [psutil.Process()]):
        each = [(p.num_fds(), p.num_threads(), p.memory_info().rss >> 20) for p in processes]
        figures += [max(column) for column in zip(*each, strict=True)]
    print("descriptors, threads, MiB of a rank, the coordinator, the caller:", figures, flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--channel", default="auto")
    parser.add_argument("--collectives", default="torch")
    args, history = parser.parse_args(), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
    fatal = args.faults // 50  # Apart from the rest, since new processes would hide a leak.
    # Left to itself, glibc keeps a few freed MiB in each of its arenas, which would look like a leak.
    options = {"runtime_env": {"env_vars": {"MALLOC_TRIM_THRESHOLD_": "131072"}}}
    with raypar.launch("tp=2,dp=2", channel=args.channel, collectives=args.collectives, **options) as world:
        tally = run(world, args.faults - fatal, args.seed, False, lambda: history.append(usage(world)))
        tally += run(world, fatal, args.seed, True)
    ray.shutdown()
    print(f"{sum(tally.values())} faults, no hang, no wrong result, no wrong culprit: {dict(tally)}")
    # Caches and allocators fill during the first few hundred. The slack is for threads that Ray starts on demand.
    if len(history) > 3:
        growth = [last - early for early, last in zip(history[2], history[-1], strict=True)]
        print("growth from fault 300 to the last hundred:", growth)
        assert all(each <= limit for each, limit in zip(growth, (8, 8, 16) * 3, strict=True)), "something leaks"


if __name__ == "__main__":
    main()
