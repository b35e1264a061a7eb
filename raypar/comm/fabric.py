"""A rank's connection to its peers, which outlives the epochs of its transports."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable

from raypar.comm.cpu.p2p import P2P
from raypar.comm.cuda.connections import NcclConnections
from raypar.comm.epoch import Epoch, RankSite
from raypar.comm.records import ABORT_SECONDS, OpRecord
from raypar.comm.usage import Interval
from raypar.ipc import sockets


class Fabric:
    """Holds the current epoch. Groups look here at every operation, and form their transports on first use."""

    stale = False  # Whether `catch_up` is due.

    def __init__(self, site: RankSite, timeout: float, collectives: str) -> None:
        self.site = site
        self.timeout = timeout
        self.collectives = collectives
        self._begin(0)
        self._endpoint = sockets.Endpoint(site.host, site.node, site.secret, self._admit)
        site.announce(self._endpoint.address)

    def renew(self, number: int) -> None:
        """Leave an aborted epoch behind. Closing Gloo takes tens of milliseconds, so nobody waits for it."""
        old = self.epoch
        self.connections.begin_abort()  # The new communicators are not to be made while the old are freed.
        self.connections.wait_for_abort(ABORT_SECONDS)
        self._begin(number)
        self.epoch.recorder.trace = old.recorder.trace
        sockets.background(old.close)

    def catch_up(self) -> None:
        """Move on to an epoch that another process has begun. Only a link has to; a world's coordinator renews its fabric."""

    def interrupt(self) -> None:
        """End the epoch on the host. What has not ended on the device by now will never count as finished."""
        self.connections.poll()
        self.epoch.abort()

    def wait_for_device(self, wanted: Callable[[OpRecord], bool]) -> None:
        """Block the host until the `wanted` NCCL operations have truly ended, or raise `Aborted`."""
        if self.connections.open:
            self.connections.wait(wanted)

    def open_waits(self) -> list[Interval]:
        """What the program is waiting for now, on the host or on the device."""
        on_device = (wait for connection in list(self.connections.open) for wait in connection.open_wait())
        return self.epoch.recorder.open_wait() or list(itertools.islice(on_device, 1))

    def close(self) -> None:
        self._endpoint.close()
        self.epoch.close()

    def _begin(self, number: int) -> None:
        epoch = Epoch(self.site, number)
        p2p = P2P(epoch)
        connections = NcclConnections(epoch)
        epoch.own(p2p)
        epoch.own(connections)
        self.p2p = p2p
        self.connections = connections
        self.epoch = epoch

    def _admit(self, peer: socket.socket, hello: bytes) -> None:
        self._greet(peer, *sockets.PEER_HELLO.unpack(hello))

    def _greet(self, peer: socket.socket, number: int, group: int, rank: int, purpose: int) -> None:
        """Take a peer's connection, for messages or for handshakes. One from another epoch is closed."""
        epoch = self.epoch
        p2p = self.p2p
        if number != epoch.number:
            peer.close()
        elif purpose == sockets.MESSAGES:
            p2p.read_from(peer, group, rank)
        else:
            epoch.called_by(rank, group, peer)
