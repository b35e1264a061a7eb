"""Moving a snapshot's bytes between a rank and the keepers, through Ray's object store.

The rank copies each chunk into the store once. A keeper on its node then shares that memory, and one on another node
holds a copy.
"""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from raypar.ipc.tensors import memory_of, wait_for_copy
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
        self._requested: Ref[dict[str, Ref[Chunk]]] | None = None

    @classmethod
    @functools.cache
    def of_this_process(cls) -> Chunks:
        return cls()

    def store(
        self, groups: Sequence[Sequence[torch.UntypedStorage]], keepers: Sequence[Actor[KeepsChunks]]
    ) -> dict[torch.UntypedStorage, Place]:
        """No chunk mixes `groups`. One that has not changed is not stored again."""
        earlier: dict[tuple[int, ...], list[tuple[str, Chunk]]] = {}
        for name, ref in self._refs.items():
            with contextlib.suppress(ray.exceptions.RayError):  # Its keeper may have died.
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
        _send(self._refs, keepers)
        return places

    def store_index(self, index: bytes, keepers: Sequence[Actor[KeepsChunks]]) -> str:
        name = uuid.uuid4().hex
        self._refs[name] = actors.put([np.frombuffer(index, np.uint8)])
        _send({name: self._refs[name]}, keepers)
        return name

    def request(self, names: Collection[str], keeper: Actor[KeepsChunks]) -> None:
        """Does not wait. All other chunks are let go."""
        self._refs = {name: ref for name, ref in self._refs.items() if name in names}
        missing = [name for name in names if name not in self._refs]
        self._requested = actors.call(keeper, KeepsChunks.lend, missing) if missing else None

    def read(self, name: str, keeper: Actor[KeepsChunks]) -> Chunk:
        requested, self._requested = self._requested, None
        try:
            if requested is not None:
                self._refs |= actors.get(requested)
            if name not in self._refs:
                self._refs |= actors.get(actors.call(keeper, KeepsChunks.lend, [name]))
            return actors.get(self._refs[name])
        except ray.exceptions.RayError:
            self._refs.clear()  # They may all be from a keeper that has died.
            raise


def _send(refs: dict[str, Ref[Chunk]], keepers: Sequence[Actor[KeepsChunks]]) -> None:
    for sent in [actors.call(each, KeepsChunks.keep, refs) for each in keepers]:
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
    """The storages' own memory, or for those on a GPU a copy."""
    raw = [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages]
    if any(each.is_cuda for each in raw):
        raw = _download(raw)
    else:
        for each in raw:
            wait_for_copy(each)
    return [np.frombuffer(memory_of(each), np.uint8) for each in raw]


def _download(raw: Sequence[Tensor]) -> list[Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # Torch pins the target of a copy that does not block, and never gives pinned memory back.
        copies = [each.to("cpu", non_blocking=each.nbytes <= CHUNK_BYTES) for each in raw]
    stream.synchronize()
    return copies


def _are_equal(first: Any, second: Any) -> bool:
    """By their bytes, since torch does not count every write: not one through `.data`, nor a collective's."""
    steps = (slice(start, start + STRIDE_BYTES) for start in range(0, len(first), STRIDE_BYTES))
    return all(np.array_equal(first[each], second[each]) for each in steps)
