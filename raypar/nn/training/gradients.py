"""Reducing and clipping the gradients that are in `.grad`."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.collectives import host, mappings
from raypar.nn.models import fsdp
from raypar.nn.models.lora import without_peft
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor, unwrapped
from raypar.nn.training.gradient_sums import GradientSums
from raypar.nn.training.slices import ScatteredGradient, gradient_of, replica_axes
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part
from raypar.rank import torn
from raypar.rank.context import Rank


def reduce_gradients(model: nn.Module, tokens: int | Tensor, *, grad_dtype: torch.dtype | None = torch.float32) -> int:
    """Turn the gradients of each share's *summed* loss into those of the mean loss over all shares.

    Call it once per step, on every rank, with the number of tokens (or rows) in this rank's sum. That may be 0.
    Gradients are summed over dp and cp, experts' over their replicas, and a tied weight's over its stages; narrower
    ones in `grad_dtype`. Returns the total number of tokens.
    """
    me = rank_of(model)
    totals = torch.tensor([0, int(tokens) * (me.coords.pp == me.size("pp") - 1)], dtype=torch.float64, device="cpu")
    return int(GradientSums(model, grad_dtype, are_means=False).reduce_stored(host.upload(totals, me.device))[1])


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As torch's `clip_grad_norm_`, for the whole model: every element counts once, whichever ranks hold it.

    Call it on every rank, once the gradients are reduced. Returns the norm before clipping.
    """
    me = rank_of(model)
    norm_type = float(norm_type)
    fsdp.reshard(model)
    torn.require_sound_gradients(model.parameters())
    stages = info_of(without_peft(unwrapped(model))).stages
    # By device and type, so that each takes one operation.
    counted: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    clipped: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for name, held in inventory(without_peft(unwrapped(model))).items():
        if (grad := held.tensor.grad) is not None:
            own = grad.held() if isinstance(grad, ScatteredGradient) else local_part(grad)
            clipped[own.device, own.dtype].append(own)
            if _counts_here(held, me) and (stages is None or stages.counts_here(name)):
                has_copies = held.shard is not None and held.shard.copied
                parts = [data for _, data in gradient_of(held).blocks(owned=True)] if has_copies else [local_part(grad)]
                counted[own.device, own.dtype] += filter(Tensor.numel, parts)
    norms = [torch.zeros(1, dtype=torch.float64, device=me.device)]
    for (_, dtype), parts in counted.items():
        if parts:
            wide = torch.promote_types(dtype, torch.float32)
            norms.append(torch.stack(torch_internals.foreach_norm(parts, norm_type, dtype=wide)).to(norms[0]))
    # A sum of one slot per rank, since a maximum across ranks may lose a NaN.
    by_rank = norms[0].new_zeros(me.world_size)
    by_rank[me.rank] = torch.linalg.vector_norm(torch.cat(norms), norm_type)
    mappings.all_reduce(by_rank, me.group())
    total: Tensor = torch.linalg.vector_norm(by_rank, norm_type).float()
    if max_norm < math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for (device, dtype), grads in clipped.items():
            torch_internals.foreach_mul_(grads, factor.to(device, dtype))
    return total


def _counts_here(held: LocalShard, me: Rank) -> bool:
    """Whether this is the first of the ranks that hold the same elements of a parameter's gradient."""
    copies = {"edp", "etp"} if held.is_expert else {"dp", "cp", "tp"}
    if held.shard:
        copies -= {"tp", "etp"}
    if isinstance(held.tensor.grad, ScatteredGradient):
        copies -= set(replica_axes(held))
    if is_dtensor(held.tensor):
        spread: Any = held.tensor
        mesh = spread.device_mesh
        for dim, placement in enumerate(spread.placements):
            if placement.is_replicate() and mesh.get_local_rank(dim):
                return False
        members = set(mesh.mesh.flatten().tolist())
        copies = {axis for axis in copies if not members.issuperset(me.peers(axis))}
    return not any(getattr(me.coords, axis) for axis in copies)
