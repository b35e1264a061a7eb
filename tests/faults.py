"""Faults that a world must survive. Each takes the rank at fault, and runs on every rank of tp=2,dp=2."""

import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import raypar


class Fault(NamedTuple):
    run: object
    error: type
    words: str


FAULTS = {}


class Injected(Exception):
    pass


class Unpicklable(Exception):
    def __init__(self, text, lock):
        super().__init__(text)
        self.lock = lock


def me():
    return raypar.current()


def ones(count, **options):
    return torch.ones(count, device=me().device, **options)


def raising(name, peers, error=lambda: Injected("injected"), words="Injected: injected"):
    def run(culprit, delay=0.0):
        if me().rank != culprit:
            return peers(culprit)
        time.sleep(delay)
        raise error()

    FAULTS[name] = Fault(run, raypar.RankError, words)


def mismatched(name, peers, odd, words):
    def run(culprit, delay=0.0):
        if me().rank != culprit:
            return peers(culprit)
        time.sleep(delay)
        return odd(culprit)

    FAULTS[name] = Fault(run, raypar.CollectiveMismatch, words)


def barrier(_):
    dist.barrier()


def spin(_):
    while True:
        pass


def swallow(_):
    for _ in range(2):
        try:
            time.sleep(60)
        except BaseException:
            continue


def busy(_):
    while True:
        for axis in ("tp", "dp"):
            dist.all_reduce(ones(50_000), group=me().group(axis))


def reduce(count=4, dtype=torch.float32, **options):
    return lambda _: dist.all_reduce(ones(count, dtype=dtype), **options)


def quietly(fn):
    def run(culprit):
        try:
            fn(culprit)
        except Exception:
            return "all is well"

    return run


def in_order(*axes):
    return lambda _: [dist.barrier(me().group(axis) if axis else None) for axis in axes]


def to_next(count, **options):
    return lambda culprit: dist.send(ones(count), (culprit + 1) % 4, **options)


def if_next(fn):
    return lambda culprit: fn(culprit) if me().rank == (culprit + 1) % 4 else None


def exchange(count):
    def run(_):
        sent = [1 if peer == me().rank else count for peer in range(4)]
        dist.all_to_all_single(ones(4), ones(sum(sent)), [1] * 4, sent)

    return run


receive = if_next(lambda culprit: dist.recv(ones(4), culprit))

raising("peers in a barrier", barrier)
raising("peers in a subgroup", lambda _: dist.all_reduce(ones(1), group=me().group("tp")))
raising("peers in recv", lambda culprit: dist.recv(ones(1), culprit))
raising("peers in recv from any", lambda _: dist.recv(ones(1)))
raising("peers in send", lambda culprit: dist.send(ones(10**6), culprit))
raising("peers in async work", lambda _: dist.all_reduce(ones(1), async_op=True).wait())
raising("peers on a future", lambda _: dist.all_reduce(ones(1), async_op=True).get_future().wait())
raising("peers in a functional collective", lambda _: functional.all_reduce(ones(1), "sum", dist.group.WORLD) + 1)
raising("peers in an object collective", lambda _: dist.all_gather_object([None] * 4, "x"))
raising("peers busy", busy)
raising("peers in a loop", spin)
raising("peers asleep", lambda _: time.sleep(600))
raising("peers on an event", lambda _: threading.Event().wait())
raising("peers that swallow the interrupt", swallow)
raising("peers that swallow the abort", quietly(barrier))
raising("peers that return", lambda _: None)
raising("SystemExit", barrier, lambda: SystemExit(3), "SystemExit: 3")
raising("KeyboardInterrupt", barrier, KeyboardInterrupt, "KeyboardInterrupt")
raising("out of memory", barrier, lambda: torch.empty(2**60, dtype=torch.uint8), "can't allocate memory")
raising("unpicklable", barrier, lambda: Unpicklable("odd", threading.Lock()), "Unpicklable: odd")

mismatched("returns early", reduce(), lambda _: None, r"returned without it")
mismatched("one too many", lambda _: None, reduce(), r"called all_reduce\((cuda )?float32\[4\], sum\) on world group")
mismatched("never waited for", lambda _: None, lambda c: reduce(async_op=True)(c) and None, "returned without it")
mismatched("another collective", reduce(), barrier, r"called barrier\(\)")
mismatched("another size", reduce(), reduce(5), r"float32\[5\]")
mismatched("another dtype", reduce(), reduce(dtype=torch.int32), r"int32\[4\]")
mismatched("another op", reduce(), reduce(op=dist.ReduceOp.MAX), ", max")
mismatched("swallowed", quietly(reduce()), quietly(reduce(5)), r"float32\[5\]")
mismatched("async", *[lambda c, n=n: reduce(n, async_op=True)(c).wait() for n in (4, 5)], r"float32\[5\]")
mismatched(
    "another root",
    lambda _: dist.broadcast(ones(1), 0),
    lambda _: dist.broadcast(ones(1), 1),
    "root rank 1",
)
mismatched("other splits", exchange(1), exchange(2), r"sending \[(1, )?2")
mismatched("crossed groups", in_order("tp", None), in_order(None, "tp"), r"waited in barrier\(\) on tp group")
mismatched("longer message", receive, to_next(5), r"send\((cuda )?float32\[5\], to rank")
mismatched("shorter message", receive, to_next(3), r"recv\((cuda )?float32\[4\], from rank")
mismatched("another tag", receive, to_next(4, tag=9), "tag 9")
mismatched("no send", receive, lambda _: None, "returned without it")
mismatched("no send to any", if_next(lambda _: dist.recv(ones(1))), lambda _: None, "from any rank")
mismatched("no receive", lambda _: None, to_next(4), "returned without it")
mismatched("both receive", receive, lambda culprit: dist.recv(ones(4), (culprit + 1) % 4), "wait for each other")

# NCCL has no tags, and no receive from any source.
ON_NCCL = [name for name in FAULTS if name not in ("peers in recv from any", "another tag", "no send to any")]
