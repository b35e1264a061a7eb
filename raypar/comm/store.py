"""The rendezvous store: serving it, and waiting on it in a way that an abort can end."""

from __future__ import annotations

import contextlib
import math
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raypar.comm.epoch import Epoch
from raypar.ipc.polling import wait_until


def open_store(host: str, port: int, listener: socket.socket | None, timeout: float) -> dist.Store:
    """Connect to the store, and serve it too if given its socket. Left alone, torch listens on every interface."""
    return dist.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )


class EpochStore(dist.Store):
    """The keys of one transport in one epoch. Old keys point at dead sockets, so none is ever reused.

    A TCPStore's own wait cannot be woken, and locks the connection for other threads. This one polls.
    """

    def __init__(self, epoch: Epoch, name: str, grace: float = 0.0) -> None:
        super().__init__()
        self.epoch = epoch
        self._grace = grace
        self.plain = dist.PrefixStore(f"raypar/{epoch.number}/{name}", epoch.site.store)
        self._written: set[str] = set()

    def set(self, key: str, value: Any) -> None:
        self._written.add(key)
        self.plain.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.plain.get(key)

    def add(self, key: str, value: int) -> int:
        self._written.add(key)
        return self.plain.add(key, value)

    def propose(self, key: str, value: str) -> str:
        """Set a key unless it has been set, and return what it then holds."""
        self._written.add(key)
        return self.plain.compare_set(key, "", value).decode()

    def check(self, keys: Sequence[str]) -> bool:
        return self.plain.check(list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        wait_until(lambda: self.check(keys) or self.epoch.aborted, math.inf)
        if self.epoch.aborted and not wait_until(lambda: self.check(keys), self._grace):
            self.epoch.check()

    def clone(self) -> EpochStore:
        return self

    def clear(self) -> None:
        """Remove what this rank wrote, so that the store does not grow with every recovery."""
        with contextlib.suppress(RuntimeError):  # The rank that serves it may be gone.
            for key in self._written:
                self.plain.delete_key(key)
