"""Keeping weights that have diverged from taking the place of good ones."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import nn

from raypar.errors import CheckpointError
from raypar.nn.checks.fingerprints import read_together
from raypar.nn.collectives import mappings
from raypar.nn.shards.inventory import LocalShard
from raypar.nn.weights.state import MODEL, OPTIMIZER
from raypar.rank.context import Rank


def require_finite(held: Mapping[str, LocalShard], replaced: str | None, me: Rank) -> None:
    """Raise on all ranks if any has NaN or infinity, and rank 0 names something that would be `replaced`."""
    told = mappings.all_objects((replaced, _first_diverged(held)), me.group())
    for rank, (_, key) in enumerate(told):
        if key and told[0][0]:
            raise CheckpointError(
                f"{key.removeprefix(MODEL)} is not finite on rank {rank}, so it does not replace {told[0][0]}. Training "
                "has diverged: go on from the last good weights. To keep these too, write them to another folder."
            )


def _first_diverged(held: Mapping[str, LocalShard]) -> str | None:
    """Return the key of the first tensor that has NaN or infinity, if any."""
    blocks = [
        (key, torch.view_as_real(data) if data.is_complex() else data)
        for key, shard in held.items()
        for _, data in shard.blocks()
        if data.numel() and data.itemsize > 1 and (data.is_floating_point() or data.is_complex())
    ]
    extremes = read_together([torch.stack(data.aminmax()).double() for _, data in blocks])
    for (key, _), (low, high) in zip(blocks, extremes, strict=True):
        is_buffer = not key.startswith(OPTIMIZER) and not isinstance(held[key].tensor, nn.Parameter)
        if math.isnan(low) or (math.isinf(max(-low, high)) and not is_buffer):  # A mask may hold infinities.
            return key
    return None
