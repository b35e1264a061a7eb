"""Making every rank's gradients those of one process."""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raypar.errors import UsageError
from raypar.nn.checks.replicas import unequal_tensors
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.models.lora import without_peft
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor, unwrapped
from raypar.nn.training.buckets import in_buckets
from raypar.rank.context import Rank

_compared: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The models whose replicas are known to have begun alike.


def reduce_gradients(model: nn.Module, tokens: int | Tensor) -> int:
    """Turn the gradients of each share's *summed* loss into those of the mean loss over all shares.

    Call it once per step, on every rank, with the number of tokens (or rows) in this rank's sum. That may be 0.
    Gradients are summed over dp and cp, experts' over their replicas, and a tied weight's over its stages. Returns the
    total number of tokens.
    """
    me = rank_of(model)
    held = [shard for shard in inventory(model).values() if shard.tensor.requires_grad]
    if isinstance(model, DistributedDataParallel) or any(is_dtensor(shard.tensor) for shard in held):
        raise UsageError("DDP, FSDP and DTensor reduce their own gradients. Use them or reduce_gradients, not both.")
    counts = torch.tensor([int(tokens), model not in _compared], device=me.device)
    mappings.all_reduce(counts, device_group(me, "dp", "cp"))
    count, is_first = counts.tolist()
    if is_first:
        _require_equal_start(model, me)
    total = max(1, count)
    _sum_tied(without_peft(unwrapped(model)), me)
    layout = me.layout
    _sum([shard.tensor for shard in held if not shard.is_expert], me, ("dp", "cp"), total)
    # All tp ranks of a share send its tokens to whole experts, which so see each token tp times.
    _sum([shard.tensor for shard in held if shard.is_expert and not shard.shard], me, ("etp", "edp"), total * layout.tp)
    sharded = [(shard.tensor, shard.shard) for shard in held if shard.is_expert and shard.shard]
    if any(shard.experts is None for _, shard in sharded) and layout.groups("etp") != layout.groups("tp"):
        raise UsageError(f"Experts that are sharded over tp need etp groups equal to tp's, unlike {layout}.")
    _sum([tensor for tensor, _ in sharded], me, ("edp",), total)
    return int(count)


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As torch's `clip_grad_norm_`, for the whole model: every element counts once, whichever ranks hold it.

    Call it on every rank, once the gradients are reduced. Returns the norm before clipping.
    """
    me = rank_of(model)
    norm_type = float(norm_type)
    held = [
        shard._replace(tensor=shard.tensor.grad) for shard in inventory(model).values() if shard.tensor.grad is not None
    ]
    stages = info_of(unwrapped(model)).stages
    norms = [torch.zeros((), dtype=torch.float64, device=me.device)]
    for local in held:
        if _counts_here(local, me) and (stages is None or stages.counts_here(local.names[0])):
            wide = torch.promote_types(local.tensor.dtype, torch.float32)
            parts = [block.data for block in local.blocks(owned=True) if block.data.numel()]
            norms += [torch.linalg.vector_norm(part, norm_type, dtype=wide).to(norms[0]) for part in parts]
    # A sum of one slot per rank, since a maximum across ranks may lose a NaN.
    by_rank = norms[0].new_zeros(me.world_size)
    by_rank[me.rank] = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    mappings.all_reduce(by_rank, me.group())
    total: Tensor = torch.linalg.vector_norm(by_rank, norm_type).float()
    if max_norm < math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for block in (block for shard in held for block in shard.blocks()):
            block.data.mul_(factor.to(block.data.device))
    return total


def _require_equal_start(model: nn.Module, me: Rank) -> None:
    """Raise unless the replicas have equal weights. A model that `tensor_parallel` or `pipeline` has seen is known to."""
    if different := unequal_tensors(model, me, "dp", "cp", buffers=False):
        raise UsageError(
            f"The replicas have different weights, such as {next(iter(different))}, so their gradients are not one "
            "process's. Before the first step call nn.tensor_parallel(model, {}), or pass seed= to launch."
        )
    _compared.add(model)


def _counts_here(held: LocalShard, me: Rank) -> bool:
    """Whether this is the first of the ranks that hold the same elements."""
    copies = {"edp", "etp"} if held.is_expert else {"dp", "cp", "tp"}
    if held.shard:
        copies -= {"tp", "etp"}
    if is_dtensor(held.tensor):
        spread: Any = held.tensor
        mesh = spread.device_mesh
        for dim, placement in enumerate(spread.placements):
            if placement.is_replicate() and mesh.get_local_rank(dim):
                return False
        members = set(mesh.mesh.flatten().tolist())
        copies = {axis for axis in copies if not members.issuperset(me.peers(axis))}
    return not any(getattr(me.coords, axis) for axis in copies)


def _sum_tied(model: nn.Module, me: Rank) -> None:
    """Give a weight that several stages hold the sum of their gradients."""
    cut = info_of(model).stages
    if cut is None or not cut.tied:
        return
    held = inventory(model)
    ends = me.layout._stages("embedding")
    for name, stages in cut.tied.items():
        kind = "embedding" if stages == ends else "pp"
        if kind == "pp" or name in held:
            own = held[name].tensor if name in held else None
            state = torch.tensor([own is not None and own.grad is not None], device=me.device).long()
            dist.all_reduce(state, group=me.group(kind))
            if int(state):
                like = cut.like[name] if own is None else own
                grad = like.grad if like.grad is not None else torch.zeros_like(like, device=me.device)
                dist.all_reduce(grad, group=me.group(kind))
                if own is not None:
                    own.grad = grad


def _sum(parameters: list[Tensor], me: Rank, axes: tuple[str, ...], divisor: int) -> None:
    """Divide the gradients by `divisor`, and sum them over `axes`.

    One that only some ranks have counts as zero on the others.
    """
    if not parameters:
        return
    group = device_group(me, *axes)
    if group.size() > 1:
        used = torch.tensor([int(parameter.grad is not None) for parameter in parameters], device=me.device)
        dist.all_reduce(used, group=group)
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
    grads = [parameter.grad.div_(divisor) for parameter in parameters if parameter.grad is not None]
    if group.size() > 1:
        in_buckets(grads, partial(dist.all_reduce, group=group))
