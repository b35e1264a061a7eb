"""Making sure that the ranks which hold the same part of a tensor hold the same values."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.geometry import Geometry
from raypar.nn.checks.fingerprints import are_alike, checksums, read_together, sketch
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.shards.info import info_of, rank_of, shards_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor
from raypar.nn.shards.parts import SAMPLED
from raypar.rank.context import Rank
from raypar.rank.torn import require_sound

Place = tuple[str, tuple[int, ...], tuple[int, ...]]  # A block's key, offsets and shape.
Fingerprint = tuple[int, list[float]]  # A copy's checksum, and its sketch unless copies must agree in every bit.


class Differences(NamedTuple):
    """What a comparison of copies has found."""

    ranks: dict[Any, tuple[int, int]]  # By key, alike on all ranks: one that holds what most do, and one that does not.
    first_here: set[Any]  # The keys of which this rank is the first holder.


class Agreed(NamedTuple):
    """A model's tensors, with one value for each."""

    held: dict[str, LocalShard]  # Of a tensor that differs between ranks, only the first of them offers its own.
    differing_buffers: set[str]


def check_replicas(model: nn.Module) -> None:
    """Raise if ranks that should hold equal copies of a parameter do not, and name it and them. Call it on every rank.

    Copies must agree in every bit, but for a GPU's rounding over tp and pp. A pipeline checks every 256 steps.
    """
    parameters = {name: shard for name, shard in inventory(model).items() if isinstance(shard.tensor, nn.Parameter)}
    if differing := _compare(parameters, rank_of(model))[0]:
        raise _differs(list(differing), *next(iter(differing.values())))


def agree(held: Mapping[str, LocalShard], me: Rank, first_replica: bool = False) -> Agreed:
    """Settle which ranks' copies are to be stored or sent. Call it on every rank.

    Buffers may differ, as BatchNorm's do. Anything else that does is an error, unless `first_replica`.
    Of a model that has only just been built, with no seed, the first replica's weights are as good as any.
    """
    if not first_replica:
        require_sound(shard.tensor for shard in held.values())
    differing, first_here = _compare(held, me)
    buffers = [key for key, shard in held.items() if _may_differ(key, shard)]
    answers = mappings.all_objects((buffers, _is_new_and_unseeded(held, me)), me.group()) if differing else []
    allowed = {key for keys, _ in answers for key in keys}
    if not first_replica and (wrong := [key for key in differing if key not in allowed]):
        if not all(is_new for _, is_new in answers):
            raise _differs(wrong, *differing[wrong[0]])
        warnings.warn("Each rank has built other random weights, and the first one's are taken.", stacklevel=3)
    offered = {key: shard for key, shard in held.items() if key not in differing or key in first_here}
    return Agreed(offered, allowed & set(differing))


def make_equal(model: nn.Module, me: Rank, *axes: str) -> None:
    """Where the ranks along `axes` hold different weights, give all the first one's."""
    for tensor in unequal_tensors(model, me, *axes).values():
        moved = tensor.to(me.device)
        dist.broadcast(moved, group=device_group(me, *axes), group_src=0)
        tensor.copy_(moved)


def make_equal_but_shards(model: nn.Module, me: Rank) -> None:
    """`make_equal` over all axes, for a model that may be sharded or cut already, and have gained modules since."""
    is_cut = any(info_of(module).stages for module in model.modules())
    make_equal(model, me, "dp", "cp", *["pp"] * (not is_cut))
    whole = nn.Module()
    for number, held in enumerate(inventory(model).values()):
        if held.shard is None and not held.is_expert:
            whole.register_buffer(str(number), held.tensor.detach())
    make_equal(whole, me, "tp")


def unequal_tensors(model: nn.Module, me: Rank, *axes: str, buffers: bool = True) -> dict[str, Tensor]:
    """Return the tensors that differ in any bit between the ranks along `axes`. Experts are seeded alike, and left out."""
    dense = {name: held.tensor for name, held in inventory(model).items() if not held.is_expert}
    tensors = {
        name: tensor.detach()
        for name, tensor in dense.items()
        if not (tensor.is_meta or nn.parameter.is_lazy(tensor) or is_dtensor(tensor) or tensor.is_sparse)
        and (buffers or isinstance(tensor, nn.Parameter))
    }
    if me.size(*axes) == 1 or not tensors:
        return {}
    # By number, since ranks that agree on the model need not send its names.
    differing = find_differences(dict(enumerate(tensors.values())), me, *axes, exact=True).ranks
    return {name: tensor for number, (name, tensor) in enumerate(tensors.items()) if number in differing}


def find_differences(tensors: Mapping[Any, Tensor], me: Rank, *axes: str, exact: bool = False) -> Differences:
    """Compare each tensor with those that the ranks along `axes` have under its key. With no axes, that is all ranks."""
    may_round = me.device.type == "cuda" and not exact
    sketches = read_together(list(map(sketch, tensors.values()))) if may_round else [[]] * len(tensors)
    own = dict(zip(tensors, zip(checksums(tensors.values()), sketches, strict=True), strict=True))
    holders: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
    for rank, theirs in zip(me.peers(*axes), mappings.all_objects(own, device_group(me, *axes)), strict=True):
        for key, fingerprint in theirs.items():
            holders[key][rank] = fingerprint
    ranks = {key: pair for key, by_rank in holders.items() if (pair := disagreement(by_rank, me.layout))}
    return Differences(ranks, {key for key in tensors if min(holders[key]) == me.rank})


def disagreement(by_rank: Mapping[int, Fingerprint], layout: Geometry) -> tuple[int, int] | None:
    """Return a rank that holds what most do, and one that disagrees with it; or None if all copies agree.

    Replicas over dp and cp get their gradients from one sum, and so must agree in every bit. Other copies may differ by
    rounding, if they have sketches.
    """
    votes = Counter(checksum for checksum, _ in by_rank.values())
    if len(votes) == 1:
        return None
    ranks = sorted(by_rank, key=lambda rank: -votes[by_rank[rank][0]])
    usual_checksum, usual_sketch = by_rank[ranks[0]]
    first_replicas: dict[tuple[int, int], int] = {}  # By tp and pp.
    for rank in ranks:
        coords, (checksum, own_sketch) = layout.coords(rank), by_rank[rank]
        if checksum != usual_checksum and not (usual_sketch and are_alike(usual_sketch, own_sketch)):
            return ranks[0], rank
        if checksum != by_rank[replica := first_replicas.setdefault((coords.tp, coords.pp), rank)][0]:
            return replica, rank
    return None


def require_distinct(modules: Iterable[nn.Module], me: Rank) -> None:
    """Raise if tp ranks have drawn the same values for different shards of a weight. Call it on all of them."""
    weights = [(shard, getattr(module, name)) for module in modules for name, shard in shards_of(module).items()]
    plain = [(shard, weight) for shard, weight in weights if type(weight) is nn.Parameter and weight.ndim == 2]
    starts = read_together([weight.detach().reshape(-1)[:SAMPLED].double() for _, weight in plain])
    own = {tuple(start): shard.spans[shard.index][0][0] for (shard, _), start in zip(plain, starts, strict=True)}
    own = {start: offset for start, offset in own.items() if len(set(start)) > max(3, len(start) // 2)}
    first, *others = mappings.all_objects(own, me.host_group("tp"))
    if any(first.get(start, offset) != offset for theirs in others for start, offset in theirs.items()):
        raise UsageError(
            "The tp ranks hold the same values in different shards of a weight, so the model is narrower than it seems. "
            "Initialise its weights before it is sharded, and not after."
        )


def _compare(held: Mapping[str, LocalShard], me: Rank) -> tuple[dict[str, tuple[int, int]], set[str]]:
    """Run `find_differences` on the blocks of these tensors, and answer by the tensors' keys."""
    differing, first_here = find_differences(blocks_by_place(held), me)
    by_key = {key: (min(pair), max(pair)) for (key, _, _), pair in differing.items()}
    return by_key, {key for key, _, _ in first_here}


def blocks_by_place(held: Mapping[str, LocalShard]) -> dict[Place, Tensor]:
    return {(key, offsets, tuple(data.shape)): data for key, shard in held.items() for offsets, data in shard.blocks()}


def _may_differ(key: str, held: LocalShard) -> bool:
    return not key.startswith("optimizer/") and not isinstance(held.tensor, nn.Parameter)


def _is_new_and_unseeded(held: Mapping[str, LocalShard], me: Rank) -> bool:
    """Whether the weights are still the random ones. Torch counts a tensor's writes, and initialising is the first."""
    parameters = [shard.tensor for shard in held.values() if isinstance(shard.tensor, nn.Parameter)]
    is_trained = any(key.startswith("optimizer/") for key in held) or any(
        parameter.grad is not None for parameter in parameters
    )
    is_changed = any(parameter.is_inference() or parameter._version > 1 for parameter in parameters)
    return me.process.is_unseeded and not is_trained and not is_changed


def _differs(keys: list[str], first: int, second: int) -> UsageError:
    others = f", and so do {len(keys) - 1} other tensors" if len(keys) > 1 else ""
    return UsageError(
        f"{keys[0].removeprefix('model/')} differs between ranks {first} and {second}, which should hold equal copies"
        f"{others}. Start replicas alike, through nn.tensor_parallel, nn.pipeline or DDP, and reduce the gradients before "
        "every step. To keep the first replica's, call nn.save(..., first_replica=True), and then nn.load."
    )
