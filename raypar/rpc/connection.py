"""A direct connection between a caller and a worker, which carries frames."""

from __future__ import annotations

import array
import hmac
import math
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from raypar.ipc import sockets
from raypar.ipc.busy_wait import AdaptiveSpin

MOST_BYTES = 128 * 1024  # A frame fits in a socket's buffer, so sending does not wait for the reader.
MOST_DESCRIPTORS = 32
CONNECT_SECONDS = 2.0
HELLO = struct.Struct("!QQ16x")  # The lease, and the connection's number within it.
_LENGTH = struct.Struct("!I")
_TRUNCATED = int(socket.MSG_CTRUNC)
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
_SEND_TIMEOUT = struct.pack("ll", 0, 900_000)  # Seconds and microseconds.


class NeedsRay(Exception):
    """A message is too large for this connection, or holds references that Ray must see."""


class Frame(NamedTuple):
    """One message on a connection."""

    data: bytes | memoryview
    descriptors: Sequence[int] = ()  # Of segments of shared memory. Whoever receives them must close them.


class Connection:
    """A socket that carries frames. At most one frame is on its way in each direction."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self.is_local = peer.family == socket.AF_UNIX
        self._buffer = memoryview(bytearray(_LENGTH.size + MOST_BYTES))
        self._filled = 0
        self._descriptors: list[int] = []
        self._poller = select.poll()
        self._poller.register(peer, select.POLLIN)
        self._spin = AdaptiveSpin()

    def send(self, frame: Frame) -> None:
        """Send a frame, or raise `NeedsRay` if it is too large."""
        if len(frame.data) > MOST_BYTES or len(frame.descriptors) > (MOST_DESCRIPTORS if self.is_local else 0):
            raise NeedsRay
        data = _LENGTH.pack(len(frame.data)) + frame.data
        sent = socket.send_fds(self.socket, [data], frame.descriptors) if frame.descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self, deadline: float) -> Frame | None:
        """The next frame, whose data is valid until the next `receive`. None at `deadline`, and nothing is lost."""
        while True:
            if not self._spin.wait(self._poller.poll, self._sleep, deadline):
                return None
            count, ancillary, flags, _ = self.socket.recvmsg_into([self._buffer[self._filled :]], _ANCILLARY_BYTES)
            for _, _, data in ancillary:
                self._descriptors += array.array("i", data)
            if count == 0 or flags & _TRUNCATED:
                raise ConnectionError("the connection closed, or this process is out of descriptors")
            self._filled += count
            if self._filled >= _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]:
                break
        frame = Frame(self._buffer[_LENGTH.size : self._filled], self._descriptors)
        self._filled = 0
        self._descriptors = []
        return frame

    def stop_receiving(self) -> None:
        """From another thread, make `receive` fail. A frame may still go out."""
        self.socket.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        sockets.hang_up(self.socket)
        self.close()

    def close(self) -> None:
        """Let go of it. If a forked process has it too, the other end does not notice."""
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    __del__ = close

    def _sleep(self, deadline: float) -> bool:
        """Asleep in recv instead, a process would also be woken whenever its peer reads."""
        return bool(self._poller.poll(None if deadline == math.inf else max(0, deadline - time.monotonic()) * 1000))


class NodeUnreachable(ConnectionError):
    """Nothing at all came back, as behind a firewall that drops packets."""


def connect(endpoint: sockets.Address, from_node: str, secret: bytes, lease: int, number: int) -> Connection:
    """Open a direct connection to a rank. Both ends unpickle what they receive, so each has to show its half of `secret`."""
    own_half, their_half = secret[: sockets.SECRET_BYTES], secret[sockets.SECRET_BYTES :]
    try:
        peer = sockets.dial(endpoint, from_node, own_half + HELLO.pack(lease, number), CONNECT_SECONDS)
    except TimeoutError:
        raise NodeUnreachable from None
    try:
        peer.settimeout(CONNECT_SECONDS)
        if not hmac.compare_digest(sockets.read(peer, sockets.SECRET_BYTES), their_half):
            raise ConnectionError("wrong secret")
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
    except BaseException:
        peer.close()
        raise
    return Connection(peer)
