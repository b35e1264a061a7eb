"""Preparing a process to be a rank: its device, its seeds, and torch.distributed's life cycle."""

from __future__ import annotations

import functools
import os
import random
import sys
import threading
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from raypar import patches
from raypar.errors import UsageError
from raypar.rank.state import current


def bind_device(kind: str, index: int) -> torch.device:
    """Make a GPU the current one, in this thread and in every thread that Python starts later."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available() or not dist.is_nccl_available():
        raise UsageError(
            f"this rank has a GPU, but torch {torch.__version__} cannot use CUDA with NCCL here. "
            "Install a CUDA build of torch on every node, or pass device='cpu'."
        )
    device = torch.device("cuda", index)
    pid = os.getpid()

    def on_new_thread(*_: Any) -> None:
        sys.setprofile(None)
        if os.getpid() == pid:  # A forked child, such as a DataLoader's worker, may not touch CUDA.
            torch.cuda.set_device(device)

    torch.cuda.set_device(device)
    threading.setprofile(on_new_thread)  # The current device is per thread, and starts as GPU 0.
    return device


def interface_of(host: str) -> str | None:
    """Return the name of the network interface that has this address."""
    owners = (name for name, addresses in psutil.net_if_addrs().items() if any(a.address == host for a in addresses))
    return next(owners, None)


def seed_everything(seed: int) -> None:
    """Seed `random`, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@functools.cache
def adopt_default_group() -> None:
    """Let a torchrun script's own `init_process_group` and `destroy_process_group` work in a launched world.

    The first takes over the default group. The second only hides it, since spawned objects may still hold it. A module
    that has imported them keeps them while its process moves to another world, so they hold nothing of this one.
    """

    def init_process_group(
        backend: Any = None,
        init_method: Any = None,
        timeout: Any = None,
        world_size: int = -1,
        rank: int = -1,
        *_: Any,
        **__: Any,
    ) -> None:
        groups = current().process.groups
        own = {"rank": groups.world.rank(), "world_size": groups.world.size()}
        for name, value in (("rank", rank), ("world_size", world_size)):
            if value not in (-1, own[name]):
                raise UsageError(f"init_process_group got {name}={value}, but here it is {own[name]}. Leave it out.")
        if str(backend).lower() == "nccl" and groups.backend != "nccl":
            raise UsageError("init_process_group got backend='nccl', but this world runs on CPU. Use 'gloo', or GPUs.")
        groups.reveal()
        groups.set_default_timeout(timeout)

    def destroy_process_group(group: Any = None) -> None:
        groups = current().process.groups
        if group is None or group in (groups.world, dist.group.WORLD):
            groups.hide()
            groups.set_default_timeout(None)
        else:
            patches.original("torch.distributed.distributed_c10d:destroy_process_group")(group)

    patches.wrap("torch.distributed.distributed_c10d:init_process_group", lambda original: init_process_group)
    patches.wrap("torch.distributed.distributed_c10d:destroy_process_group", lambda original: destroy_process_group)
