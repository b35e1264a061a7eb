"""A rank's connection to its peers, which outlives the generations of its transports."""

from __future__ import annotations

import socket

from raypar.comm import wire
from raypar.comm.generation import Generation, Site
from raypar.comm.mail import Mail


class Fabric:
    """Holds the current generation. Groups look here at every operation, and form their transports on first use."""

    stale = False  # Whether `catch_up` is due.

    def __init__(self, site: Site, timeout: float, collectives: str) -> None:
        self.site, self.timeout, self.collectives = site, timeout, collectives
        self._begin(0)
        self._door = wire.Door(site.host, site.node, site.secret, self._admit)
        site.announce(self._door.address)

    def renew(self, number: int) -> None:
        """Leave an aborted generation behind. Closing Gloo takes tens of milliseconds, so nobody waits for it."""
        old = self.generation
        self._begin(number)
        self.generation.journal.trace = old.journal.trace
        wire.background(old.close)

    def catch_up(self) -> None:
        """A world's own fabric is renewed by its coordinator."""

    def close(self) -> None:
        self._door.close()
        self.generation.close()

    def _begin(self, number: int) -> None:
        generation = Generation(self.site, number)
        mail = Mail(generation)
        generation.own(mail)
        self.generation, self.mail = generation, mail

    def _admit(self, peer: socket.socket, hello: bytes) -> None:
        self._greet(peer, *wire.PEER_HELLO.unpack(hello))

    def _greet(self, peer: socket.socket, number: int, group: int, rank: int, purpose: int) -> None:
        generation, mail = self.generation, self.mail
        if number != generation.number:
            peer.close()
        elif purpose == wire.MESSAGES:
            mail.read_from(peer, group, rank)
        else:
            generation.called_by(rank, group, peer)
