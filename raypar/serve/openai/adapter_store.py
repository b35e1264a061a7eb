"""The adapters that an application has been given while it runs, for all its replicas, later ones too."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from raypar.protocol.refs import Actor, Ref
from raypar.rpc import actors
from raypar.serve.openai.weight_store import AppStore, existing_store

if TYPE_CHECKING:
    from raypar.nn.inference.adapter_mix import Adapter

STORE_SECONDS = 60.0
Stored = tuple[str, Ref[Any]]  # An adapter's key, and the adapter.


class AdapterStore(AppStore):
    """Keeps the adapters of an application that has been given any."""

    namespace = "raypar-adapters"

    def __init__(self, app: str) -> None:
        self._by_name: dict[str, Stored | None] = {}  # None for one that has been dropped.
        super().__init__(app)

    def put(self, name: str, adapter: Adapter | None) -> None:
        self._by_name[name] = None if adapter is None else (adapter.key, actors.put(adapter))

    def listing(self) -> dict[str, Stored | None]:
        return self._by_name


class ServedAdapters:
    """A Serve replica's adapters. It asks the store whenever a request names one, so no replica serves an old one."""

    def __init__(self, app: str) -> None:
        self.held: dict[str, Adapter] = {}
        self._app = app
        self._store: Actor[AdapterStore] | None = None
        self._fetching = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._fetching:
            await asyncio.to_thread(self._fetch)

    def _fetch(self) -> None:
        self._store = self._store or existing_store(AdapterStore, self._app)
        if self._store is None:
            return
        for name, stored in actors.get(actors.call(self._store, AdapterStore.listing), STORE_SECONDS).items():
            if stored is None:
                self.held.pop(name, None)
            elif name not in self.held or self.held[name].key != stored[0]:
                self.held[name] = actors.get(stored[1], STORE_SECONDS)
