"""Finding a tensor whose copies differ, which ranks hold the odd one, and by how much it is off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from raypar.nn.checks.fingerprints import ROUNDING
from raypar.nn.checks.replicas import blocks_by_place, find_differences
from raypar.nn.collectives import mappings
from raypar.nn.comparison.findings import relative_error
from raypar.nn.shards.inventory import LocalShard
from raypar.rank.context import Rank


class Drift(NamedTuple):
    """A tensor whose copies differ."""

    name: str
    reference: int  # A rank that holds what most do.
    error: float  # Of this rank's copy. It is 0 if that is right, or if it has none.


def first_drift(held: Mapping[str, LocalShard], me: Rank, tolerance: float) -> Drift | None:
    """Return the first tensor whose copies differ, or None. Call it on every rank."""
    own = {(*place, block.dtype): block for place, block in blocks_by_place(held).items()}
    for key, (reference, other) in find_differences(own, me).ranks.items():
        name, _, shape, dtype = key
        right = torch.empty(shape, dtype=dtype, device=me.device)
        if me.rank == reference:
            right.copy_(own[key])
        dist.broadcast(right, group=me.group(), group_src=reference)
        error = relative_error(own[key].to(me.device), right) if key in own else 0.0
        if error <= max(tolerance, ROUNDING) and me.rank != other and me.device.type == "cuda":
            error = 0.0  # That much is rounding.
        if any(mappings.all_objects(error, me.group())):
            return Drift(name, reference, error)
    return None
