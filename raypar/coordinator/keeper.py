"""The keeper actor: on each node, what must outlive the ranks and the coordinator. It runs no code of the user's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from raypar.coordinator.record import Owner, WorldRecord
from raypar.ipc import sockets
from raypar.protocol.refs import Ref
from raypar.protocol.state import Chunk, Entry
from raypar.rpc import actors

ORPHAN_SECONDS = 3600.0  # After its coordinator's death, a keeper waits this long for another.


class _Kept(NamedTuple):
    view: Chunk
    own: Ref[Chunk] | None  # If this actor owns the object.


class Keeper:
    def __init__(self) -> None:
        self._chunks: dict[str, _Kept] = {}
        self._record: WorldRecord | None = None
        self._owner: Owner | None = None
        self._watch: asyncio.Task[None] | None = None
        self._store: Any = None

    async def serve(self, never: Sequence[Ref[None]], owner: Owner | None) -> None:
        """`never` has a ref that fails when the coordinator dies. One that Ray has restarted knows no `owner`."""
        self._owner = owner or self._owner
        if self._watch is not None:
            self._watch.cancel()
        self._watch = asyncio.create_task(self._end_after(never[0]))

    async def forever(self) -> None:
        await asyncio.Event().wait()

    async def keep(self, chunks: Mapping[str, Ref[Chunk]]) -> None:
        """A view of an object keeps its memory on this node, even after the rank that owns it has died."""
        for name in chunks.keys() - self._chunks.keys():
            self._chunks[name] = _Kept(await chunks[name], None)

    async def lend(self, names: Collection[str]) -> dict[str, Ref[Chunk]]:
        """An object cannot be fetched once its owner has died, so this actor takes a copy of its own in its place."""
        refs = {}
        for name in names:
            refs[name] = ref = self._chunks[name].own or actors.put(self._chunks[name].view)
            self._chunks[name] = _Kept(await ref, ref)
        return refs

    async def keep_only(self, names: Collection[str]) -> set[str]:
        """Returns those of them that it has."""
        self._chunks = {name: chunk for name, chunk in self._chunks.items() if name in names}
        return set(self._chunks)

    async def back_up(self, record: WorldRecord | None) -> None:
        self._record = record

    async def log(self, entry: Entry) -> None:
        assert self._record is not None
        if self._record.ledger.last_calls.get(entry.caller) != entry.call:  # A whole record may have brought it.
            self._record.ledger.add(entry)

    async def backup(self) -> tuple[WorldRecord, Owner] | None:
        return (self._record, self._owner) if self._record and self._owner else None

    async def host_store(self, timeout: float) -> tuple[str, int]:
        """Serve a rendezvous store for links, which would be lost with a rank that served it."""
        from raypar.comm.store import open_store

        if self._store is None:
            host = ray.util.get_node_ip_address()
            listener = sockets.listen(host)
            self._store = open_store(host, listener.getsockname()[1], listener, timeout)
        return self._store.host, self._store.port

    async def _end_after(self, never: Ref[None]) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await never
        await asyncio.sleep(ORPHAN_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)
