"""Keeping the host ahead of the device.

Reading a GPU tensor waits for everything that is queued, and so does an ordinary copy to the GPU. So sizes, shapes and
seeds go between hosts over Gloo, and small tensors go to the device from pinned memory.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.rank.context import Rank


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def device_group(me: Rank, *axes: str) -> ProcessGroup:
    """`me.group(*axes)`, under the name of the axes that matter, so that equal groups share one communicator."""
    return me.group(*_spread(me, axes))


def host_group(me: Rank, *axes: str) -> ProcessGroup:
    """The same ranks, for CPU tensors."""
    groups = me._process.groups
    axes = _spread(me, axes)
    if groups.backend == "gloo":
        return me.group(*axes)
    return groups.get("-".join(axes), me._geometry.group_of(me.rank, *axes), on_host=True)


def all_sizes(size: int, me: Rank, axis: str) -> list[int]:
    """Each rank's `size`, along one axis."""
    if me._geometry._size(axis) == 1:
        return [size]
    sizes = torch.empty(me._geometry._size(axis), 1, dtype=torch.int64, device="cpu")
    dist.all_gather(list(sizes), torch.tensor([size], device="cpu"), group=host_group(me, axis))
    return sizes.view(-1).tolist()


def highest(numbers: list[int], me: Rank, *axes: str) -> list[int]:
    """Of each number, the largest that any rank along `axes` has."""
    if not axes or (group := host_group(me, *axes)).size() == 1:
        return numbers
    shared = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.tolist()


def from_first(value: int, me: Rank, axis: str) -> int:
    """The first rank's `value`, along one axis."""
    shared = torch.tensor([value], device="cpu")
    dist.broadcast(shared, group=host_group(me, axis), group_src=0)
    return int(shared)


def outside(numbers: Tensor, count: int) -> Tensor:
    """Which of them are not from 0 to `count - 1`."""
    return (numbers < 0) | (numbers >= count)


def require_ids(ids: Tensor, count: int) -> None:
    """No rank holds an id outside the vocabulary, so unchecked it would pass as zeros. This reads `ids`."""
    wrong = outside(ids, count)
    if wrong.any():
        raise IndexError(f"Token id {int(ids[wrong][0])} is outside the vocabulary of {count}.")


def guard_ids(ids: Tensor, count: int, results: Tensor, me: Rank) -> Tensor:
    """`require_ids`, but a GPU's are read only at the next optimizer step, or when the call ends.

    Until then, the wrong ids' `results` are NaN.
    """
    if me._process.groups.backend != "nccl":
        require_ids(ids, count)
        return results
    if ids.numel() and not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing():
        checks = me._process.checks
        earlier = checks.get(count)
        extremes = torch.stack(ids.aminmax()).long()
        if isinstance(earlier, _Ids):
            extremes = torch.stack(torch.cat([earlier.extremes, extremes]).aminmax())
        checks[count] = _Ids(extremes, count)
    wrong = outside(ids, count)
    return results.masked_fill(wrong.view(*ids.shape, *[1] * (results.ndim - ids.ndim)), torch.nan)


@dataclass
class _Ids:
    extremes: Tensor  # The least and the greatest since the last check.
    count: int

    def run(self) -> None:
        require_ids(self.extremes.cpu(), self.count)


def _spread(me: Rank, axes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if me._geometry._size(axis) > 1) or axes[:1]
