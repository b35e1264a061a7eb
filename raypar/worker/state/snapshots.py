"""Taking one rank's part of a snapshot, and reading it back."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from raypar.errors import UsageError, describe_exception
from raypar.layout.geometry import Geometry
from raypar.nn.core import ops
from raypar.protocol.state import Chunk, Part, RestorePlan, SnapshotPlan, Source
from raypar.rank.context import Rank
from raypar.wording import amount_of_bytes
from raypar.worker.state import remapping
from raypar.worker.state.attributes import Attributes
from raypar.worker.state.chunks import Chunks, Place
from raypar.worker.state.pickling import Reader, Writer, local_part


class _Saved(NamedTuple):
    """One object."""

    sharded: bytes
    rest: bytes
    description: remapping.Description | None


class _Index(NamedTuple):
    objects: dict[str, _Saved]
    ambient: bytes
    places: list[Place]  # By storage.


def take(objects: Mapping[str, Attributes], ambient: bytes, plan: SnapshotPlan, chunks: Chunks, me: Rank) -> Part:
    began = time.monotonic()
    writer = Writer()
    saved = {key: _save(each, writer, plan.portable) for key, each in objects.items()}
    refusal = None if plan.target is None else _refusal(saved.values(), plan.target, me)
    frozen = {local_part(tensor).untyped_storage() for each in objects.values() for tensor in each.frozen()}
    groups = [[each for each in writer.storages if (each in frozen) is is_frozen] for is_frozen in (True, False)]
    fixed, changing = (sum(each.nbytes() for each in group) for group in groups)
    growth = sum(each.growth() for each in objects.values())
    _require_room(fixed, changing + growth, plan.room)
    keepers = list(plan.keepers.values())
    places = chunks.store(groups, keepers)
    index = pickle.dumps(_Index(saved, ambient, [places[each] for each in writer.storages]))
    name = chunks.store_index(index, keepers)
    names = frozenset([name, *(chunk for chunk, _ in places.values())])
    size = fixed + changing + len(index)
    seconds = (time.monotonic() - began) * (size + growth) / size
    return Part(name, names, tuple(plan.keepers), frozenset(objects), size, seconds, plan.target, refusal)


class Restoring:
    """A snapshot, as one rank reads it: its own part, or under another layout what it needs of all parts."""

    def __init__(self, plan: RestorePlan, chunks: Chunks, me: Rank) -> None:
        counterpart = remapping.counterpart(me.rank, me._geometry, plan.layout)
        self.parts = {rank: _Opened(each, chunks, me.device) for rank, each in plan.sources.items()}
        self.has_own_part = counterpart is not None and me.coords.dp < plan.layout.dp
        self._source = counterpart or 0
        self.own = self.parts[self._source]
        self._me = me
        self._old = None if plan.layout == me._geometry._plain() else plan.layout
        if self._old is None:
            self.own.request_all()

    def load_sharded(self, key: str, attributes: Attributes) -> None:
        attributes.make_room()
        if self._old is None:
            attributes.write_sharded(self.own.reader().loads(self.own.objects[key].sharded, attributes.references()))
            return
        descriptions: list[Any] = [each.objects[key].description for each in self.parts.values()]
        merged = remapping.Merged(descriptions, self._old, self._me._geometry)
        merged.load(attributes, [each.reader() for each in self.parts.values()], self._me, self._source)

    def load_rest(self, key: str, attributes: Attributes) -> None:
        attributes.write_rest(self.own.reader().loads(self.own.objects[key].rest, attributes.references()))


class _Opened:
    """One rank's part. Its chunks are fetched as they are needed."""

    def __init__(self, source: Source, chunks: Chunks, device: torch.device) -> None:
        index: _Index = pickle.loads(chunks.read(source.contents, source.keeper)[0])
        self.objects, self.ambient, self._places = index
        self._source = source
        self._chunks = chunks
        self._device = device
        self._read: dict[str, Chunk] = {}

    def reader(self) -> Reader:
        return Reader(self._bytes_of, self._device)

    def request_all(self) -> None:
        self._chunks.request({self._source.contents, *(name for name, _ in self._places)}, self._source.keeper)

    def _bytes_of(self, storage: int) -> object:
        name, position = self._places[storage]
        if name not in self._read:
            self._read[name] = self._chunks.read(name, self._source.keeper)
        return self._read[name][position]


def _save(attributes: Attributes, writer: Writer, portable: bool) -> _Saved:
    references = attributes.references()
    sharded = writer.dumps(attributes.read_sharded(), references)
    rest = attributes.read_rest()
    try:
        pickled = writer.dumps(rest, references)
    except Exception:
        for path, value in rest.items():
            try:
                Writer().dumps(value, references)
            except Exception as error:
                raise UsageError(
                    f"{attributes.name}.{path.lstrip('.')} is marked as state, but cannot be pickled: "
                    f"{describe_exception(error)}. Make it in the constructor, and give it state_dict and load_state_dict."
                ) from None
        raise
    return _Saved(sharded, pickled, remapping.describe(attributes, rest, writer) if portable else None)


def _refusal(objects: Iterable[_Saved], target: Geometry, me: Rank) -> str | None:
    """It is not raised, since the caller that takes the snapshot may not be the one that wants the new layout."""
    try:
        for each in objects:
            remapping.Merged(ops.all_objects(each.description, me.group()), me._geometry, target)
    except UsageError as error:
        return str(error)
    return None


def _require_room(fixed: int, changing: int, room: int) -> None:
    """The snapshot before is kept until the next is whole."""
    if (needed := fixed + 2 * changing) > room:
        raise UsageError(
            f"Snapshots cannot fit in memory. This rank needs {amount_of_bytes(needed)}: {amount_of_bytes(fixed)} that "
            f"is frozen, and twice {amount_of_bytes(changing)} that training changes. Its share of Ray's object store "
            f"is {amount_of_bytes(room)}. Start Ray with a larger object_store_memory, or spread the ranks over more nodes."
        )
