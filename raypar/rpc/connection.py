"""A connection between a caller and a rank, which carries frames and the segments that go with them."""

from __future__ import annotations

import array
import math
import os
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Any

from raypar.ipc import sockets
from raypar.ipc.spinning import AdaptiveSpin
from raypar.rpc.segment_pool import Parcel, Shared

MOST_BYTES = 128 * 1024  # A frame fits in a socket's buffer, so sending does not wait for the reader.
MOST_DESCRIPTORS = 32
_LENGTH = struct.Struct("!I")
_TRUNCATED = int(socket.MSG_CTRUNC)
_ANCILLARY = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)


class NeedsRay(Exception):
    """This is too large for a frame, or holds references that Ray must see."""


class Line:
    """An authenticated connection. At most one frame is on its way in each direction."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket, self.is_local = peer, peer.family == socket.AF_UNIX
        self._buffer: memoryview | None = None
        self._filled = 0
        self._poller = select.poll()
        self._poller.register(peer, select.POLLIN)
        self._pace = AdaptiveSpin()
        self._announce: Callable[[], object] = lambda: None  # Makes the other end look at the socket.
        self.outgoing: list[Shared] = []  # The segments that go with the next frame.
        self._incoming: list[int] = []

    def pack(self, parcel: Any) -> Any:
        """A parcel as plain values, for the next `send`."""
        if parcel is None or type(parcel) is bytes:
            return parcel
        if type(parcel) is Parcel and not parcel.refs:
            return parcel[:2]
        if type(parcel) is Shared and self.is_local and len(self.outgoing) < MOST_DESCRIPTORS:
            self.outgoing.append(parcel)
            return list(parcel.spans)
        self.outgoing.clear()
        raise NeedsRay

    def unpack(self, packed: Any) -> Any:
        """Undo `pack`, in the same order."""
        if type(packed) is tuple:
            return Parcel(packed[0], packed[1], ())
        return Shared(self._incoming.pop(0), packed) if type(packed) is list else packed

    def send(self, frame: bytes) -> None:
        """Send a frame, with the segments that were packed for it."""
        shared, self.outgoing = self.outgoing, []
        if len(frame) > MOST_BYTES:
            raise NeedsRay
        self._announce()
        frame = _LENGTH.pack(len(frame)) + frame
        if shared:
            frame = frame[socket.send_fds(self.socket, [frame], [each.descriptor for each in shared]) :]
        if frame:
            self.socket.sendall(frame)

    def receive(self, deadline: float) -> memoryview | None:
        """The next frame, to be read before the next `send`. None at `deadline`; calling again goes on from there."""
        buffer = self._buffer = self._buffer or memoryview(bytearray(MOST_BYTES + 4))
        while self._filled < 4 or self._filled < 4 + _LENGTH.unpack_from(buffer)[0]:
            if not self._pace.wait(self._poller.poll, self._poll, deadline):
                return None
            count, ancillary, status, _ = self.socket.recvmsg_into((buffer[self._filled :],), _ANCILLARY)
            for _, _, data in ancillary:
                self._incoming += array.array("i", data)
            if count == 0 or status & _TRUNCATED:
                raise ConnectionError("the connection closed, or this process is out of descriptors")
            self._filled += count
        self._filled = 0
        return buffer[4:]

    def stop_receiving(self) -> None:
        """From another thread, make `receive` fail. A frame may still go out."""
        self.socket.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        sockets.hang_up(self.socket)
        self._announce()
        self.close()

    def close(self) -> None:
        """Let go of it, unknown to the other end if a forked process has it too."""
        self.socket.close()
        while self._incoming:
            os.close(self._incoming.pop())

    __del__ = close

    def _poll(self, deadline: float) -> bool:
        """Asleep in recv, a process would also be woken whenever its peer reads."""
        return bool(self._poller.poll(None if deadline == math.inf else max(0, deadline - monotonic()) * 1000))
