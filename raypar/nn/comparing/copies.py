"""Finding a tensor whose copies differ, which ranks hold the odd one, and by how much it is off."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from raypar.nn.comparing.findings import relative_error
from raypar.nn.core import ops
from raypar.nn.core.fingerprints import ROUNDING, checksums
from raypar.nn.core.inventory import Held
from raypar.rank.context import Rank


class Drift(NamedTuple):
    name: str
    reference: int  # A rank that holds what most do.
    error: float  # Of this rank's copy. It is 0 if that is right, or if it has none.


def first_drift(held: Mapping[str, Held], me: Rank, tolerance: float) -> Drift | None:
    """Replicas over dp and cp must agree in every bit. Over tp and pp, a GPU's rounding may drift."""
    tolerance = max(tolerance, ROUNDING) if me.device.type == "cuda" else tolerance
    own = {
        (name, block.offsets, block.data.shape, block.data.dtype): block.data
        for name, each in held.items()
        for block in each.blocks()
    }
    holders: defaultdict[tuple[str, tuple[int, ...], torch.Size, torch.dtype], dict[int, object]] = defaultdict(dict)
    own_sums = dict(zip(own, checksums(own.values()), strict=True))
    for rank, sums in enumerate(ops.all_objects(own_sums, me.group())):
        for place, bits in sums.items():
            holders[place][rank] = bits
    for place, by_rank in holders.items():
        if len(votes := Counter(by_rank.values())) == 1:
            continue
        name, _, shape, dtype = place
        reference = next(rank for rank, bits in by_rank.items() if bits == votes.most_common(1)[0][0])
        right = torch.empty(shape, dtype=dtype, device=me.device)
        if me.rank == reference:
            right.copy_(own[place])
        dist.broadcast(right, group=me.group(), group_src=reference)
        error = relative_error(own[place].to(me.device), right) if place in own else 0.0
        replicas = me._geometry.group_of(me.rank, "dp", "cp")
        if error <= tolerance and len({by_rank[rank] for rank in replicas if rank in by_rank}) <= 1:
            error = 0.0
        if any(ops.all_objects(error, me.group())):
            return Drift(name, reference, error)
    return None
