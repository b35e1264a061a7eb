"""`nn.fully_shard`: ZeRO's third stage, on a model that is sharded and cut for its layout."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from raypar.errors import UsageError
from raypar.nn.checks.replicas import make_equal
from raypar.nn.models import fsdp
from raypar.nn.models.lora import call_with_hooks, is_peft, without_peft
from raypar.nn.models.stages import stages_of
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import is_fsdp, unwrapped

M = TypeVar("M", bound=nn.Module)


def fully_shard(model: M, *, offload: bool = False) -> M:
    """Share a model's weights, and so its gradients and optimizer state, out over dp and cp. It returns the model.

    Call it on every rank, after `tensor_parallel` and before `pipeline` and `optimizer`. It cuts the model down to this
    stage. Each layer's weights are then gathered only while it runs, so all replicas must run the model together.

    Args:
        model: It is changed in place, by torch's FSDP2.
        offload: Keep the shares in the host's memory, and take the optimizer's step there.
    """
    if any(map(is_fsdp, model.modules())):
        raise UsageError("This model is fully sharded already. Call fully_shard once.")
    inner = without_peft(unwrapped(model))
    me = rank_of(inner)
    if info_of(inner).stages is None:
        make_equal(inner, me, "dp", "cp", "pp")
    stages = stages_of(inner, to_device=False)
    if me.size("dp", "cp") == 1 and not offload:
        return model if any(parameter.is_meta for parameter in model.parameters()) else model.to(me.device)
    fsdp.shard_units(inner, stages.called_layers, me, offload)
    if is_peft(unwrapped(model)):
        call_with_hooks(unwrapped(model).base_model, inner)
    return model
