"""One lifetime of a rank's transports: from their first use to the failure that ends them all."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, Protocol, TypeVar

import torch
import torch.distributed as dist

from raypar.comm.flight_recorder import FlightRecorder
from raypar.comm.records import STOPPED, Aborted
from raypar.comm.usage import Usage
from raypar.ipc import sockets

T = TypeVar("T")


@dataclass(frozen=True)
class RankSite:
    """What stays the same on a rank through all epochs."""

    rank: int
    device: torch.device
    host: str
    secret: bytes
    store: dist.Store
    node: str
    known: dict[int, sockets.Address] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    def announce(self, address: sockets.Address) -> None:
        """Publish where this rank's sockets listen."""
        self.store.set(f"raypar/wire/{self.rank}", json.dumps(address))

    def address_of(self, rank: int) -> sockets.Address:
        """Look up where a peer listens."""
        if rank not in self.known:
            self.known[rank] = sockets.Address(*json.loads(self.store.get(f"raypar/wire/{rank}")))
        return self.known[rank]


class Abortable(Protocol):
    """Something that an epoch owns, and aborts or closes when it ends."""

    def abort(self) -> None:
        """Wake everything that waits on this part. Called from another thread."""

    def close(self) -> None:
        """Release it."""


class Epoch:
    """Owns every socket and transport, so that one `abort` wakes every wait on the host."""

    def __init__(self, site: RankSite, number: int) -> None:
        self.site = site
        self.number = number
        self.recorder = FlightRecorder(site.rank, site.usage)
        self.aborted = False
        self.fault: str | None = None  # Why a collective was cut short here, once the program has been told.
        self.changed = threading.Condition()
        self._parts: list[Abortable] = []
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._callers: defaultdict[tuple[int, int], deque[socket.socket]] = defaultdict(deque)

    def check(self) -> None:
        """Raise `Aborted` if the epoch has ended, or one of its collectives has failed."""
        if self.aborted or self.fault:
            self.fail(self.fault or STOPPED)

    def fail(self, why: str) -> NoReturn:
        """Tell the program that its collective is lost. The call now counts as failed even if the program goes on."""
        self.fault = self.fault or why
        raise self.error(why) from None

    def error(self, why: str = STOPPED) -> Aborted:
        return Aborted(f"raypar stopped this collective: {why}")

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Wait for something that another thread announces through `changed`."""
        with self.changed:
            self.changed.wait_for(lambda: self.aborted or ready())
        self.check()

    def unless_aborted(self, make: Callable[[], T], problem: str) -> T:
        """Run what nothing can wake in another thread, and wait for it in a way that an abort ends."""
        made: list[T] = []
        errors: list[str] = []

        def connect() -> None:
            try:
                made.append(make())
            except Exception as error:
                errors.append(str(error))
            with self.changed:
                self.changed.notify_all()

        sockets.background(connect)
        self.wait_until(lambda: made or errors)
        if errors:
            self.fail(f"{problem}: {errors[0]}")
        return made.pop()

    def own(self, part: Abortable) -> None:
        """Take charge of a transport. If the epoch has already been aborted, so is that."""
        with self.changed:
            self._parts.append(part)
        if self.aborted:
            part.abort()

    def release(self, part: Abortable) -> None:
        """Close one transport before the epoch ends."""
        with self.changed, contextlib.suppress(ValueError):
            self._parts.remove(part)
        part.close()

    def watch(self, peer: socket.socket) -> socket.socket:
        """Have `abort` hang up this socket."""
        with self.changed:
            self._sockets.add(peer)
        if self.aborted:
            sockets.hang_up(peer)
        return peer

    def dial(self, rank: int, group: int, purpose: int) -> socket.socket:
        """Connect to a peer. This never waits for the peer's program."""
        hello = self.site.secret + sockets.PEER_HELLO.pack(self.number, group, self.site.rank, purpose)
        try:
            return self.watch(sockets.dial(self.site.address_of(rank), self.site.node, hello))
        except (OSError, RuntimeError) as error:
            self.fail(f"rank {rank} cannot be reached from {self.site.host} ({error})")

    def called_by(self, rank: int, group: int, peer: socket.socket) -> None:
        """Keep a connection that a peer has dialled, until `answer` asks for it."""
        with self.changed:
            self._callers[group, rank].append(self.watch(peer))
            self.changed.notify_all()

    def answer(self, rank: int, group: int) -> socket.socket:
        """Wait for a peer to dial in."""
        self.wait_until(lambda: self._callers.get((group, rank)))
        with self.changed:
            peer = self._callers[group, rank].popleft()
            if not self._callers[group, rank]:
                del self._callers[group, rank]
        return peer

    def abort(self) -> None:
        """End the epoch, and wake every wait on the host. Any thread may call it."""
        with self.changed:
            if self.aborted:
                return
            self.aborted = True
            peers = list(self._sockets)
            parts = list(self._parts)
            self.changed.notify_all()
        for peer in peers:
            sockets.hang_up(peer)
        for part in parts:
            part.abort()

    def close(self) -> None:
        self.abort()
        for part in list(self._parts):
            self.release(part)
        for peer in list(self._sockets):
            peer.close()
