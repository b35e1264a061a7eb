"""The fabric of a group that joins two worlds."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from raypar.comm.epoch import RankSite
from raypar.comm.fabric import Fabric
from raypar.comm.records import STOPPED, OpRecord


class LinkFabric(Fabric):
    """The fabric of a link between two worlds.

    No one coordinator sees both worlds, so the link keeps its epoch's number in a store. A failed call on either side
    ends the epoch and counts the number up. Each call reads it at its first use.
    """

    def __init__(self, name: str, site: RankSite, timeout: float, collectives: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        super().__init__(site, timeout, collectives)
        self.used = self.epoch

    def begin_call(self) -> None:
        self.stale = True

    def catch_up(self) -> None:
        try:
            self._reach(self.site.store.add("epoch", 0))
        except RuntimeError:
            self.abort("")
        self.used = self.epoch
        self.stale = False

    def abort(self, why: str) -> None:
        """End the epoch on both sides, unless the other has."""
        epoch = self.epoch
        store = self.site.store
        if not epoch.aborted:
            with contextlib.suppress(RuntimeError):
                if store.add("epoch", 0) == epoch.number:
                    store.set("why", why)
                    store.compare_set("epoch", str(epoch.number), str(epoch.number + 1))
        self.interrupt()

    def wait_for_device(self, wanted: Callable[[OpRecord], bool]) -> None:
        if not self.stale and self.connections.open:
            super().wait_for_device(wanted)
            # The other world's abort can let an operation finish here, with garbage. It counts the number up first.
            if not self._is_current(self.used.number):
                self.used.fail(STOPPED)

    def fault(self) -> str | None:
        """Why this call's use of the link was cut short, if it was."""
        if self.stale or not self.used.fault:
            return None
        why = "The other world may have died or restarted; then connect them again."
        with contextlib.suppress(RuntimeError):
            if self.site.store.add("epoch", 0) > self.used.number:
                why = self.site.store.get("why").decode()
        return f"On link {self.name!r}, {self.used.fault}. {why}"

    def waiting(self) -> tuple[str, float] | None:
        """The oldest operation that is waited for, and for how long. Wakes it if the other side has failed."""
        epoch = self.used
        self.connections.poll()
        pending = [] if self.stale else [record for record in epoch.recorder.pending() if record.waited]
        if not pending:
            return None
        if self._is_current(epoch.number):
            return str(pending[0]), time.monotonic() - pending[0].started
        epoch.abort()
        if pending[0].on_device:  # The program may be in a wait of CUDA's, where it will not find out by itself.
            epoch.fault = epoch.fault or STOPPED
        return None

    def _is_current(self, number: int) -> bool:
        try:
            return self.site.store.add("epoch", 0) == number
        except RuntimeError:
            return False

    def _reach(self, number: int) -> None:
        """Move on to the epoch with this number, if it is a later one."""
        with self._lock:
            if number > self.epoch.number:
                self.epoch.abort()
                self.site.known.clear()  # The other world may have new ranks.
                self.renew(number)

    def _greet(self, peer: socket.socket, number: int, group: int, rank: int, purpose: int) -> None:
        self._reach(number)  # The other world may be the first to use a new epoch.
        super()._greet(peer, number, group, rank, purpose)
