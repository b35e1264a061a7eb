"""Updates in which each rank changes a part of some weights, and sends it to the others.

A failure in the middle would leave the ranks with different weights, and on NCCL with garbage. So they meet before the
update and after it. Whoever is stopped between the two meetings says so in the store. All the others are then held in
the update too, and they finish it together as the next call begins.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from raypar.comm.epoch import Epoch
from raypar.comm.records import digest
from raypar.rank.context import Process
from raypar.rank.settling import settle
from raypar.rank.state import on_leaving


class _Update(NamedTuple):
    group: dist.ProcessGroup
    change: Callable[[], None] | None  # None once this rank has begun it.
    send: Callable[[], None]


# By the key that is in the store if the update has to be finished.
_stopped: dict[str, _Update] = {}
_attempts: weakref.WeakKeyDictionary[Epoch, Counter[dist.ProcessGroup]] = weakref.WeakKeyDictionary()
on_leaving(_stopped.clear)
on_leaving(_attempts.clear)  # A group refers to its last epoch, which would keep both alive.


def update_together(
    process: Process, group: dist.ProcessGroup, change: Callable[[], None], send: Callable[[], None]
) -> None:
    """Run `change` and `send`, on all ranks of `group` or on none. `send` must be safe to repeat after an abort."""
    if process.groups.fabric is None:  # torch's own groups do not outlive a failure.
        change()
        send()
    else:
        _attempt(process, process.groups.fabric.epoch, _Update(group, change, send), is_incomplete=False)


def finish_updates(process: Process) -> None:
    """As a call begins, and so once every rank has left the one before."""
    while _stopped and (fabric := process.groups.fabric):
        update = _stopped.pop(key := next(iter(_stopped)))
        if fabric.site.store.check([key]):
            _attempt(process, fabric.epoch, update, is_incomplete=True)


def unfinished_updates(process: Process) -> int:
    """How many this rank has not begun, and will take as the next call begins."""
    fabric = process.groups.fabric
    return sum(bool(fabric and update.change and fabric.site.store.check([key])) for key, update in _stopped.items())


def _attempt(process: Process, epoch: Epoch, update: _Update, is_incomplete: bool) -> None:
    group, change, send = update
    attempts = _attempts.setdefault(epoch, Counter())
    attempts[group] += 1
    try:
        _meet(process, group)
        is_incomplete = True
        update = update._replace(change=None)
        if change is not None:
            change()
        send()
        settle(process)
        is_incomplete = False
        _meet(process, group)
    except BaseException:
        members = digest(str(dist.get_process_group_ranks(group)))
        key = f"raypar/update/{epoch.number}/{members}/{attempts[group]}"
        _stopped[key] = update
        if is_incomplete:
            with contextlib.suppress(RuntimeError):  # The rank that serves the store may be gone.
                epoch.site.store.add(key, 1)  # Unlike `set`, it returns only once the key is there.
        raise


def _meet(process: Process, group: dist.ProcessGroup) -> None:
    """Unlike a barrier, this may be captured in a CUDA graph."""
    dist.all_reduce(torch.zeros(1, device=process.device), group=group)
    settle(process)
