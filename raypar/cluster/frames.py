"""Calls and replies as frames on a socket."""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import struct
from typing import Any

from raypar.cluster.parcels import Parcel, Shared
from raypar.comm import wire

MOST_BYTES = 128 * 1024  # A frame fits in a socket's buffer, so sending does not wait for the reader.
MOST_DESCRIPTORS = 32
HELLO = struct.Struct("!QQ16x")  # The turn, and the connection's number within it.
_LENGTH = struct.Struct("!I")
_TRUNCATED = int(socket.MSG_CTRUNC)
_ANCILLARY = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)


class NeedsRay(Exception):
    """This is too large for a frame, or holds references that Ray must see."""


class Line:
    """An authenticated connection. At most one frame is on its way in each direction."""

    patience_ms: float | None = None  # Of `receive`.

    def __init__(self, peer: socket.socket, spin: bool = True) -> None:
        self.socket, self.is_local, self._spin = peer, peer.family == socket.AF_UNIX, spin
        self._buffer = memoryview(bytearray(MOST_BYTES + 4))
        self._filled = 0
        self._poller = select.poll()
        self._poller.register(peer, select.POLLIN)
        self._outgoing: list[Shared] = []
        self._incoming: list[int] = []

    def pack(self, parcel: Any) -> Any:
        """A parcel as plain values, for the next `send`."""
        if parcel is None or type(parcel) is bytes:
            return parcel
        if type(parcel) is Parcel and not parcel.refs:
            return parcel[:2]
        if type(parcel) is Shared and self.is_local and len(self._outgoing) < MOST_DESCRIPTORS:
            self._outgoing.append(parcel)
            return list(parcel.spans)
        self._outgoing.clear()
        raise NeedsRay

    def unpack(self, packed: Any) -> Any:
        """Undo `pack`, in the same order."""
        if type(packed) is tuple:
            return Parcel(packed[0], packed[1], ())
        return Shared(self._incoming.pop(0), packed) if type(packed) is list else packed

    def send(self, message: Any) -> bytes | None:
        """Return the frame, unless descriptors went with it."""
        data = pickle.dumps(message, 5)
        segments, self._outgoing = self._outgoing, []
        if len(data) > MOST_BYTES:
            raise NeedsRay
        frame = _LENGTH.pack(len(data)) + data
        if segments:
            frame = frame[socket.send_fds(self.socket, [frame], [each.descriptor for each in segments]) :]
        if frame:
            self.socket.sendall(frame)
        return None if segments else frame

    def wait(self, seconds: float) -> None:
        if seconds > 0:
            self._poller.poll(seconds * 1000)

    def receive(self, flags: int = 0) -> Any:
        """The next message. After a BlockingIOError, calling again goes on where this left off."""
        buffer, filled = self._buffer, self._filled
        # Asleep in recv, a process would also be woken whenever its peer reads.
        if not flags and not (self._spin and wire.spin(self._poller)) and not self._poller.poll(self.patience_ms):
            raise BlockingIOError
        while filled < 4 or filled < 4 + _LENGTH.unpack_from(buffer)[0]:
            count, ancillary, status, _ = self.socket.recvmsg_into((buffer[filled:],), _ANCILLARY, flags)
            for _, _, data in ancillary:
                self._incoming += array.array("i", data)
            if count == 0 or status & _TRUNCATED:
                raise ConnectionError("the connection closed, or this process is out of descriptors")
            filled = self._filled = filled + count
        self._filled = 0
        return pickle.loads(buffer[4:filled])

    def close(self) -> None:
        self.socket.close()
        while self._incoming:
            os.close(self._incoming.pop())

    __del__ = close
