"""Comparing a collective on all members before any data moves. Gloo ends the process on some mismatches."""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple, NoReturn

from raypar.comm.epoch import Epoch
from raypar.comm.records import GroupInfo, OpRecord, digest
from raypar.ipc import busy_wait, sockets
from raypar.ipc.doorbells import YIELD_SECONDS, Doorbell

HEADER = struct.Struct("!Qqq")  # the signature's digest; elements that I send you; elements that I expect from you


class Peer(NamedTuple):
    """Another member of the group, and the socket to it."""

    position: int
    socket: socket.socket
    poller: select.poll


class Handshake:
    """Every member tells every other what it is about to do. That also makes it a barrier."""

    def __init__(self, epoch: Epoch, group: GroupInfo) -> None:
        self._epoch = epoch
        self._group = group
        self.peers: list[Peer] | None = None
        self._doorbells: list[tuple[int, Doorbell, Doorbell, Callable[[], object]]] = []
        self._side = 0

    def use_doorbells(self, pairs: Sequence[tuple[Doorbell, Doorbell]]) -> None:
        """From now on, headers go through shared memory. For each peer: the doorbell to it, and the one from it."""
        for peer, (out, back) in zip(self.peers or (), pairs, strict=True):
            closed = select.poll()
            closed.register(peer.socket, select.POLLRDHUP)
            self._doorbells.append((peer.position, out, back, partial(closed.poll, 0)))

    def agree(self, record: OpRecord, spin: bool = True) -> None:
        """Return once every member has issued the same operation. Any other fails the epoch."""
        if not self._doorbells:
            return self._agree_by_socket(record, spin)
        mark = record.mark
        splits = record.splits
        side = self._side
        header = HEADER.pack(mark, 0, 0)
        self._side = side ^ 1  # Headers alternate between two places, so a peer can still be reading the last one.
        for position, out, _, _ in self._doorbells:
            out.headers[side][:] = HEADER.pack(mark, splits[0][position], splits[1][position]) if splits else header
            out.ring()
        for position, _, back, is_closed in self._doorbells:
            if not back.wait(spin, is_closed) or self._epoch.aborted:
                self._lost(position)
            if back.headers[side] != (
                HEADER.pack(mark, splits[1][position], splits[0][position]) if splits else header
            ):
                self._epoch.fail(f"rank {self._group.members[position]} does not match {record}")

    def abort(self) -> None:
        for _, _, back, _ in self._doorbells:
            back.ring()

    def _agree_by_socket(self, record: OpRecord, spin: bool) -> None:
        peers = self.peers if self.peers is not None else self._connect()
        mark = record.mark
        splits = record.splits
        header = HEADER.pack(mark, 0, 0)
        position = 0
        try:
            for position, peer, _ in peers:
                peer.sendall(HEADER.pack(mark, splits[0][position], splits[1][position]) if splits else header)
            for position, peer, poller in peers:
                if spin and not poller.poll(0):
                    busy_wait.spin(poller.poll, monotonic() + YIELD_SECONDS)
                expected = HEADER.pack(mark, splits[1][position], splits[0][position]) if splits else header
                if sockets.read(peer, HEADER.size) != expected:
                    self._epoch.fail(f"rank {self._group.members[position]} does not match {record}")
        except OSError:
            self._lost(position)

    def swap(self, number: int, descriptor: int | None = None) -> list[tuple[int, list[int]]]:
        """Give every peer a number, and perhaps a descriptor, and return theirs. Only after `agree`."""
        answers = []
        position = 0
        try:
            for position, peer, _ in self.peers or ():  # noqa: B007
                socket.send_fds(peer, [number.to_bytes(8)], [] if descriptor is None else [descriptor])
            for position, peer, _ in self.peers or ():  # noqa: B007
                data, descriptors, _flags, _address = socket.recv_fds(peer, 8, 1)
                answers.append((int.from_bytes(data + sockets.read(peer, 8 - len(data))), descriptors))
        except OSError:
            for _, descriptors in answers:
                for passed in descriptors:
                    os.close(passed)
            self._lost(position)
        return answers

    def close(self) -> None:
        self._doorbells = []
        for peer in self.peers or ():
            peer.socket.close()

    def _lost(self, position: int) -> NoReturn:
        self._epoch.check()
        self._epoch.fail(f"the connection to rank {self._group.members[position]} closed")

    def _connect(self) -> list[Peer]:
        """Dial the members of higher rank, and wait for the calls of the lower."""
        epoch = self._epoch
        me = self._epoch.site.rank
        name = digest(self._group.key)
        members = list(enumerate(self._group.members))
        found = [(index, epoch.dial(rank, name, sockets.CHECKS)) for index, rank in members if rank > me]
        found += [(index, epoch.answer(rank, name)) for index, rank in members if rank < me]
        self.peers = [Peer(index, peer, select.poll()) for index, peer in sorted(found, key=lambda pair: pair[0])]
        for peer in self.peers:
            peer.poller.register(peer.socket, select.POLLIN)
        return self.peers
