"""Megatron-Core's `parallel_state`. Until `initialize_model_parallel` is called, it shows the current layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from raypar.errors import RayparError, UsageError
from raypar.layout.fields import DEFAULT_ORDER
from raypar.layout.model import Layout
from raypar.rank import standalone, state
from raypar.rank.context import Rank

_EAGER = ("dp-cp", "tp-pp", "tp-cp", "tp-dp", "tp-dp-cp", "etp-ep", "etp-ep-pp", "embedding", "position_embedding")


class NotInitialized(RayparError, RuntimeError, AssertionError):
    """Model parallelism is not set up. Megatron-Core says so with an AssertionError."""


@dataclass
class _ParallelState:
    """What `initialize_model_parallel` and its relatives have set."""

    rank: Rank | None = None
    destroyed: bool = False
    virtual_rank: int | None = None


_state = _ParallelState()
state.on_leaving(lambda: vars(_state).update(vars(_ParallelState())))


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    pipeline_model_parallel_comm_backend: str | int | None = None,
    use_sharp: bool = False,
    context_parallel_size: int = 1,
    hierarchical_context_parallel_sizes: list[int] | None = None,
    hybrid_context_parallel: bool = False,
    expert_model_parallel_size: int = 1,
    num_distributed_optimizer_instances: int = 1,
    expert_tensor_parallel_size: int | None = None,
    nccl_communicator_config_path: str | None = None,
    distributed_timeout_minutes: int = 30,
    order: str = DEFAULT_ORDER,
    get_embedding_ranks: Any = None,
    get_position_embedding_ranks: Any = None,
    create_gloo_process_groups: bool = True,
    high_priority_stream_groups: list[str] | None = None,
    sharp_enabled_group: str | None = None,
    create_all_gather_group: bool | None = False,
    *,
    pipeline_model_parallel_split_rank: int | None = None,
) -> None:
    """Fit these sizes to the world, with `dp` as the rest. Starts torch.distributed if nothing has."""
    if isinstance(pipeline_model_parallel_comm_backend, int):  # In older versions the split rank came fourth.
        pipeline_model_parallel_split_rank, pipeline_model_parallel_comm_backend = (
            pipeline_model_parallel_comm_backend,
            None,
        )
    beyond = {
        "pipeline_model_parallel_comm_backend": pipeline_model_parallel_comm_backend not in (None, "nccl"),
        "use_sharp": use_sharp,
        "hierarchical_context_parallel_sizes": hierarchical_context_parallel_sizes,
        "hybrid_context_parallel": hybrid_context_parallel,
        "num_distributed_optimizer_instances": num_distributed_optimizer_instances != 1,
        "nccl_communicator_config_path": nccl_communicator_config_path,
        "get_embedding_ranks": get_embedding_ranks,
        "get_position_embedding_ranks": get_position_embedding_ranks,
        "high_priority_stream_groups": high_priority_stream_groups,
        "sharp_enabled_group": sharp_enabled_group,
        "create_all_gather_group": create_all_gather_group,
    }
    if given := [name for name, value in beyond.items() if value]:
        raise UsageError(f"Only Megatron-Core itself has {given[0]}. Pass it to raypar.compat.megatron.initialize().")
    layout = Layout.fit(
        standalone.place()[1],
        tp=tensor_model_parallel_size,
        pp=pipeline_model_parallel_size,
        vpp=virtual_pipeline_model_parallel_size,
        split_rank=pipeline_model_parallel_split_rank,
        cp=context_parallel_size,
        ep=expert_model_parallel_size,
        etp=expert_tensor_parallel_size,
        order=order,
    )
    rank = standalone.init(layout, collective_timeout=60.0 * distributed_timeout_minutes)
    for kind in _EAGER:  # Torch's own groups connect as they are made, and later only some ranks may ask.
        if len(layout.group_of(rank.rank, kind)) > 1:
            rank.group(kind)
    _state.rank = rank
    _state.destroyed = False
    _state.virtual_rank = None


def destroy_model_parallel() -> None:
    """Forget the sizes. The groups belong to the rank, which uses them again."""
    _state.rank = None
    _state.destroyed = True
    _state.virtual_rank = None


def model_parallel_is_initialized() -> bool:
    return _state.rank is not None


is_initialized = model_parallel_is_initialized


def get_tensor_model_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("tp", check_initialized)


def get_pipeline_model_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("pp", check_initialized)


def get_model_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("tp-pp", check_initialized)


def get_data_parallel_group(
    with_context_parallel: bool = False, partial_data_parallel: bool = False, independent_all_gather: bool = False
) -> ProcessGroup | None:
    return _group(_dp(with_context_parallel))


def get_context_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("cp", check_initialized)


def get_tensor_and_context_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("tp-cp", check_initialized)


def get_tensor_and_data_parallel_group(
    check_initialized: bool = True, with_context_parallel: bool = False
) -> ProcessGroup | None:
    return _group(f"tp-{_dp(with_context_parallel)}", check_initialized)


def get_expert_model_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("ep", check_initialized)


def get_expert_tensor_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("etp", check_initialized)


def get_expert_data_parallel_group(
    check_initialized: bool = True, partial_expert_data_parallel: bool = False
) -> ProcessGroup | None:
    return _group("edp", check_initialized)


def get_expert_tensor_and_model_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("etp-ep", check_initialized)


def get_expert_tensor_model_pipeline_parallel_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("etp-ep-pp", check_initialized)


def get_embedding_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("embedding", check_initialized)


def get_position_embedding_group(check_initialized: bool = True) -> ProcessGroup | None:
    return _group("position_embedding", check_initialized)


def get_tensor_model_parallel_world_size() -> int:
    return _me().layout.tp


def get_pipeline_model_parallel_world_size() -> int:
    return _me().layout.pp


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    me = _known()
    return me.layout.vpp if me else None


def get_data_parallel_world_size(with_context_parallel: bool = False, partial_data_parallel: bool = False) -> int:
    return _size(_dp(with_context_parallel))


def get_context_parallel_world_size() -> int:
    return _size("cp")


def get_tensor_and_context_parallel_world_size() -> int:
    return _size("tp-cp")


def get_expert_model_parallel_world_size() -> int:
    return _size("ep")


def get_expert_tensor_parallel_world_size() -> int:
    return _size("etp")


def get_expert_data_parallel_world_size(partial_expert_data_parallel: bool = False) -> int:
    return _size("edp")


def get_expert_tensor_and_model_parallel_world_size() -> int:
    return _size("etp-ep")


def get_tensor_model_parallel_rank() -> int:
    return _me().coords.tp


def get_pipeline_model_parallel_rank() -> int:
    return _me().coords.pp


def get_data_parallel_rank(with_context_parallel: bool = False, partial_data_parallel: bool = False) -> int:
    return _index(_dp(with_context_parallel))


def get_context_parallel_rank() -> int:
    return _index("cp")


def get_tensor_and_context_parallel_rank() -> int:
    return _index("tp-cp")


def get_expert_model_parallel_rank() -> int:
    return _index("ep")


def get_expert_tensor_parallel_rank() -> int:
    return _index("etp")


def get_expert_data_parallel_rank(partial_expert_data_parallel: bool = False) -> int:
    return _index("edp")


def get_expert_tensor_and_model_parallel_rank() -> int:
    return _index("etp-ep")


def get_tensor_model_parallel_src_rank() -> int:
    return _members("tp")[0]


def get_model_parallel_src_rank() -> int:
    return _members("tp-pp")[0]


def get_data_parallel_src_rank(with_context_parallel: bool = False) -> int:
    return _members(_dp(with_context_parallel))[0]


def get_expert_model_parallel_src_rank() -> int:
    return _members("ep")[0]


def get_context_parallel_global_ranks(check_initialized: bool = True) -> list[int] | None:
    return _members("cp") if check_initialized or _known() else None


def get_pipeline_model_parallel_first_rank() -> int:
    return _members("pp")[0]


def get_pipeline_model_parallel_last_rank() -> int:
    return _members("pp")[-1]


def get_pipeline_model_parallel_next_rank() -> int:
    return _members("pp")[(_me().coords.pp + 1) % _me().layout.pp]


def get_pipeline_model_parallel_prev_rank() -> int:
    return _members("pp")[_me().coords.pp - 1]


def get_pipeline_model_parallel_split_rank() -> int | None:
    return _me().layout.split_rank


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    if _state.virtual_rank is None and get_virtual_pipeline_model_parallel_world_size() is not None:
        return 0
    return _state.virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.virtual_rank = rank


def is_pipeline_first_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    return _me().coords.pp == 0 and (ignore_virtual or _virtual_stage(vp_stage) == 0)


def is_pipeline_last_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    layout = _me().layout
    return _me().coords.pp == layout.pp - 1 and (ignore_virtual or _virtual_stage(vp_stage) == (layout.vpp or 1) - 1)


def is_rank_in_embedding_group(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    members = _members("embedding") if _known() else []
    if not members or ignore_virtual or _me().rank not in (members[0], members[-1]):
        return bool(members)
    return (is_pipeline_first_stage if _me().rank == members[0] else is_pipeline_last_stage)(False, vp_stage)


def is_rank_in_position_embedding_group() -> bool:
    return bool(_known() and _members("position_embedding"))


def _reset() -> None:
    _state.rank = None
    _state.destroyed = False
    _state.virtual_rank = None


def _known() -> Rank | None:
    return _state.rank or (None if _state.destroyed else standalone.live_rank())


def _me() -> Rank:
    if (me := _known()) is None:
        raise NotInitialized("Model parallelism is not initialized. Call initialize_model_parallel() on every rank.")
    return me


def _group(kind: str, required: bool = True) -> ProcessGroup | None:
    group = _me().group(kind) if required or _known() else None
    if group is None or isinstance(group, ProcessGroup):
        return group
    if required:
        raise NotInitialized(f"The {kind} group is not initialized on rank {_me().rank}, which is not in it.")
    return None


def _members(kind: str) -> list[int]:
    return _me().layout.group_of(_me().rank, kind)


def _size(kind: str) -> int:
    """Like Megatron-Core's, these getters give 0 before torch.distributed has started."""
    return len(_members(kind)) if _known() or dist.is_initialized() else 0


def _index(kind: str) -> int:
    return _members(kind).index(_me().rank) if _known() or dist.is_initialized() else 0


def _dp(with_context_parallel: bool) -> str:
    return "dp-cp" if with_context_parallel else "dp"


def _virtual_stage(given: int | None) -> int:
    if _me().layout.vpp is None:
        return 0
    return get_virtual_pipeline_model_parallel_rank() or 0 if given is None else given
