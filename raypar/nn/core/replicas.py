"""Making sure that the ranks which hold the same part of a tensor hold the same values."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.core import ops
from raypar.nn.core.fingerprints import are_alike, checksums, read_together, sketch
from raypar.nn.core.inventory import Held, inventory, rank_of
from raypar.rank.context import Rank
from raypar.rank.torn import require_sound

Place = tuple[str, tuple[int, ...], tuple[int, ...]]  # A block's key, offsets and shape.


class Fingerprints(NamedTuple):
    """Of one rank's blocks: each one's checksum and sketch."""

    by_place: dict[Place, tuple[int, list[float]]]


class Agreed(NamedTuple):
    held: dict[str, Held]  # Of a tensor that differs between ranks, only the first of them offers its own.
    differing_buffers: set[str]


def check_replicas(model: nn.Module) -> None:
    """Raise if ranks that should hold equal copies of a parameter do not, and name it and them. Call it on every rank.

    Copies must agree in every bit, but for a GPU's rounding over tp and pp. A pipeline checks every 256 steps.
    """
    parameters = {name: each for name, each in inventory(model).items() if isinstance(each.tensor, nn.Parameter)}
    if differing := _compare(parameters, rank_of(model))[0]:
        raise _unequal(list(differing), *next(iter(differing.values())))


def agree(held: Mapping[str, Held], me: Rank, first_replica: bool = False) -> Agreed:
    """Buffers may differ, as BatchNorm's do. Anything else that does is an error, unless `first_replica`.

    Of a model that has only just been built, with no seed, the first replica's weights are as good as any.
    """
    if not first_replica:
        require_sound(each.tensor for each in held.values())
    differing, first_here = _compare(held, me)
    buffers = [key for key, each in held.items() if _may_differ(key, each)]
    answers = ops.all_objects((buffers, _is_new_and_unseeded(held, me)), me.group()) if differing else []
    allowed = {key for keys, _ in answers for key in keys}
    if not first_replica and (wrong := [key for key in differing if key not in allowed]):
        if not all(is_new for _, is_new in answers):
            raise _unequal(wrong, *differing[wrong[0]])
        warnings.warn("Each rank has built other random weights, and the first one's are taken.", stacklevel=3)
    offered = {key: each for key, each in held.items() if key not in differing or key in first_here}
    return Agreed(offered, allowed & set(differing))


def _compare(held: Mapping[str, Held], me: Rank) -> tuple[dict[str, tuple[int, int]], set[str]]:
    """Two ranks that disagree on each key that any do; and the keys of which this rank is the first to hold a block."""
    own = blocks_by_place(held)
    may_round = me.device.type == "cuda"
    sketches = read_together([sketch(data) for data in own.values()]) if may_round else [[]] * len(own)
    prints = zip(checksums(own.values()), sketches, strict=True)
    everyones = ops.all_objects(Fingerprints(dict(zip(own, prints, strict=True))), me.group())
    first: dict[Place, int] = {}
    first_replica: defaultdict[tuple[int, int], dict[Place, int]] = defaultdict(dict)  # By tp and pp.
    differing: dict[str, tuple[int, int]] = {}
    for rank, theirs in enumerate(everyones):
        coords = me._geometry.coords(rank)
        replicas = first_replica[coords.tp, coords.pp]
        for place, (bits, sample) in theirs.by_place.items():
            # Data-parallel replicas get their gradients from one sum, and so agree in every bit. So does all on CPUs.
            replica, peer = replicas.setdefault(place, rank), first.setdefault(place, rank)
            peers_bits, peers_sample = everyones[peer].by_place[place]
            if everyones[replica].by_place[place][0] != bits:
                differing.setdefault(place[0], (replica, rank))
            elif peers_bits != bits and not (may_round and are_alike(peers_sample, sample)):
                differing.setdefault(place[0], (peer, rank))
    return differing, {place[0] for place in own if first[place] == me.rank}


def blocks_by_place(held: Mapping[str, Held]) -> dict[Place, Tensor]:
    return {(key, offsets, tuple(data.shape)): data for key, each in held.items() for offsets, data in each.blocks()}


def _may_differ(key: str, held: Held) -> bool:
    return not key.startswith("optimizer/") and not isinstance(held.tensor, nn.Parameter)


def _is_new_and_unseeded(held: Mapping[str, Held], me: Rank) -> bool:
    """Torch counts the writes to a tensor, and initialising it is the first."""
    parameters = [each.tensor for each in held.values() if isinstance(each.tensor, nn.Parameter)]
    is_trained = any(key.startswith("optimizer/") for key in held) or any(each.grad is not None for each in parameters)
    is_changed = any(each.is_inference() or each._version > 1 for each in parameters)
    return torch.initial_seed() in me._process.own_seeds and not is_trained and not is_changed


def _unequal(keys: list[str], first: int, second: int) -> UsageError:
    others = f", and so do {len(keys) - 1} other tensors" if len(keys) > 1 else ""
    return UsageError(
        f"{keys[0].removeprefix('model/')} differs between ranks {first} and {second}, which should hold equal copies"
        f"{others}. Start replicas alike, through nn.tensor_parallel, nn.pipeline or DDP, and reduce the gradients before "
        "every step. To keep the first replica's, call nn.save(..., first_replica=True), and then nn.load."
    )
