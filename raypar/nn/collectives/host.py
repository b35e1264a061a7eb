"""Keeping the host ahead of the device.

Reading a GPU tensor waits for everything that is queued, and so does an ordinary copy to the GPU. So sizes, shapes and
seeds go between hosts over Gloo, and small tensors go to the device from pinned memory.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.rank.context import Rank


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for the device's queue."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def device_group(me: Rank, *axes: str) -> ProcessGroup:
    """`me.group(*axes)`, under the name of the axes that matter, so that equal groups share one communicator."""
    return me.group(*([axis for axis in axes if me.size(axis) > 1] or axes[:1]))


def all_sizes(size: int, me: Rank, axis: str) -> list[int]:
    """Each rank's `size`, along one axis."""
    if me.size(axis) == 1:
        return [size]
    sizes = torch.empty(me.size(axis), 1, dtype=torch.int64, device="cpu")
    dist.all_gather(list(sizes), torch.tensor([size], device="cpu"), group=me.host_group(axis))
    return sizes.view(-1).tolist()


def highest(numbers: list[int], me: Rank, *axes: str) -> list[int]:
    """Return, for each number, the largest that any rank along `axes` has."""
    if not axes or (group := me.host_group(*axes)).size() == 1:
        return numbers
    shared = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.tolist()
