"""The snapshot store actor: on each node, what must outlive the ranks and the coordinator. It runs no code of the user's."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray

from raypar.cluster.exit_handlers import end_with_raylet
from raypar.coordinator.state.world_record import Owner, WorldRecord
from raypar.ipc import sockets
from raypar.ipc.segments import memfd
from raypar.protocol.refs import Actor, Ref
from raypar.protocol.state import LogEntry
from raypar.rpc import actors

PIECE_BYTES = 16 << 20  # Chunks go to another node in such pieces.
ORPHAN_SECONDS = 3600.0  # After its coordinator's death, a snapshot store waits this long for another.


class SnapshotStore:
    """Holds one node's chunks of snapshots in shared memory, and perhaps a copy of the coordinator's record."""

    def __init__(self) -> None:
        end_with_raylet()
        self._chunks: dict[str, int] = {}  # The descriptors of their memory.
        self._whole: set[str] = set()
        self._spare: list[int] = []  # Memory that has been used is several times as quick to fill.
        self._copying: dict[str, asyncio.Task[None]] = {}
        self._record: WorldRecord | None = None
        self._owner: Owner | None = None
        self._watch: asyncio.Task[None] | None = None
        self._store: Any = None

    async def serve(self, never: Sequence[Ref[None]], owner: Owner | None) -> None:
        """Begin to serve a coordinator.

        `never` has a ref that fails when the coordinator dies. One that Ray has restarted knows no `owner`.
        """
        self._owner = owner or self._owner
        if self._watch is not None:
            self._watch.cancel()
        self._watch = asyncio.create_task(self._end_after(never[0]))

    async def forever(self) -> None:
        await asyncio.Event().wait()

    async def allocate(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """Make room for the chunks of a snapshot. Returns where to write each of these chunks that it does not have."""
        new = [name for name in sizes if name not in self._whole]
        for name in sorted(new, key=lambda name: -sizes[name]):
            self._drop(name)
            self._chunks[name] = self._memory_for(sizes[name])
        return {name: self._path_of(name) for name in new}

    async def seal(self, names: Collection[str]) -> None:
        """Mark chunks as written whole."""
        self._whole.update(names)

    async def fetch(self, name: str, size: int, source: Actor[Any]) -> str:
        """Returns where to read a chunk, once it has been copied from `source` if it was not here."""
        if name not in self._whole:
            if name not in self._copying:
                self._copying[name] = asyncio.create_task(self._copy(name, size, source))
            await asyncio.shield(self._copying[name])
        return self._path_of(name)

    async def fetch_all(self, sizes: Mapping[str, int], source: Actor[Any]) -> None:
        for name, size in sizes.items():
            await self.fetch(name, size, source)

    async def read(self, name: str, start: int) -> bytes:
        """Return one piece of a chunk, for the store of another node."""
        return await asyncio.to_thread(os.pread, self._chunks[name], PIECE_BYTES, start)

    async def keep_only(self, names: Collection[str]) -> set[str]:
        """Free all chunks but these, and return those of them that it has.

        The memory is kept for the next snapshot, if one may come.
        """
        if self._whole.difference(names) or not names:
            while self._spare:
                os.close(self._spare.pop())
        for name in self._chunks.keys() - set(names):
            if names and name in self._whole:
                self._spare.append(self._chunks.pop(name))
            self._drop(name)
        return set(self._whole)

    async def back_up(self, record: WorldRecord | None) -> None:
        self._record = record

    async def log(self, entry: LogEntry) -> None:
        """Add one call to the copy of the record."""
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

    def _memory_for(self, size: int) -> int:
        """Return a descriptor of shared memory of this size: some that has been used before, if any fits."""
        fitting = [spare for spare in self._spare if size / 2 <= os.fstat(spare).st_size <= 2 * size]
        if fitting:
            self._spare.remove(descriptor := min(fitting, key=lambda spare: abs(os.fstat(spare).st_size - size)))
        else:
            descriptor = memfd("raypar-snapshot")
        os.ftruncate(descriptor, size)
        return descriptor

    def _path_of(self, name: str) -> str:
        """Return the path at which a rank opens a chunk. Only this user's processes can."""
        return f"/proc/{os.getpid()}/fd/{self._chunks[name]}"

    def _drop(self, name: str) -> None:
        self._whole.discard(name)
        if name in self._copying:
            self._copying.pop(name).cancel()
        if name in self._chunks:
            os.close(self._chunks.pop(name))

    async def _copy(self, name: str, size: int, source: Actor[SnapshotStore]) -> None:
        if name not in self._chunks:
            self._chunks[name] = self._memory_for(size)
        try:
            for start in range(0, size, PIECE_BYTES):
                piece = await actors.call(source, SnapshotStore.read, name, start)
                os.pwrite(self._chunks[name], piece, start)
            self._whole.add(name)
        finally:
            if self._copying.get(name) is asyncio.current_task():
                del self._copying[name]

    async def _end_after(self, never: Ref[None]) -> None:
        """End this actor once its coordinator has been dead for too long."""
        with contextlib.suppress(ray.exceptions.RayError):
            await never
        await asyncio.sleep(ORPHAN_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)
