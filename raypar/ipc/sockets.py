"""Plain sockets: Unix ones within a node, TCP between nodes. Needs no torch."""

from __future__ import annotations

import contextlib
import hmac
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

SECRET_BYTES = 16
HELLO_BYTES = 32
HELLO_SECONDS = 60.0
PEER_HELLO = struct.Struct("!QQIB11x")  # epoch, group, the dialling rank, purpose
CHECKS, MESSAGES = 0, 1


class Address(NamedTuple):
    """Where an `Endpoint` listens."""

    node: str
    host: str
    port: int
    local: str  # The name of a Unix socket in Linux's abstract namespace, which leaves no file. Empty elsewhere.


def listen(host: str) -> socket.socket:
    """Listen on a free port of this one address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)


class Endpoint:
    """Accepts connections in the background. `greet` gets each that knows the secret, in a thread that it may keep."""

    def __init__(self, host: str, node: str, secret: bytes, greet: Callable[[socket.socket, bytes], None]) -> None:
        self._secret = secret
        self._greet = greet
        self._listeners = [listen(host)]
        if sys.platform == "linux":
            self._listeners.append(socket.socket(socket.AF_UNIX))
            self._listeners[1].bind("")
            self._listeners[1].listen(4096)
        local = self._listeners[1].getsockname().decode() if len(self._listeners) > 1 else ""
        self.address = Address(node, host, self._listeners[0].getsockname()[1], local)
        self._closed = False
        for listener in self._listeners:
            background(self._accept, listener)

    def close(self) -> None:
        self._closed = True
        for listener in self._listeners:
            hang_up(listener)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed:
                try:
                    background(self._admit, listener.accept()[0])
                except (OSError, RuntimeError):
                    threading.Event().wait(0.05)  # Descriptors or threads are short, for now.

    def _admit(self, peer: socket.socket) -> None:
        """Check a new connection's secret, and hand it to `greet` with its hello."""
        try:
            peer.settimeout(HELLO_SECONDS)
            if not hmac.compare_digest(read(peer, SECRET_BYTES), self._secret):
                raise ConnectionError("wrong secret")
            hello = read(peer, HELLO_BYTES)
            _tune(peer)
        except OSError:
            peer.close()
        else:
            self._greet(peer, hello)


def dial(address: Address, from_node: str, greeting: bytes, seconds: float = HELLO_SECONDS) -> socket.socket:
    """Connect to an endpoint and send it `greeting`: by its Unix socket on the same node, and otherwise by TCP."""
    peer = None
    if address.local and address.node == from_node:
        peer = socket.socket(socket.AF_UNIX)
        if peer.connect_ex(address.local):  # Containers on one node need not share the namespace.
            peer.close()
            peer = None
    peer = peer or socket.create_connection((address.host, address.port), timeout=seconds)
    _tune(peer)
    peer.sendall(greeting)
    return peer


def read(peer: socket.socket, size: int) -> bytes:
    """Receive exactly `size` bytes. Raises ConnectionError if the peer closes first."""
    data = peer.recv(size, socket.MSG_WAITALL)
    if len(data) < size:
        rest = bytearray(size - len(data))
        read_into(peer, memoryview(rest))
        data += rest
    return data


def read_into(peer: socket.socket, view: memoryview) -> None:
    """Fill `view` from the socket. Raises ConnectionError if the peer closes first."""
    while view.nbytes:
        count = peer.recv_into(view, 0, socket.MSG_WAITALL)
        if count == 0:
            raise ConnectionError("the peer closed the connection")
        view = view[count:]


def hang_up(peer: socket.socket) -> None:
    """Wake whoever is blocked on the socket, at both ends. It is closed when its last user lets go."""
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def background(target: Callable[..., object], *args: object) -> None:
    """Run a function in a daemon thread that is named after it."""
    threading.Thread(target=target, args=args, name=f"raypar-{target.__name__.lstrip('_')}", daemon=True).start()


def _tune(peer: socket.socket) -> None:
    peer.settimeout(None)
    if peer.family != socket.AF_UNIX:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
