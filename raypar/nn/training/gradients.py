"""Making every rank's gradients those of one process."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raypar.errors import UsageError
from raypar.nn.core import ops
from raypar.nn.core.host import device_group
from raypar.nn.core.inventory import Held, inventory, is_dtensor, make_equal, rank_of, unwrapped
from raypar.rank.context import Rank

BUCKET_BYTES = 16 << 20


def reduce_gradients(model: nn.Module, tokens: int | Tensor) -> int:
    """Turn the gradients of each share's *summed* loss into those of the mean loss over all shares.

    Call it once per step, on every rank, with the number of tokens (or rows) in this rank's sum. That may be 0.
    Gradients are summed over dp and cp, and experts' over their replicas. Returns the total number of tokens.
    """
    me = rank_of(model)
    held = [each for each in inventory(model).values() if each.tensor.requires_grad]
    if isinstance(model, DistributedDataParallel) or any(is_dtensor(each.tensor) for each in held):
        raise UsageError("DDP, FSDP and DTensor reduce their own gradients. Use them or reduce_gradients, not both.")
    counts = torch.tensor([int(tokens), "_raypar_compared" not in vars(model)], device=me.device)
    ops.all_reduce(counts, device_group(me, "dp", "cp"))
    count, is_first = counts.tolist()
    if is_first:
        _require_equal_start(model, me)
    total = max(1, count)
    layout = me._geometry
    _sum([each.tensor for each in held if not each.is_expert], me, ("dp", "cp"), total)
    if any(vars(each).get("_raypar_experts") for each in model.modules()):
        # All tp ranks of a share send its tokens to the experts, so a stage's experts see each token tp times.
        _sum([each.tensor for each in held if each.is_expert and not each.shard], me, ("etp", "edp"), total * layout.tp)
        if sharded := [each.tensor for each in held if each.is_expert and each.shard]:
            if layout.groups("etp") != layout.groups("tp"):
                raise UsageError(f"Experts that are sharded over tp need etp groups equal to tp's, unlike {layout}.")
            _sum(sharded, me, ("edp",), total)
    return int(count)


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As torch's `clip_grad_norm_`, for the whole model: every element counts once, whichever ranks hold it.

    Call it on every rank, once the gradients are reduced. Returns the norm before clipping.
    """
    me = rank_of(model)
    norm_type = float(norm_type)
    held = [
        each._replace(tensor=each.tensor.grad) for each in inventory(model).values() if each.tensor.grad is not None
    ]
    stages = vars(unwrapped(model)).get("_raypar_stages")
    norms = [torch.zeros((), dtype=torch.float64, device=me.device)]
    for each in held:
        if _counts_here(each, me) and (stages is None or stages.counts_here(each.names[0])):
            wide = torch.promote_types(each.tensor.dtype, torch.float32)
            parts = [block.data for block in each.blocks(owned=True) if block.data.numel()]
            norms += [torch.linalg.vector_norm(part, norm_type, dtype=wide).to(norms[0]) for part in parts]
    # A sum of one slot per rank, since a maximum across ranks may lose a NaN.
    by_rank = norms[0].new_zeros(me.world_size)
    by_rank[me.rank] = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    ops.all_reduce(by_rank, me.group())
    total: Tensor = torch.linalg.vector_norm(by_rank, norm_type).float()
    if max_norm < math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for block in (block for each in held for block in each.blocks()):
            block.data.mul_(factor.to(block.data.device))
    return total


def _require_equal_start(model: nn.Module, me: Rank) -> None:
    """For a model that has been through neither `tensor_parallel` nor `pipeline`."""
    if changed := make_equal(model, me, "dp", "cp", buffers=False):
        warnings.warn(
            f"The replicas began with different weights, such as {changed[0]}, so this one step's gradients are not one "
            "process's. All now have the first replica's. Pass seed= to launch, or the model to nn.tensor_parallel.",
            stacklevel=3,
        )
    vars(model)["_raypar_compared"] = True


def _counts_here(held: Held, me: Rank) -> bool:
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
        copies = {axis for axis in copies if not members.issuperset(me._geometry.group_of(me.rank, axis))}
    return not any(getattr(me.coords, axis) for axis in copies)


def _sum(parameters: list[Tensor], me: Rank, axes: tuple[str, ...], divisor: int) -> None:
    group = device_group(me, *axes)
    if group.size() > 1 and parameters:
        used = torch.tensor([int(each.grad is not None) for each in parameters], device=me.device)
        dist.all_reduce(used, group=group)
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
    grads = [each.grad.div_(divisor) for each in parameters if each.grad is not None]
    for bucket in _buckets(grads) if group.size() > 1 else ():
        flat = bucket[0].contiguous().view(-1) if len(bucket) == 1 else torch.cat([each.reshape(-1) for each in bucket])
        dist.all_reduce(flat, group=group)
        for grad, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            grad.copy_(part.view_as(grad))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if filling[tensor.dtype] and sizes[tensor.dtype] + tensor.nbytes > BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
    yield from filling.values()
