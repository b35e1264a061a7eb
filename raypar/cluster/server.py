"""A rank's end of the direct channel."""

from __future__ import annotations

import contextlib
import socket
import threading
from typing import Any

from raypar.cluster import frames
from raypar.cluster.executor import Executor
from raypar.cluster.frames import Line, NeedsRay
from raypar.cluster.parcels import INLINE_BYTES, Parcel, Pool
from raypar.cluster.protocol import Location, Outcome, Reply, Task, Ticket, made
from raypar.comm import wire


class Server:
    """The turn's holder connects, and starts `serve` as an actor call. That keeps user code in the main thread."""

    def __init__(self, executor: Executor, here: Location, secret: bytes) -> None:
        self._executor, self._answer = executor, secret[wire.SECRET_BYTES :]
        self._lock = threading.Lock()
        self._turn = 0
        self._pool = Pool()
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        self.address = wire.Door(here.address, here.node_id, secret[: wire.SECRET_BYTES], self._greet).address

    def serve(self, turn: int, serial: int) -> tuple[Ticket | None, Reply]:
        """Run calls until the line closes, or a reply needs Ray. Return the last reply, in case it did not arrive."""
        last: tuple[Ticket | None, Reply] = None, Reply(Outcome.REFUSED)
        if (peer := self._sockets.get((turn, serial))) is None:
            return last
        line, functions = Line(peer, spin=wire.spare_cores() > 0), list[bytes]()
        try:
            while True:
                number, head, function, common, own = line.receive()
                if type(function) is bytes:
                    functions.append(function)
                elif type(function) is int:
                    function = functions[function]
                if own or not (common is None or type(common) is bytes):
                    common, own = line.unpack(common), [line.unpack(each) for each in own]
                ticket, task = made(Ticket, (turn, number)), made(Task, (*head, function, common, own))
                reply, store = self._executor.execute(ticket, task), task.store_result
                del task, common, own  # Large arguments are not to be held while the rank is idle.
                last = ticket, reply
                if type(reply[1]) is Parcel:
                    last = ticket, self._send(line, reply, store)
                else:
                    line.send(reply[:])
                del reply
        except (OSError, NeedsRay):
            return last
        finally:
            self._pool = Pool()  # This caller may still be reading, and the next would not wait for it.
            with self._lock:
                self._sockets.pop((turn, serial), None)
                wire.hang_up(peer)
                line.close()

    def end_turns_before(self, turn: int) -> None:
        """Wake `serve`, so that the main thread is free for the next caller. A reply may still go out."""
        with self._lock:
            self._turn = turn
            for key in [key for key in self._sockets if key[0] < turn]:
                with contextlib.suppress(OSError):
                    self._sockets.pop(key).shutdown(socket.SHUT_RD)

    def _send(self, line: Line, reply: Reply, store: bool) -> Reply:
        """Send a reply, and return a copy that holds on to none of the result's memory."""
        value: Any = reply.value
        if value.size > INLINE_BYTES:
            if store or not line.is_local or not (value := self._pool.write(value)):
                raise NeedsRay
            line.send((reply.outcome, line.pack(value), reply.balance, reply.output))
            self._pool.recycle([value])  # A caller reads one reply before it sends its next call.
            return Reply(Outcome.UNSENDABLE, "large value (the socket closed)", reply.balance)
        reply = reply._replace(value=value.copy())
        line.send((reply.outcome, line.pack(reply.value), reply.balance, reply.output))
        return reply

    def _greet(self, peer: socket.socket, hello: bytes) -> None:
        turn, serial = frames.HELLO.unpack(hello)
        with self._lock, contextlib.suppress(OSError):
            if turn >= self._turn:
                self._sockets[turn, serial] = peer
            peer.sendall(self._answer)
            if turn < self._turn:
                peer.close()
