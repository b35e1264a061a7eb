"""Nerfstudio's `comms`. Everything here is safe before torch.distributed has started.

`LOCAL_PROCESS_GROUP` is the group of this node's ranks, or None until then.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from raypar.rank import standalone


def is_dist_avail_and_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_world_size() -> int:
    return dist.get_world_size() if is_dist_avail_and_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if is_dist_avail_and_initialized() else 0


def get_local_rank() -> int:
    return _local()[0]


def get_local_size() -> int:
    return _local()[1]


def is_main_process() -> bool:
    return get_rank() == 0


def synchronize() -> None:
    """A barrier over all ranks, on this rank's own device."""
    if get_world_size() > 1:
        me = standalone.live_rank()
        on_gpu = me.device.type == "cuda" if me else dist.get_backend() == "nccl"
        dist.barrier(device_ids=[me.device.index if me else torch.cuda.current_device()] if on_gpu else None)


def __getattr__(name: str) -> dist.ProcessGroup | None:
    if name != "LOCAL_PROCESS_GROUP":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not is_dist_avail_and_initialized():
        return None
    return dist.group.WORLD if get_local_size() == get_world_size() else standalone.init()._node_group()


def _local() -> tuple[int, int]:
    if not is_dist_avail_and_initialized():
        return 0, 1
    if (group := globals().get("LOCAL_PROCESS_GROUP")) is not None:  # The program has set its own.
        return group.rank(), group.size()
    me = standalone.live_rank()
    if me is None and "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if me is None and standalone.launch().one_node:
        return get_rank(), get_world_size()
    me = me or standalone.init()
    return me.local_rank, me.local_size
