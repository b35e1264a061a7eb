"""Taking one rank's part of a snapshot, and reading it back."""

from __future__ import annotations

import pickle
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch

from raypar.errors import UsageError, describe_exception
from raypar.nn.core import ops
from raypar.protocol.state import Part, SnapshotPlan, Source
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
    if plan.target is not None:
        for each in saved.values():
            remapping.Merged(ops.all_objects(each.description, me.group()), me._geometry, plan.target)
    frozen = {local_part(tensor).untyped_storage() for each in objects.values() for tensor in each.frozen()}
    groups = [[each for each in writer.storages if (each in frozen) is is_frozen] for is_frozen in (True, False)]
    fixed, changing = (sum(each.nbytes() for each in group) for group in groups)
    _require_room(fixed, changing + sum(each.growth() for each in objects.values()), plan.room)
    places = chunks.store(groups, plan.keepers.values())
    index = pickle.dumps(_Index(saved, ambient, [places[each] for each in writer.storages]))
    name = chunks.store_index(index, plan.keepers.values())
    names = frozenset([name, *(chunk for chunk, _ in places.values())])
    size = fixed + changing + len(index)
    return Part(name, names, tuple(plan.keepers), frozenset(objects), size, time.monotonic() - began, plan.target)


class Opened:
    """One rank's part of a snapshot. Its chunks are fetched as they are needed."""

    def __init__(self, source: Source, chunks: Chunks, device: torch.device) -> None:
        self._source = source
        self._chunks = chunks
        self._index: _Index = pickle.loads(chunks.read(source.contents, source.keeper)[0])
        self._read: dict[str, list[object]] = {}
        self.ambient = self._index.ambient
        self.reader = Reader(self._bytes_of, device)

    def fetch_all(self) -> None:
        """Does not wait. Any other snapshot's chunks are let go."""
        names = {chunk for chunk, _ in self._index.places}
        self._chunks.keep_only({self._source.contents, *names})
        self._chunks.request(names, self._source.keeper)

    def has(self, key: str) -> bool:
        return key in self._index.objects

    def description(self, key: str) -> remapping.Description:
        description = self._index.objects[key].description
        assert description is not None
        return description

    def load_sharded(self, key: str, attributes: Attributes) -> None:
        attributes.make_room()
        attributes.write_sharded(self.reader.loads(self._index.objects[key].sharded, attributes.references()))

    def load_rest(self, key: str, attributes: Attributes) -> None:
        attributes.write_rest(self.reader.loads(self._index.objects[key].rest, attributes.references()))

    def _bytes_of(self, storage: int) -> object:
        name, position = self._index.places[storage]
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


def _require_room(fixed: int, changing: int, room: int) -> None:
    """The snapshot before is kept until the next is whole."""
    if (needed := fixed + 2 * changing) > room:
        raise UsageError(
            f"Snapshots cannot fit in memory. This rank needs {amount_of_bytes(needed)}: {amount_of_bytes(fixed)} that "
            f"is frozen, and twice {amount_of_bytes(changing)} that training changes. Its share of Ray's object store "
            f"is {amount_of_bytes(room)}. Start Ray with a larger object_store_memory, or spread the ranks over more nodes."
        )
