"""Giving each dp replica its share of the arguments that `@raypar.split` names."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from raypar.cluster.placement import has_cpu_for_tasks
from raypar.errors import PlacementError, UsageError
from raypar.rank.marks import CallMark, PerRank
from raypar.rows.batches import Batch
from raypar.rows.columns import is_a
from raypar.rows.tree import node_of
from raypar.rpc import codec
from raypar.rpc.deferred import Deferred, share_of
from raypar.world.dispatch.arguments import Shares
from raypar.world.dispatch.shape import Shape
from raypar.world.future import Future


def split_batch(name: str, mark: CallMark, shape: Shape, args: list[Any], kwargs: dict[str, Any]) -> list[int]:
    """Replace each argument that is marked for it by its shares, and return the replicas that get no rows."""
    places = _places_to_split(mark, args, kwargs)
    if not places:
        raise UsageError(f"{name} splits {', '.join(mark.names) or 'its first argument'}, but got none.")
    given = {parameter: holder[key] for parameter, (holder, key) in places.items()}
    bounds: list[tuple[int, int]] = []
    if any(is_a(value, "ray.data", "Dataset") for value in given.values()):
        shares = _dataset_shards(name, mark, shape, given)
    elif any(map(_holds_future, given.values())):
        shares = _cut_on_ranks(name, mark, given)
    else:
        batch = Batch({parameter: codec.fetch(value) for parameter, value in given.items()}, shape.layout.dp)
        bounds = batch.bounds(mark.weights)
        cuts = [batch.cut(*bound) for bound in bounds]
        shares = {
            parameter: Shares(
                tuple(cuts[replica][parameter] for replica in shape.replica_of), shape.leaders, parameter, batch.paths()
            )
            for parameter in given
        }
    for parameter, (holder, key) in places.items():
        holder[key] = shares[parameter]
    return [replica for replica, (start, stop) in enumerate(bounds) if start == stop]


def _cut_on_ranks(name: str, mark: CallMark, given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave the split to the ranks, for arguments whose values the caller does not have."""
    if mark.empty == "skip":
        raise UsageError(f"{name} has empty='skip', so its rows must be counted here. Pass future.result() instead.")
    share = Deferred(share_of, given, mark.weights)
    return {parameter: Deferred(operator.getitem, share, parameter) for parameter in given}


def _dataset_shards(name: str, mark: CallMark, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
    """Give each replica a shard of a Ray dataset."""
    if len(given) > 1 or mark.weights is not None:
        raise UsageError(f"{name} got a Ray dataset, which must be all that it splits, with no weights. Use its zip().")
    ((parameter, dataset),) = given.items()
    if not is_a(dataset, "ray.data.dataset", "MaterializedDataset") and not has_cpu_for_tasks():
        raise PlacementError(
            f"{name} got a Ray dataset, but worlds hold every CPU of the cluster, so its tasks could never run. "
            "Launch with a smaller cpus_per_rank, or call the dataset's materialize() before launching."
        )
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True  # So that a shard is the same when training resumes.
    shards = ordered.streaming_split(shape.layout.dp)  # `equal` would drop rows.
    return {parameter: PerRank(tuple(shards[replica] for replica in shape.replica_of))}


def _holds_future(value: Any) -> bool:
    if node := node_of(value):
        return any(map(_holds_future, node.fields.values()))
    return isinstance(value, Future) or (type(value) is tuple and any(isinstance(item, Future) for item in value))


def _places_to_split(mark: CallMark, args: list[Any], kwargs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Find each parameter that is to be split: in `args` or `kwargs`, and where in it."""
    if not mark.names and not mark.positional:
        return {"the first argument": (args, 0)} if args else {}
    places: dict[str, tuple[Any, Any]] = {}
    for parameter in mark.names or mark.positional[:1]:
        if parameter in kwargs:
            places[parameter] = kwargs, parameter
        elif parameter in mark.positional[: len(args)]:
            places[parameter] = args, mark.positional.index(parameter)
    return places
