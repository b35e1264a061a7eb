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
_TRUNCATED = int(socket.MSG_CTRUNC)
_ANCILLARY = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)


class NeedsRay(Exception):
    """This is too large for a frame, or holds references that Ray must see."""


class Line:
    """An authenticated connection. At most one frame is on its way in each direction."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket, self.is_local = peer, peer.family == socket.AF_UNIX
        self._buffer = memoryview(bytearray(MOST_BYTES + 4))
        self._filled = 0
        self._poller = select.poll()
        self._poller.register(peer, select.POLLIN)
        self._outgoing: list[Shared] = []
        self._incoming: list[int] = []

    def pack(self, parcel: Any) -> Any:
        """A parcel as plain values, for the next `send`."""
        if type(parcel) is Parcel and not parcel.refs:
            return parcel[:2] if parcel.buffers or b"_stand_in" in parcel.data else parcel.data
        if type(parcel) is Shared and self.is_local and len(self._outgoing) < MOST_DESCRIPTORS:
            self._outgoing.append(parcel)
            return list(parcel.spans)
        if parcel is None:
            return None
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
        frame = len(data).to_bytes(4) + data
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
        buffer = self._buffer
        if not flags:
            wire.spin(self._poller)
        while self._filled < 4 or self._filled < 4 + int.from_bytes(buffer[:4]):
            count, ancillary, status, _ = self.socket.recvmsg_into([buffer[self._filled :]], _ANCILLARY, flags)
            for _, _, data in ancillary:
                self._incoming += array.array("i", data)
            if count == 0 or status & _TRUNCATED:
                raise ConnectionError("the connection closed, or this process is out of descriptors")
            self._filled += count
        end, self._filled = self._filled, 0
        return pickle.loads(buffer[4:end])

    def close(self) -> None:
        self.socket.close()
        while self._incoming:
            os.close(self._incoming.pop())

    __del__ = close
