"""A rank's connection to its peers, which outlives the generations of its transports."""

from __future__ import annotations

import socket

from raypar.comm import wire
from raypar.comm.generation import Generation, Site
from raypar.comm.mail import Mail


class Fabric:
    """Holds the current generation. Groups look here at every operation, and form their transports on first use."""

    def __init__(self, site: Site, listener: socket.socket, timeout: float) -> None:
        self.site, self.timeout = site, timeout
        self._begin(0)
        wire.serve(listener, site.secret, self._greet)
        site.announce(listener.getsockname()[1])

    def renew(self, number: int) -> None:
        """Leave an aborted generation behind. Closing Gloo takes tens of milliseconds, so nobody waits for it."""
        old = self.generation
        self._begin(number)
        wire.background(old.close)

    def _begin(self, number: int) -> None:
        generation = Generation(self.site, number)
        mail = Mail(generation)
        generation.own(mail)
        self.generation, self.mail = generation, mail

    def _greet(self, peer: socket.socket, number: int, group: int, rank: int, purpose: int) -> None:
        generation, mail = self.generation, self.mail
        if number != generation.number:
            peer.close()
        elif purpose == wire.MESSAGES:
            mail.read_from(peer, group, rank)
        else:
            generation.called_by(rank, group, peer)
