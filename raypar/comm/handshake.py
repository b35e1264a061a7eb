"""Comparing a collective on all members before any data moves. Gloo ends the process on some mismatches."""

from __future__ import annotations

import socket
import struct

from raypar.comm import wire
from raypar.comm.generation import Generation
from raypar.comm.records import GroupInfo, Record, digest

CARD = struct.Struct("!Qqq")  # the signature's digest; elements that I send you; elements that I expect from you


class Handshake:
    """Every member tells every other what it is about to do. That also makes it a barrier."""

    def __init__(self, generation: Generation, group: GroupInfo) -> None:
        self._generation, self._group = generation, group
        self._peers: list[tuple[int, socket.socket]] | None = None

    def agree(self, record: Record) -> None:
        if self._peers is None:
            self._peers = self._connect()
        mark = digest(record.signature)
        sent, expected = record.splits or ((0,) * len(self._group.members),) * 2
        index = 0
        try:
            for index, peer in self._peers:
                peer.sendall(CARD.pack(mark, sent[index], expected[index]))
            for index, peer in self._peers:
                if wire.read(peer, CARD.size) != CARD.pack(mark, expected[index], sent[index]):
                    self._generation.fail(f"rank {self._group.members[index]} does not match {record}")
        except OSError:
            self._generation.check()
            self._generation.fail(f"the connection to rank {self._group.members[index]} closed")

    def close(self) -> None:
        for _, peer in self._peers or ():
            peer.close()

    def _connect(self) -> list[tuple[int, socket.socket]]:
        generation, me, name = self._generation, self._generation.site.rank, digest(self._group.key)
        members = list(enumerate(self._group.members))
        dialled = [(index, generation.dial(rank, name, wire.CHECKS)) for index, rank in members if rank > me]
        return dialled + [(index, generation.answer(rank, name)) for index, rank in members if rank < me]
