"""A worker's end of its direct connections."""

from __future__ import annotations

import contextlib
import math
import socket
import sys
import threading
from collections.abc import Iterator

from raypar.ipc import sockets
from raypar.protocol.calls import CallId, Outcome, RayReply, Reply, Task
from raypar.protocol.payloads import INLINE_BYTES, Payload
from raypar.protocol.startup import Location
from raypar.rpc import wire_format
from raypar.rpc.connection import HELLO, Connection, NeedsRay
from raypar.rpc.segment_pool import SegmentPool


class Caller:
    """The holder of a lease, at the other end of one connection."""

    def __init__(self, lease: int, connection: Connection | None) -> None:
        self.last_reply = RayReply(None, Reply(Outcome.REFUSED))  # For Ray to carry, in case the connection did not.
        self._lease = lease
        self._connection = connection
        # Not shared with the next caller, who would not wait for this one to finish reading.
        self._pool = SegmentPool()

    def next_call(self) -> tuple[CallId, Task] | None:
        """Wait for the next call. None once the connection has closed, which it does at the end of the lease."""
        try:
            frame = self._connection.receive(math.inf) if self._connection else None
        except OSError:
            return None
        if frame is None:
            return None
        number, task = wire_format.unpack_task(frame)
        return CallId(self._lease, number), task

    def send(self, call: CallId, reply: Reply, store_result: bool) -> None:
        """Send a reply.

        If the reply cannot go over this connection, that is the connection's end, and Ray carries `last_reply`.
        """
        assert self._connection is not None
        self.last_reply = RayReply(call, reply)
        try:
            if isinstance(reply.result, Payload) and reply.result.size > INLINE_BYTES:
                self._send_shared(self._connection, call, reply, reply.result, store_result)
                return
            if isinstance(reply.result, Payload):
                reply = reply._replace(result=reply.result.copy())  # So that the result's tensors can be freed.
                self.last_reply = RayReply(call, reply)
            self._connection.send(wire_format.pack_reply(reply))
        except (OSError, NeedsRay):
            self._connection = None

    def _send_shared(self, connection: Connection, call: CallId, reply: Reply, result: Payload, store: bool) -> None:
        shared = self._pool.write(result) if connection.is_local and not store else None
        if shared is None:
            raise NeedsRay
        connection.send(wire_format.pack_reply(reply._replace(result=shared)))
        self._pool.recycle([shared])  # A caller reads one reply before it sends its next call.
        lost = Reply(Outcome.UNSENDABLE, balance=reply.balance, problem="large value (the socket closed)")
        self.last_reply = RayReply(call, lost)  # A large result is not kept while the rank is idle.


class CallServer:
    """Accepts callers' direct connections.

    A lease's holder connects, and then starts `Worker.serve` as an actor call, which runs in the main thread.
    """

    def __init__(self, here: Location, secret: bytes, listen: bool) -> None:
        callers_half = secret[: sockets.SECRET_BYTES]
        self._own_half = secret[sockets.SECRET_BYTES :]
        self._lock = threading.Lock()
        self._lease = 0
        self._connections: dict[tuple[int, int], Connection] = {}  # By lease, and number within it.
        self._endpoint = sockets.Endpoint(here.address, here.node_id, callers_half, self._greet) if listen else None
        self.address = self._endpoint.address if self._endpoint else None

    def close(self) -> None:
        self.end_leases_before(sys.maxsize)
        if self._endpoint is not None:
            self._endpoint.close()

    @contextlib.contextmanager
    def caller(self, lease: int, number: int) -> Iterator[Caller]:
        """Hand a connection to the main thread for a block, and close it afterwards."""
        with self._lock:
            connection = self._connections.get((lease, number))
        try:
            yield Caller(lease, connection)
        finally:
            with self._lock:
                self._connections.pop((lease, number), None)
                if connection is not None:
                    connection.hang_up()

    def end_leases_before(self, lease: int) -> None:
        """Free the main thread for the next caller. A reply may still go out."""
        with self._lock:
            self._lease = lease
            for key in [key for key in self._connections if key[0] < lease]:
                with contextlib.suppress(OSError):
                    self._connections.pop(key).stop_receiving()

    def _greet(self, peer: socket.socket, hello: bytes) -> None:
        lease, number = HELLO.unpack(hello)
        connection = Connection(peer)
        with self._lock:
            try:
                peer.sendall(self._own_half)
            except OSError:
                connection.close()
                return
            if lease < self._lease:
                connection.hang_up()
            else:
                self._connections[lease, number] = connection
