"""Plain sockets between ranks, for comparing collectives before they run and for CPU sends and receives."""

from __future__ import annotations

import contextlib
import hmac
import socket
import struct
import threading
from collections.abc import Callable

HELLO = struct.Struct("!16sQQIB")  # secret, generation, group, the dialling rank, purpose
HELLO_SECONDS = 60.0
CHECKS, MESSAGES = 0, 1

Greeter = Callable[[socket.socket, int, int, int, int], None]


def listen(host: str) -> socket.socket:
    """Listen on a free port of this one address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)


def serve(listener: socket.socket, secret: bytes, greet: Greeter) -> None:
    """Accept peers in the background. `greet` gets each that knows the secret, in a thread that it may keep."""

    def admit(peer: socket.socket) -> None:
        try:
            peer.settimeout(HELLO_SECONDS)
            claimed, *hello = HELLO.unpack(read(peer, HELLO.size))
            if not hmac.compare_digest(claimed, secret):
                raise ConnectionError("wrong secret")
            _tune(peer)
        except OSError:
            peer.close()
        else:
            greet(peer, *hello)

    def accept() -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(ConnectionError):
                background(admit, listener.accept()[0])

    background(accept)


def dial(address: tuple[str, int], hello: bytes) -> socket.socket:
    peer = socket.create_connection(address, timeout=HELLO_SECONDS)
    _tune(peer)
    peer.sendall(hello)
    return peer


def read(peer: socket.socket, size: int) -> bytes:
    data = peer.recv(size, socket.MSG_WAITALL)
    if len(data) < size:
        rest = bytearray(size - len(data))
        read_into(peer, memoryview(rest))
        data += rest
    return data


def read_into(peer: socket.socket, view: memoryview) -> None:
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
    threading.Thread(target=target, args=args, name=f"raypar-{target.__name__.lstrip('_')}", daemon=True).start()


def _tune(peer: socket.socket) -> None:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
