"""A line within a node: small frames lie in shared memory, at a quarter of a socket's cost."""

from __future__ import annotations

import contextlib
import os
import socket
from time import monotonic

from raypar.ipc import doorbells, segments, sockets
from raypar.rpc.connection import Line

TRAY_BYTES = 16 * 1024  # For one direction: a bell, a byte that says whether there is a frame, and the frame.
WATCH_SECONDS = 1.0  # A sleeper looks this often whether the other process has gone.
_FULL, _FRAME = doorbells.BYTES, doorbells.BYTES + 1


class TrayLine(Line):
    """A ring with an empty tray means that the socket has a frame, or has closed."""

    def __init__(self, peer: socket.socket, outward: memoryview, inward: memoryview) -> None:
        super().__init__(peer)
        self._out, self._in = outward, inward
        self._frame = inward[_FRAME:]
        self._doorbell, self._their_bell = doorbells.Doorbell(inward), doorbells.Doorbell(outward)
        self._announce = self._their_bell.ring
        self._on_socket = self._stopped = False

    def send(self, frame: bytes) -> None:
        if self.outgoing or (end := _FRAME + len(frame)) > TRAY_BYTES:
            return super().send(frame)
        self._out[_FRAME:end] = frame
        self._out[_FULL] = 1
        self._announce()

    def receive(self, deadline: float) -> memoryview | None:
        if not self._on_socket:
            if not (self._doorbell.take(False) or self._pace.wait(self._doorbell.take, self._sleep, deadline)):
                return None
            if self._stopped:
                raise ConnectionError("this end has stopped receiving")
            if self._in[_FULL]:
                self._in[_FULL] = 0
                return self._frame
        frame = super().receive(deadline)
        self._on_socket = frame is None
        return frame

    def stop_receiving(self) -> None:
        self._stopped = True
        self._doorbell.ring()
        super().stop_receiving()

    def _sleep(self, deadline: float) -> bool:
        while not self._doorbell.take(True, min(deadline - monotonic(), WATCH_SECONDS)):
            if self._poller.poll(0):  # A frame is announced before it is sent, so with no ring this is the end.
                if self._doorbell.take(False):
                    break
                raise ConnectionError("the connection closed")
            if monotonic() >= deadline:
                return False
        return True


def answer(peer: socket.socket, secret: bytes, with_trays: bool) -> Line:
    """A rank's end of a new connection. It shows its secret, and sends trays along if it can make them."""
    with contextlib.ExitStack() as stack:
        memory = None
        with contextlib.suppress(OSError):
            if with_trays and peer.family == socket.AF_UNIX:
                descriptor = segments.create(2 * TRAY_BYTES)
                stack.callback(os.close, descriptor)
                mapped = segments.attach(descriptor, 2 * TRAY_BYTES, writable=True)
                doorbells.Doorbell(mapped).create()
                doorbells.Doorbell(mapped[TRAY_BYTES:]).create()
                memory = mapped
        if memory is None:
            peer.sendall(secret)
            return Line(peer)
        socket.send_fds(peer, [secret], [descriptor])
        return TrayLine(peer, memory[:TRAY_BYTES], memory[TRAY_BYTES:])


def hear(peer: socket.socket) -> tuple[bytes, Line]:
    """A caller's end of a new connection, and the secret that the rank has shown."""
    secret, descriptors, status, _ = socket.recv_fds(peer, sockets.SECRET_BYTES, 1)
    try:
        if status & socket.MSG_CTRUNC:
            raise ConnectionError("this process is out of descriptors")
        if not descriptors:
            return secret + sockets.read(peer, sockets.SECRET_BYTES - len(secret)), Line(peer)
        memory = segments.attach(descriptors[0], 2 * TRAY_BYTES, writable=True)
        return secret, TrayLine(peer, memory[TRAY_BYTES:], memory[:TRAY_BYTES])
    finally:
        for each in descriptors:
            os.close(each)
