"""The test helper known from NeMo and Megatron."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from raypar.compat import comms, megatron, parallel_state
from raypar.errors import UsageError
from raypar.layout.fields import whole_number
from raypar.layout.model import Layout
from raypar.rank import launchers, standalone, state
from raypar.rank.context import Rank
from raypar.rank.launchers import LauncherInfo


class _WithDefaults(type):
    """Until they are set, `world_size` and `rank` follow the launcher."""

    def __getattr__(cls, name: str) -> int:
        if name == "world_size":
            return _launched()[1] or torch.cuda.device_count() or 1
        if name == "rank":
            return _launched()[0] if _launched()[0] < Utils.world_size else -1
        raise AttributeError(f"type object 'Utils' has no attribute {name!r}")


class Utils(metaclass=_WithDefaults):
    """Starts and stops model parallelism in a test, under any launcher or in a launched world.

    A process whose `rank` is -1 sits out: every method returns at once.
    """

    world_size: int
    rank: int

    @staticmethod
    def initialize_distributed(
        tensor_model_parallel_size: int = 1, pipeline_model_parallel_size: int = 1, context_parallel_size: int = 1
    ) -> None:
        """Start torch.distributed over `world_size` ranks, and make these sizes the current layout."""
        size, rank = Utils.world_size, Utils.rank
        layout = Layout.fit(
            size, tp=tensor_model_parallel_size, pp=pipeline_model_parallel_size, cp=context_parallel_size
        )
        _leave_if_changed()
        if world := _ray_rank():
            world.process.groups.narrow(size, rank >= 0)
        elif not dist.is_initialized():
            standalone.meet(_own_launch(rank, size))  # Even to sit out: this process may serve the store.
            if rank >= 0:
                state.set_current(Rank(standalone.join(rank, size), layout))
        if rank >= 0:
            standalone.init(layout)

    @staticmethod
    def set_world_size(world_size: int | None = None, rank: int | None = None) -> None:
        """Use only so many ranks from now on. A change ends the old group, or in a launched world leaves it aside."""
        own, launched = _launched()
        size = (
            launched or torch.cuda.device_count() or 1 if world_size is None else whole_number("world_size", world_size)
        )
        if launched and size > launched:
            raise UsageError(f"set_world_size({size}) needs {size} processes, but only {launched} were launched.")
        if rank is not None and not -1 <= rank < size:
            raise UsageError(f"rank must be -1, to sit out, or from 0 to {size - 1}; not {rank}.")
        default = own if own < size else -1
        if _ray_rank() and rank not in (None, default):
            raise UsageError(f"A launched world cannot renumber its ranks: this is rank {own}, not {rank}.")
        Utils.world_size = size
        Utils.rank = default if rank is None else rank
        _leave_if_changed()

    @staticmethod
    def initialize_model_parallel(
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        virtual_pipeline_model_parallel_size: int | None = None,
        pipeline_model_parallel_split_rank: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Set up `raypar.compat.parallel_state`, and Megatron-Core's own if that has been imported."""
        _forget_model_parallel()
        Utils.initialize_distributed()
        if Utils.rank < 0:
            return
        has_megatron = "megatron.core.parallel_state" in sys.modules
        sizes = ("context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size", "order")
        own = {name: kwargs.pop(name) for name in list(kwargs) if name in sizes or not has_megatron}
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size,
            pipeline_model_parallel_size,
            virtual_pipeline_model_parallel_size,
            pipeline_model_parallel_split_rank=pipeline_model_parallel_split_rank,
            **own,
        )
        if has_megatron:
            megatron.initialize(**kwargs)

    @staticmethod
    def destroy_model_parallel() -> None:
        """Undo `initialize_model_parallel`, and wait for the other ranks."""
        if Utils.rank >= 0 and (world := _ray_rank()):
            world.process.groups.narrow(Utils.world_size, True)
        _forget_model_parallel()
        if Utils.rank >= 0:
            comms.synchronize()


def reset() -> None:
    """Put this process back as it was before any of these were called."""
    _forget_model_parallel()
    parallel_state._reset()
    for name in ("world_size", "rank"):
        if name in vars(Utils):
            delattr(Utils, name)


def _ray_rank() -> Rank | None:
    rank = state.current_or_none()
    return rank if rank and rank.process.world_identity else None


def _launched() -> tuple[int, int | None]:
    """This process's rank and the number of processes, as they were started. The number is None in plain Python."""
    if rank := _ray_rank():
        return rank.rank, rank.process.groups.world.size()
    launch = standalone.launch()
    return launch.rank, launch.size if launch.launcher else None


def _own_launch(rank: int, size: int) -> LauncherInfo | None:
    """Describe processes that the test has started and numbered itself, or return None under a launcher."""
    if standalone.launch().launcher:
        return None
    address = launchers.read_address(os.environ, one_node=True)
    meeting = state.meeting()
    ours = meeting and meeting.launch.size == 1 and meeting.address == address  # A world of one has set the variables.
    if size > 1 and (address is None or ours):
        raise UsageError(
            f"Utils.world_size is {size}, but this is one process. Start the test under torchrun, mark it with "
            "@pytest.mark.raypar, or call Utils.set_world_size(1)."
        )
    return LauncherInfo(None, max(rank, 0), size, True, address if size > 1 else None)


def _leave_if_changed() -> None:
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (Utils.rank, Utils.world_size):
        if world := _ray_rank():
            if Utils.world_size != (parallel_state._known() or world).world_size:
                _forget_model_parallel()
            world.process.groups.narrow(Utils.world_size, Utils.rank >= 0)
        else:
            _forget_model_parallel()
            dist.destroy_process_group()
            state.set_current(None)


def _forget_model_parallel() -> None:
    parallel_state.destroy_model_parallel()
    megatron.destroy()
