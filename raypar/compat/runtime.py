"""The global helpers of Megatron-LM's scripts: `get_args`, `get_timers`, initialisers, and the `mpu` queries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from raypar.compat import comms, parallel_state
from raypar.compat.parallel_state import NotInitialized
from raypar.compat.timers import Timers
from raypar.errors import UsageError
from raypar.rank import standalone

Initializer = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _RuntimeState:
    args: Any = None
    timers: Timers = field(default_factory=Timers)


_state = _RuntimeState()


def set_global_args(args: Any) -> None:
    _state.args = args


def get_args() -> Any:
    if _state.args is None:
        raise NotInitialized("The global arguments are not set. Call set_global_args(args) on this rank first.")
    return _state.args


def get_timers() -> Timers:
    return _state.timers


def print_rank_0(*args: Any, **kwargs: Any) -> None:
    if standalone.place()[0] == 0:
        print(*args, **{"flush": True, **kwargs})


def init_distributed(backend: str = "nccl") -> tuple[int, int, int]:
    """Start torch.distributed, or use the group that exists. Returns (rank, local_rank, world_size).

    The rank is bound to its GPU. With no GPU, "nccl" falls back to Gloo.
    """
    if backend not in ("nccl", "gloo"):
        raise UsageError(f"backend must be 'nccl' or 'gloo', not {backend!r}.")
    fresh = standalone.live_rank() is None and not dist.is_initialized()
    me = standalone.init(device="cpu" if fresh and backend == "gloo" else "auto")
    return me.rank, me.local_rank, me.world_size


def init_method_normal(std: float) -> Initializer:
    def initialize(tensor: torch.Tensor) -> torch.Tensor:
        return torch.nn.init.normal_(tensor, mean=0.0, std=std)

    return initialize


def scaled_init_method_normal(std: float, num_layers: int) -> Initializer:
    return init_method_normal(std / math.sqrt(2.0 * num_layers))


def get_model_parallel_world_size() -> int:
    me = parallel_state._known()
    return me.layout.tp if me else 1


def get_tensor_model_parallel_rank() -> int:
    me = parallel_state._known()
    return me.coords.tp if me else 0


def get_data_parallel_world_size() -> int:
    me = parallel_state._known()
    return me.layout.dp if me else comms.get_world_size()


def get_data_parallel_rank() -> int:
    """The ranks of one sequence-parallel, that is cp, group share it."""
    me = parallel_state._known()
    return me.coords.dp if me else comms.get_rank()


def broadcast_data(keys: Iterable[str], data: Mapping[str, torch.Tensor] | None, dtype: torch.dtype) -> Any:
    """Give every rank of the tp group its first rank's tensors, on its own device. The others may pass None."""
    me = parallel_state._known()
    keys = list(keys)
    if me is None or me.layout.tp == 1:
        return data
    group = me.group("tp")
    source = me.layout.group_of(me.rank, "tp")[0]
    # A fault in the data goes to the peers too, so that none is left waiting.
    header: list[Any] = [None]
    if me.rank == source:
        wrong = [key for key in keys if getattr((data or {}).get(key), "dtype", None) != dtype]
        fault = f"On rank {source}, data[{wrong[0]!r}] is not a {dtype} tensor." if wrong else None
        header[0] = fault or {key: (data or {})[key].shape for key in keys}
    dist.broadcast_object_list(header, source, group, me.device)
    if isinstance(shapes := header[0], str):
        raise UsageError(shapes)
    flat = torch.empty(sum(shape.numel() for shape in shapes.values()), dtype=dtype, device=me.device)
    parts = flat.split([shape.numel() for shape in shapes.values()])
    result = {key: part.view(shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)}
    if me.rank == source and data is not None:
        for key, tensor in result.items():
            tensor.copy_(data[key].detach())
    dist.broadcast(flat.view(torch.uint8), source, group)
    return result


class MPU:
    """The same queries, as methods."""

    get_model_parallel_world_size = staticmethod(get_model_parallel_world_size)
    get_tensor_model_parallel_rank = staticmethod(get_tensor_model_parallel_rank)
    get_data_parallel_world_size = staticmethod(get_data_parallel_world_size)
    get_data_parallel_rank = staticmethod(get_data_parallel_rank)
    broadcast_data = staticmethod(broadcast_data)


mpu = MPU()
