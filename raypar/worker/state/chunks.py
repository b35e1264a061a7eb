"""Moving a snapshot's bytes between a rank and the keepers, through Ray's object store.

The rank copies each chunk into the store once. A keeper then holds a view of it, which keeps that memory, on the keeper's
node, even after the rank that owns the object has died.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypar.ipc.tensors import memory_of
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.state import Chunk, KeepsChunks
from raypar.rpc import actors

CHUNK_BYTES = 64 << 20  # Unless one storage is larger.
STRIDE_BYTES = 1 << 20  # Chunks are compared in such steps, and most differ in the first.

Place = tuple[str, int]  # A chunk's id, and a position in it.


class Chunks:
    """Those of the latest snapshot that this process took or read. It outlives the process's place in a world."""

    def __init__(self) -> None:
        self._refs: dict[str, Ref[Chunk]] = {}

    @classmethod
    @functools.cache
    def of_this_process(cls) -> Chunks:
        return cls()

    def store(
        self, groups: Sequence[Sequence[torch.UntypedStorage]], keepers: Collection[Actor[KeepsChunks]]
    ) -> dict[torch.UntypedStorage, Place]:
        """No chunk mixes `groups`. One that has not changed is not stored again."""
        earlier: dict[tuple[int, ...], list[tuple[str, Chunk]]] = {}
        for name, ref in self._refs.items():
            chunk = actors.get(ref)
            earlier.setdefault(tuple(map(len, chunk)), []).append((name, chunk))
        refs, self._refs = self._refs, {}
        places: dict[torch.UntypedStorage, Place] = {}
        for storages in (each for group in groups for each in _packed(group)):
            chunk = _on_host(storages)
            alike = earlier.get(tuple(map(len, chunk)), ())
            name = next((name for name, old in alike if all(map(_are_equal, old, chunk))), uuid.uuid4().hex)
            self._refs[name] = refs.get(name) or actors.put(chunk)
            places |= {storage: (name, position) for position, storage in enumerate(storages)}
        self._send(list(self._refs), keepers)
        return places

    def store_index(self, index: bytes, keepers: Collection[Actor[KeepsChunks]]) -> str:
        name = uuid.uuid4().hex
        self._refs[name] = actors.put([np.frombuffer(index, np.uint8)])
        self._send([name], keepers)
        return name

    def request(self, names: Collection[str], keeper: Actor[KeepsChunks]) -> None:
        for name in names:
            if name not in self._refs:
                self._refs[name] = actors.call(keeper, KeepsChunks.fetch, name)

    def read(self, name: str, keeper: Actor[KeepsChunks]) -> Chunk:
        self.request([name], keeper)
        try:
            return actors.get(self._refs[name])
        except Exception:
            self._refs.clear()  # They may all be requests to a keeper that has died.
            raise

    def keep_only(self, names: Collection[str]) -> None:
        self._refs = {name: ref for name, ref in self._refs.items() if name in names}

    def _send(self, names: Sequence[str], keepers: Collection[Actor[KeepsChunks]]) -> None:
        refs: Any = self._refs  # Ray gives the keeper a ref's value.
        for sent in [actors.call(keeper, KeepsChunks.keep, name, refs[name]) for name in names for keeper in keepers]:
            actors.get(sent)


def _packed(storages: Sequence[torch.UntypedStorage]) -> Iterator[list[torch.UntypedStorage]]:
    chunk: list[torch.UntypedStorage] = []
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


def _on_host(storages: Sequence[torch.UntypedStorage]) -> Chunk:
    """The storages' own memory, or for those on a GPU a pinned copy."""
    raw = [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages]
    if any(each.is_cuda for each in raw):
        raw = _download(raw)
    return [np.frombuffer(memory_of(each), np.uint8) for each in raw]


def _download(raw: Sequence[Tensor]) -> list[Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        copies = [each.to("cpu", non_blocking=True) for each in raw]  # Torch pins the target of such a copy.
    stream.synchronize()
    return copies


def _are_equal(first: Any, second: Any) -> bool:
    """By their bytes, since torch does not count every write: not one through `.data`, nor a collective's."""
    steps = (slice(start, start + STRIDE_BYTES) for start in range(0, len(first), STRIDE_BYTES))
    return all(np.array_equal(first[each], second[each]) for each in steps)
