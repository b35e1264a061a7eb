"""A rank's end of the direct channel."""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
from math import inf
from typing import Any

from raypar.ipc import sockets
from raypar.protocol.calls import Head, Location, Outcome, PlainReply, PlainTicket, Reply
from raypar.rpc import trays
from raypar.rpc.connection import Line, NeedsRay
from raypar.rpc.framing import HELLO, of_reply, read_call
from raypar.rpc.segment_pool import INLINE_BYTES, Parcel, Pool
from raypar.worker.executor import Executor


class Server:
    """The turn's holder connects, and starts `serve` as an actor call. That keeps user code in the main thread."""

    def __init__(self, executor: Executor, here: Location, secret: bytes) -> None:
        self._executor, self._answer = executor, secret[sockets.SECRET_BYTES :]
        self._lock = threading.Lock()
        self._turn = 0
        self._pool = Pool()
        self._lines: dict[tuple[int, int], Line] = {}
        self.address = sockets.Endpoint(here.address, here.node_id, secret[: sockets.SECRET_BYTES], self._greet).address

    def serve(self, turn: int, serial: int) -> tuple[PlainTicket | None, PlainReply]:
        """Run calls until the line closes, or a reply needs Ray. Return the last reply, in case it did not arrive."""
        last: tuple[PlainTicket | None, PlainReply] = None, Reply(Outcome.REFUSED)
        with self._lock:
            line = self._lines.get((turn, serial))
        if line is None:
            return last
        executor, heads = self._executor, dict[int, Head]()
        try:
            while (frame := line.receive(inf)) is not None:
                number, index, head, common, own = read_call(line, frame)
                if head is not None:  # Python looks up a method quickly only by a name that it has interned.
                    heads[index] = *head[:7], sys.intern(head[7]) if type(head[7]) is str else head[7]
                ticket = turn, number
                reply = executor.execute(ticket, heads[index], common, own)
                del common, own  # Large arguments are not to be held while the rank is idle.
                last = ticket, reply
                if type(reply[1]) is Parcel:
                    last = ticket, self._send(line, Reply(*reply), store=heads[index][6])
                else:
                    line.send(of_reply(line, reply))
                del reply
        except (OSError, NeedsRay):
            pass
        finally:
            self._pool = Pool()  # This caller may still be reading, and the next would not wait for it.
            with self._lock:
                self._lines.pop((turn, serial), None)
                line.hang_up()
        return last

    def end_turns_before(self, turn: int) -> None:
        """Wake `serve`, so that the main thread is free for the next caller. A reply may still go out."""
        with self._lock:
            self._turn = turn
            for key in [key for key in self._lines if key[0] < turn]:
                with contextlib.suppress(OSError):
                    self._lines.pop(key).stop_receiving()

    def _send(self, line: Line, reply: Reply, store: bool) -> Reply:
        """Send a reply, and return a copy that holds on to none of the result's memory."""
        value: Any = reply.value
        if value.size > INLINE_BYTES:
            if store or not line.is_local or not (value := self._pool.write(value)):
                raise NeedsRay
            line.send(of_reply(line, reply._replace(value=value)))
            self._pool.recycle([value])  # A caller reads one reply before it sends its next call.
            return Reply(Outcome.UNSENDABLE, "large value (the socket closed)", reply.balance)
        reply = reply._replace(value=value.copy())
        line.send(of_reply(line, reply))
        return reply

    def _greet(self, peer: socket.socket, hello: bytes) -> None:
        turn, serial, with_trays = HELLO.unpack(hello)
        with self._lock:
            try:
                line = trays.answer(peer, self._answer, with_trays)
            except OSError:
                return peer.close()
            if turn < self._turn:
                return line.hang_up()
            self._lines[turn, serial] = line
