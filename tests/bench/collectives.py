"""All-reduce through torch.distributed: a durable group beside torch's own, in the same processes."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

import raypar
from raypar.comm.collectives import plain_group
from raypar.comm.cpu.gloo import gloo_backend
from tests.bench.common import Result

SIZES = (("4 KiB", 2**12, 10, 100, 8), ("1 MiB", 2**20, 10, 30, 4), ("64 MiB", 2**26, 8, 4, 2.5))


class Contest:
    def __init__(self):
        store = dist.PrefixStore("bench", dist.distributed_c10d._get_default_store())
        backend = gloo_backend(store, dist.get_rank(), dist.get_world_size(), "127.0.0.1", timedelta(minutes=5))
        self.groups = [dist.group.WORLD, plain_group(store, backend, dist.ProcessGroup.BackendType.GLOO, ("cpu",))]

    @raypar.one_result
    def all_reduce(self, size, rounds, each):
        tensor, samples = torch.zeros(size // 4), [[] for _ in self.groups]
        for _ in range(rounds):
            for group, taken in zip(self.groups, samples, strict=True):
                for index in range(each + 2):
                    started = time.perf_counter()
                    dist.all_reduce(tensor, group=group)
                    taken += [time.perf_counter() - started] * (index >= 2)
        return samples


def measure():
    for size in (2, 4):
        with raypar.launch(f"dp={size}", device="cpu") as world:
            contest = world.spawn(Contest)
            for name, count, rounds, each, target in SIZES:
                ours, theirs = contest.all_reduce(count, rounds, each)
                yield Result(f"all-reduce of {name}, {size} ranks", ours, "plain Gloo", theirs, at_least=target)
