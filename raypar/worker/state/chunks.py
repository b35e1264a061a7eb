"""Moving a snapshot's bytes between a rank and the snapshot store on its node.

A chunk is shared memory that the snapshot store owns, so it outlives the rank, and Ray's object store does not limit it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypar.ipc import segments
from raypar.ipc.tensors import memory_of, wait_for_copy
from raypar.protocol.refs import Actor
from raypar.protocol.state import StoresChunks
from raypar.rpc import actors

CHUNK_BYTES = 1 << 30  # Unless one storage is larger.
STAGE_BYTES = 64 << 20  # Of pinned memory, through which a GPU's tensors go.
ALIGNMENT = 64

Storage = torch.UntypedStorage


class ChunkPlace(NamedTuple):
    """Where one storage's bytes are in a chunk."""

    chunk: str
    chunk_size: int
    start: int
    size: int


class ChunkWriter:
    """Packs storages into chunks, and remembers those that need not be written again.

    It outlives the process's place in a world.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[Any, ...], str] = {}  # Of the latest snapshot's chunks, by their storages' checksums.

    @classmethod
    @functools.cache
    def of_this_process(cls) -> ChunkWriter:
        return cls()

    def store(
        self, groups: Sequence[Sequence[Storage]], checksums: Mapping[Storage, int], snapshot_store: Actor[StoresChunks]
    ) -> dict[Storage, ChunkPlace]:
        """Write storages to the node's store, and return where each is.

        No chunk mixes `groups`. One whose `checksums` the snapshot store has already is not even read.
        """
        earlier, self._names = self._names, {}
        places: dict[Storage, ChunkPlace] = {}
        chunks: dict[str, list[Storage]] = {}
        for storages in (packed for group in groups for packed in _packed(group)):
            name = uuid.uuid4().hex
            if all(storage in checksums for storage in storages):
                contents = tuple((storage.nbytes(), checksums[storage]) for storage in storages)
                name = self._names[contents] = earlier.pop(contents, name)
            *starts, size = np.cumsum(
                [0, *(-(-storage.nbytes() // ALIGNMENT) * ALIGNMENT for storage in storages)]
            ).tolist()
            chunks[name] = storages
            places |= {
                storage: ChunkPlace(name, size or 1, at, storage.nbytes())
                for storage, at in zip(storages, starts, strict=True)
            }
        write(
            {name: {storage: places[storage] for storage in storages} for name, storages in chunks.items()},
            snapshot_store,
        )
        return places


def write(chunks: Mapping[str, Mapping[Storage, ChunkPlace]], snapshot_store: Actor[StoresChunks]) -> None:
    """Fill new chunks in the store's memory."""
    sizes = {name: next(iter(places.values())).chunk_size for name, places in chunks.items()}
    paths = actors.get(actors.call(snapshot_store, StoresChunks.allocate, sizes))
    for name, path in paths.items():
        with _opened(path, os.O_WRONLY, snapshot_store) as descriptor:
            _copy_out(chunks[name], descriptor)
    actors.get(actors.call(snapshot_store, StoresChunks.seal, list(paths)))


def read(name: str, size: int, home: Actor[StoresChunks], source: Actor[StoresChunks]) -> Any:
    """A read-only array of a chunk's bytes. `home` is this node's snapshot store, which fetches it if it must."""
    path = actors.get(actors.call(home, StoresChunks.fetch, name, size, source))
    with _opened(path, os.O_RDONLY, home) as descriptor:
        return np.frombuffer(segments.attach(descriptor, size, writable=False).toreadonly(), np.uint8)


def bytes_in(storage: Storage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@contextlib.contextmanager
def _opened(path: str, flags: int, snapshot_store: Actor[StoresChunks]) -> Iterator[int]:
    try:
        descriptor = os.open(path, flags)
    except OSError:
        actors.get(actors.call(snapshot_store, StoresChunks.seal, []))  # If it has died, that is the error to raise.
        raise
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _packed(storages: Sequence[Storage]) -> Iterator[list[Storage]]:
    """Group storages into chunks of up to `CHUNK_BYTES`."""
    chunk: list[Storage] = []
    size = 0
    for storage in storages:
        if chunk and size + storage.nbytes() > CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
        chunk.append(storage)
        size += storage.nbytes()
    if chunk:
        yield chunk


def _copy_out(places: Mapping[Storage, ChunkPlace], descriptor: int) -> None:
    """Write storages into a chunk. A GPU is waited for once for each `STAGE_BYTES`."""
    staged: list[tuple[Tensor, int]] = []
    stage, used = None, 0

    def flush() -> None:
        if staged:
            torch.cuda.current_stream().synchronize()
        while staged:
            _put(descriptor, *staged.pop())

    for storage, place in places.items():
        for number, piece in enumerate(bytes_in(storage).split(STAGE_BYTES) if place.size else ()):
            start = place.start + number * STAGE_BYTES
            if piece.is_cpu:
                wait_for_copy(piece)
                _put(descriptor, piece, start)
                continue
            if stage is None:
                stage = torch.empty(
                    min(STAGE_BYTES, place.chunk_size), dtype=torch.uint8, device="cpu", pin_memory=True
                )
            if used + len(piece) > len(stage):
                flush()
                used = 0
            staged.append((stage[used : used + len(piece)].copy_(piece, non_blocking=True), start))
            used += len(piece)
    flush()


def _put(descriptor: int, data: Tensor, start: int) -> None:
    memory = memory_of(data)
    while memory:
        written = os.pwrite(descriptor, memory, start)
        memory, start = memory[written:], start + written
