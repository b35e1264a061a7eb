"""Taking one rank's part of a snapshot, and reading it back."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from raypar.errors import UsageError
from raypar.layout.geometry import Geometry
from raypar.nn.checks.fingerprints import strong_checksums
from raypar.nn.collectives import host, mappings
from raypar.nn.weights.state import ModelState
from raypar.patches.torch_internals import local_part
from raypar.protocol.state import RestorePlan, SnapshotPart, SnapshotPlan
from raypar.rank import torn
from raypar.rank.context import Rank
from raypar.rank.state import acting_as
from raypar.util.messages import amount_of_bytes
from raypar.worker.state import chunks, kinds, relayout, weight_blocks
from raypar.worker.state.chunks import ChunkPlace, Storage
from raypar.worker.state.digests import Digest, Key
from raypar.worker.state.relayout import Baseline, PortableState, Remapping
from raypar.worker.state.serializer import StatePickler, StateUnpickler, StorageCollector, StorageReader, StoredTensor
from raypar.worker.state.stateful_object import StatefulObject

LEAST_SHARED_BYTES = 4 << 10  # Replicas each keep a smaller storage.
LEAST_COMPARED_BYTES = 1 << 20  # A smaller one outside the models is stored again, whether it has changed or not.


class ConstructorInputs(NamedTuple):
    """What a constructor depended on, beside its arguments."""

    generators: bytes  # As it began.
    extras: list[bytes] | None  # What each of its loads returned. None if it must read them again.
    commits: dict[tuple[str, str | None], str | None]  # See `Journal.commits`.


@dataclass
class TrackedObject:
    """A stateful object, with what is needed to build it again."""

    stateful: StatefulObject
    birth: ConstructorInputs
    baseline: Baseline


class StoredObject(NamedTuple):
    """One stateful object in one rank's part of a snapshot."""

    graph: StoredTensor
    shards: dict[str, weight_blocks.StoredShards]
    description: PortableState | None
    birth: ConstructorInputs
    loose: set[str]
    digests: dict[Key, Digest]


class PartIndex(NamedTuple):
    """What a rank's part of a snapshot holds, and where its storages are."""

    objects: dict[str, StoredObject]
    rng_state: bytes
    places: list[
        ChunkPlace | int
    ]  # By storage. A number is the rank of the replica that has it, under the same number.


def take(objects: Mapping[str, TrackedObject], rng_state: bytes, plan: SnapshotPlan, me: Rank) -> SnapshotPart:
    """Write this rank's part of a snapshot to its node's store."""
    began = time.monotonic()
    writer = StorageCollector()
    surveys = {key: tracked.stateful.survey() for key, tracked in objects.items()}
    states = {key: weight_blocks.states_in(survey) for key, survey in surveys.items()}
    stored = {
        key: {path: weight_blocks.store(state, writer, plan.portable) for path, state in states[key].items()}
        for key in objects
    }
    of_models = list(writer.storages)
    saved, reached = {}, set[int]()
    for key, kept in objects.items():
        stateful = kept.stateful
        scope = stateful.scope(surveys[key], weight_blocks.covered_by(states[key]))
        (pickler := StatePickler(writer, scope)).dump(pickle.dumps(kept.baseline))
        entries = stateful.store(pickler, scope)
        description = (
            relayout.describe(stateful, kept.baseline, surveys[key], scope, entries, writer) if plan.portable else None
        )
        stateful.reading = stateful.read(surveys[key])
        birth = kept.birth._replace(extras=None) if stateful.rebuilds_a_model() else kept.birth
        saved[key] = StoredObject(
            pickler.stored(), stored[key], description, birth, stateful.loose, stateful.reading.digests
        )
        reached |= pickler.reached.keys()
    refusal = None if plan.target is None else _refusal(saved, plan.target, me)
    every_state = [state for by_path in states.values() for state in by_path.values()]
    places, size, growth = _store_storages(list(writer.storages), len(of_models), every_state, plan, me)
    index = torch.frombuffer(bytearray(pickle.dumps(PartIndex(saved, rng_state, places))), dtype=torch.uint8)
    place = ChunkPlace(uuid.uuid4().hex, len(index), 0, len(index))
    chunks.write({place.chunk: {index.untyped_storage(): place}}, plan.snapshot_store)
    for kept in objects.values():
        kept.stateful.forget_all_but(reached)
    sizes = {location.chunk: location.chunk_size for location in (place, *places) if isinstance(location, ChunkPlace)}
    seconds = (time.monotonic() - began) * (size + growth + 1) / (size + 1)
    return SnapshotPart(
        place.chunk, sizes, (plan.node,), frozenset(objects), seconds, _footprint(objects, me), plan.target, refusal
    )


class SnapshotReader:
    """A snapshot, as one rank reads it: its own part, or under another layout what it needs of all parts."""

    def __init__(self, plan: RestorePlan, me: Rank) -> None:
        self._plan, self._me = plan, me
        self.old = None if plan.layout == me.geometry._plain() else plan.layout
        self.source = me.rank if self.old is None else relayout.source_of(me.rank, self.old, me.geometry)
        self.ranks = [me.rank] if self.old is None else range(self.old.world_size)
        self._indexes: dict[int, PartIndex] = {}
        self._chunks: dict[str, Any] = {}

    def index(self, rank: int) -> PartIndex:
        if rank not in self._indexes:
            source = self._plan.sources[rank]
            self._indexes[rank] = pickle.loads(self._chunk(rank, source.contents, source.size))
        return self._indexes[rank]

    def load(self, key: str, kept: TrackedObject) -> None:
        """Write one object's stored state into it."""
        stateful = kept.stateful
        parts = {rank: self.index(rank).objects[key] for rank in self.ranks}
        readers = {rank: StorageReader(functools.partial(self._bytes_of, rank), self._me.device) for rank in self.ranks}
        stateful.loose |= parts[self.source].loose
        with acting_as(stateful.me), _naming_layouts(stateful.title, self.old, self._me.geometry):
            blocks = weight_blocks.SnapshotBlocks(
                stateful.title, {rank: part.shards for rank, part in parts.items()}, self.old
            )
            if self.old is None:
                unpickler = StateUnpickler(parts[self.source].graph, readers[self.source], stateful.find)
                kept.baseline = pickle.loads(unpickler.load())
                entries = stateful.load(unpickler)
            else:
                descriptions: list[Any] = [part.description for part in parts.values()]
                mapping = Remapping(descriptions, self.old, self._me.geometry)
                entries, unpickler = mapping.entries(stateful, kept.baseline, readers[self.source])
            stateful.write(entries)
            states = weight_blocks.states_in(stateful.survey(checked=False))
            if self.old is not None:
                blocks.require_fit(states, self._me)
            for path, state in states.items():
                blocks.fill(path, state, readers, self._me)
                torn.unmark(state.module.parameters())
            stateful.finish(entries)
            for start in unpickler.starts:
                start()

    def _bytes_of(self, rank: int, storage: int) -> Any:
        place = self.index(rank).places[storage]
        if isinstance(place, int):
            return self._bytes_of(place, storage)
        return self._chunk(rank, place.chunk, place.chunk_size)[place.start : place.start + place.size]

    def _chunk(self, rank: int, name: str, size: int) -> Any:
        if name not in self._chunks:
            assert self._plan.home is not None
            self._chunks[name] = chunks.read(name, size, self._plan.home, self._plan.sources[rank].snapshot_store)
        return self._chunks[name]


def _store_storages(
    storages: Sequence[Storage], of_models: int, states: Sequence[ModelState], plan: SnapshotPlan, me: Rank
) -> tuple[list[ChunkPlace | int], int, int]:
    """Write the storages that this rank is to keep, and return where each of all is.

    The first so many are `of_models`. Also returns this rank's bytes, and those that the first step will add.
    """
    parameters = (parameter for state in states for parameter in state.module.parameters())
    frozen = {local_part(parameter).untyped_storage() for parameter in parameters if not parameter.requires_grad}
    has_replicas = me.geometry.dp * me.geometry.cp > 1
    checksums = _checksums([storage for storage in storages[:of_models] if has_replicas or storage in frozen])
    owners = _owners(storages[:of_models], checksums, me) if has_replicas else {}
    own = [storage for storage in storages if owners.get(storage, me.rank) == me.rank]
    fixed, changing = (
        sum(storage.nbytes() for storage in own if (storage in frozen) is is_frozen) for is_frozen in (True, False)
    )
    growth = sum(_growth(state.optimizer) for state in states if state.has_optimizer)
    _require_room(fixed, changing + growth, plan.room)
    large = dict.fromkeys(storage for storage in storages[of_models:] if storage.nbytes() >= LEAST_COMPARED_BYTES)
    checksums |= _checksums(list(large))
    groups: dict[Any, list[Storage]] = {}
    for private in own:
        groups.setdefault(private if private in large else (private in frozen, private in owners), []).append(private)
    places = chunks.ChunkWriter.of_this_process().store(list(groups.values()), checksums, plan.snapshot_store)
    return [places.get(storage) or owners[storage] for storage in storages], fixed + changing, growth


def _checksums(storages: Sequence[Storage]) -> dict[Storage, int]:
    return dict(zip(storages, strong_checksums(map(chunks.bytes_in, storages)), strict=True))


def _owners(storages: Sequence[Storage], checksums: Mapping[Storage, int], me: Rank) -> dict[Storage, int]:
    """Share out among the replicas the storages that all of them have alike.

    Those that all replicas have alike, each with the rank that is to keep it.
    """
    count = -host.highest([-len(storages)], me, "dp", "cp")[0]
    own = [hash((storage.nbytes(), checksums[storage])) >> 2 for storage in storages[:count]]
    highest = host.highest([0, *own, *(-number for number in own)], me, "dp", "cp")[1:]
    shared = [
        storage
        for at, storage in enumerate(storages[:count])
        if highest[at] == -highest[count + at] and storage.nbytes() >= LEAST_SHARED_BYTES
    ]
    replicas = me.geometry.group_of(me.rank, "dp", "cp")
    total, done, owners = sum(storage.nbytes() for storage in shared), 0, {}
    for common in shared:
        owners[common] = replicas[(done + common.nbytes() // 2) * len(replicas) // total]
        done += common.nbytes()
    return owners


def _growth(optimizer: Any) -> int:
    """The bytes that its first step will add, in Adam's two averages."""
    updater = getattr(optimizer, "inner", optimizer)
    is_due = "betas" in updater.defaults and not kinds.slots_of(updater)
    return (
        2 * sum(local_part(parameter).nbytes for group in updater.param_groups for parameter in group["params"])
        if is_due
        else 0
    )


def _footprint(objects: Mapping[str, TrackedObject], me: Rank) -> float:
    """The share of its GPU that this rank needs. An engine's cache takes what there is, and so does not count."""
    if me.device.type != "cuda":
        return 0.0
    is_trained = any(tracked.stateful.mark.attributes != () for tracked in objects.values())
    used = torch.cuda.max_memory_allocated() if is_trained else torch.cuda.memory_allocated()
    return used / (torch.cuda.mem_get_info()[1] * me.process.gpu_share)


def _refusal(objects: Mapping[str, StoredObject], target: Geometry, me: Rank) -> str | None:
    """Say why the state could not be mapped to `target`, if it could not.

    It is not raised, since the caller that takes the snapshot may not be the one that wants the new layout.
    """
    try:
        for stored in objects.values():
            assert stored.description is not None
            descriptions, parts = zip(
                *mappings.all_objects((stored.description, stored.shards), me.group()), strict=True
            )
            with _naming_layouts(stored.description.title, me.geometry, target):
                Remapping(descriptions, me.geometry, target)
                weight_blocks.SnapshotBlocks(stored.description.title, dict(enumerate(parts)), me.geometry)
    except UsageError as error:
        return str(error)
    return None


@contextlib.contextmanager
def _naming_layouts(title: str, old: Geometry | None, new: Geometry) -> Iterator[None]:
    """Add both layouts to the message of a refusal in this block."""
    try:
        yield
    except UsageError as error:
        if old is None:
            raise
        raise UsageError(
            f"The state of {title} cannot be mapped from {old} to {new}: {error}", is_unmappable=True
        ) from None


def _require_room(fixed: int, changing: int, room: int) -> None:
    """Raise unless two snapshots fit in this rank's share of the memory.

    The snapshot before is kept until the next is whole.
    """
    if (needed := fixed + 2 * changing) > room:
        raise UsageError(
            f"Snapshots cannot fit in memory. This rank needs {amount_of_bytes(needed)}: {amount_of_bytes(fixed)} that "
            f"is frozen, and twice {amount_of_bytes(changing)} that calls change. Its share of its node's memory is "
            f"{amount_of_bytes(room)}. Spread the ranks over more nodes, or name what the constructor can make anew in "
            "stateful(rebuilt=[...])."
        )
