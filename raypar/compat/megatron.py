"""Setting up the real Megatron-Core for a raypar layout."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

from raypar.errors import UsageError
from raypar.patches import torch_internals
from raypar.rank import standalone, state

_groups: list[dist.ProcessGroup] = []  # Megatron-Core's own destroy_model_parallel leaves these alive.


def initialize(**options: Any) -> None:
    """Set up `megatron.core.parallel_state` for the current layout, replacing any earlier set-up.

    Call it on every rank. `options` go to Megatron-Core's `initialize_model_parallel`.
    """
    try:
        from megatron.core import parallel_state
    except ImportError as error:
        raise UsageError(
            f"Megatron-Core cannot be imported ({error}). Install it: pip install megatron-core"
        ) from error

    layout = standalone.init().layout
    destroy()
    stages = {
        f"get_{kind}_ranks": lambda ranks, *_, kind=kind: [ranks[stage] for stage in layout._stages(kind)]
        for kind in ("embedding", "position_embedding")
    }
    known = torch_internals.distributed._world.pg_map
    before = set(known)
    try:
        # By keyword: the order of its arguments differs between versions.
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=layout.vpp,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            order="-".join(layout._full_order()),
            **{**stages, **options},
        )
    finally:
        _groups.extend(group for group in known if group not in before)


def destroy() -> None:
    """Undo `initialize`, and free its groups. Does nothing if Megatron-Core has not been imported."""
    if parallel_state := sys.modules.get("megatron.core.parallel_state"):
        parallel_state.destroy_model_parallel()
        # It forgets these, so a rank would still count itself in the last layout's embedding groups.
        stale = ("_EMBEDDING_GLOBAL_RANKS", "_global_process_group_list")
        vars(parallel_state).update(dict.fromkeys(stale))
    while _groups:
        if (group := _groups.pop()) in torch_internals.distributed._world.pg_map:
            dist.destroy_process_group(group)


state.on_leaving(destroy)
