"""Measurements that run on the ranks, for `raypar doctor` and `raypar bench`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from raypar.rank.state import current


def all_reduce(axis: str, size: int, repeats: int) -> dict[str, float]:
    """Time an all-reduce of `size` bytes, and check its sum. Bandwidth is the bus's, as in NCCL's own tests."""
    me = current()
    group = me.group(axis) if axis else me.group()
    count = group.size()
    tensor = torch.full((max(1, size // 4),), float(group.rank() % 8), device=me.device)
    dist.all_reduce(tensor, group=group)
    correct = bool(tensor.eq(sum(index % 8 for index in range(count))).all())
    tensor.zero_()
    seconds = statistics.median(times(lambda: dist.all_reduce(tensor, group=group), repeats, me.device))
    return {"correct": correct, "seconds": seconds, "bandwidth": tensor.nbytes / seconds * 2 * (count - 1) / count}


def own_speed() -> dict[str, float]:
    """Seconds for one piece of arithmetic here, and for a message to the next rank and back."""
    me = current()
    side = 4096 if me.device.type == "cuda" else 256
    matrix = torch.ones(side, side, device=me.device)
    message = torch.ones(1 << 18, device=me.device)
    found = {"compute": min(times(lambda: matrix @ matrix, 10, me.device))}

    def bounce(peer: int, first: bool) -> None:
        for move in (dist.send, dist.recv) if first else (dist.recv, dist.send):
            move(message, peer)

    # In two phases, so that each pair has its link to itself.
    for phase in (0, 1):
        leads = me.rank % 2 == phase
        peer = me.rank + (1 if leads else -1)
        if 0 <= peer < me.world_size:
            seconds = min(times(lambda peer=peer, leads=leads: bounce(peer, leads), 5, me.device))  # type: ignore[misc]
            found |= {"link": seconds} if leads else {}
        dist.barrier()
    return found


def times(action: Callable[[], object], repeats: int, device: torch.device | None = None) -> list[float]:
    samples = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        action()
        if device is not None and device.type == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return samples[1:]
