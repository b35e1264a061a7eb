"""Carrying one turn's calls to the ranks: over a socket where that works, and else as Ray actor calls."""

from __future__ import annotations

import hmac
import itertools
import socket
import struct
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray

from raypar.cluster import frames
from raypar.cluster.frames import Line, NeedsRay
from raypar.cluster.protocol import Grant, Outcome, Reply, Task, Ticket, made
from raypar.comm import wire

SLICE_SECONDS = 0.02
CONNECT_SECONDS = 2.0
MOST_ATTEMPTS = 3  # After that, a rank's port counts as closed.
MOST_FUNCTIONS = 1024  # On one connection.
_DONT_WAIT = int(socket.MSG_DONTWAIT)


class _Connection(Line):
    patience_ms = SLICE_SECONDS * 1000

    def __init__(self, peer: socket.socket, serial: int) -> None:
        super().__init__(peer)
        self.serial = serial
        self.functions: dict[bytes, int] = {}
        self.serving: Sequence[Any] = ()
        for option, microseconds in ((socket.SO_RCVTIMEO, int(SLICE_SECONDS * 1e6)), (socket.SO_SNDTIMEO, 900_000)):
            peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, microseconds))

    def call(self, number: int, task: Task) -> bytes | None:
        """Send a task. Return its frame, if that means the same on every connection."""
        function: Any = task.function
        is_new = type(function) is bytes and function not in self.functions
        if type(function) is bytes and not is_new:
            function = self.functions[function]
        frame = self.send(
            (number, task[:7], function, self.pack(task.common), task.own and [self.pack(each) for each in task.own])
        )
        if is_new:
            self.functions[function] = len(self.functions)
        return None if type(task.function) is bytes else frame


class Channel:
    def __init__(self, grant: Grant, node: str, unreachable: Counter[wire.Address]) -> None:
        self.turn, self.size = grant.turn, len(grant.actors)
        self.lost: dict[int, Exception] = {}  # Ranks whose reply Ray could not bring.
        self._grant, self._node, self._unreachable = grant, node, unreachable
        self._lines: dict[int, _Connection] = {}
        self._serials = itertools.count()
        self._on_line: list[int] = []
        self._on_ray: dict[Any, tuple[int, Any]] = {}
        self._tasks: Sequence[Task] = ()

    def send(self, ticket: Ticket, tasks: Sequence[Task], direct: bool) -> None:
        self._ticket, self._tasks = ticket, tasks
        frame, framed = None, None
        for rank, task in enumerate(tasks):
            line = self._lines.get(rank) or (self._connect(rank) if direct else None)
            try:
                if line is None or len(line.functions) >= MOST_FUNCTIONS:
                    raise NeedsRay
                if frame and task is framed:
                    line.socket.sendall(frame)
                else:
                    frame, framed = line.call(ticket.number, task), task
                if not line.serving:
                    line.serving = self._grant.actors[rank].serve.remote(self.turn, line.serial)
                self._on_line.append(rank)
            except (NeedsRay, OSError) as error:
                if line is not None and (line.serving or isinstance(error, OSError)):
                    self._hang_up(rank)  # That ends its `serve`, and frees the actor for this call.
                self._through_ray(rank)

    def is_direct(self) -> bool:
        return len(self._lines) == self.size

    def receive(self, deadline: float | None = None) -> dict[int, Reply]:
        """The replies that have come, after waiting for the rest a short while, or until `deadline`, at most."""
        replies, flags, waiting, self._on_line = {}, 0 if deadline is None else _DONT_WAIT, self._on_line, []
        for rank in waiting:
            line = self._lines[rank]
            if deadline is not None:
                line.wait(deadline - time.monotonic())
            try:
                reply = made(Reply, line.receive(flags))
                replies[rank] = (
                    reply
                    if reply[1] is None or type(reply[1]) is bytes
                    else reply._replace(value=line.unpack(reply[1]))
                )
            except BlockingIOError:
                flags = _DONT_WAIT
                self._on_line.append(rank)
            except OSError:  # `serve` has ended. Its return value says how.
                self._on_ray[line.serving[0]] = rank, line.serving[1]
                self._hang_up(rank)
        if self._on_ray:
            self._collect(replies, 0 if flags else SLICE_SECONDS)
        if not self._on_line and not self._on_ray:
            self._tasks = ()
        return replies

    def close(self) -> None:
        for rank in list(self._lines):
            self._hang_up(rank)

    def _collect(self, replies: dict[int, Reply], seconds: float) -> None:
        for ref in ray.wait(list(self._on_ray), num_returns=len(self._on_ray), timeout=seconds)[0]:
            rank, stored = self._on_ray.pop(ref)
            try:
                ticket, reply = ray.get(ref)
            except ray.exceptions.RayError as error:
                self.lost[rank] = error
                continue
            if ticket != self._ticket:
                self._through_ray(rank)  # The rank never heard this call.
            else:
                replies[rank] = reply._replace(value=stored) if reply.outcome == Outcome.STORED else reply

    def _through_ray(self, rank: int) -> None:
        reply, stored = self._grant.actors[rank].execute.remote(self._ticket, self._tasks[rank])
        self._on_ray[reply] = rank, stored

    def _connect(self, rank: int) -> _Connection | None:
        door, secret, serial = self._grant.doors[rank], self._grant.secret, next(self._serials)
        if (
            door is None
            or not self._node  # Through Ray Client.
            or self._unreachable[door] >= MOST_ATTEMPTS
            or self._unreachable[door._replace(port=0, local="")]
        ):
            return None
        peer = None
        try:
            peer = wire.dial(
                door, self._node, secret[: wire.SECRET_BYTES] + frames.HELLO.pack(self.turn, serial), CONNECT_SECONDS
            )
            peer.settimeout(CONNECT_SECONDS)
            # Replies are unpickled too, so the rank has to show its half of the secret.
            if not hmac.compare_digest(wire.read(peer, wire.SECRET_BYTES), secret[wire.SECRET_BYTES :]):
                raise ConnectionError("wrong secret")
            peer.settimeout(None)
        except OSError as error:
            if peer is not None:
                peer.close()
            # A firewall that drops packets does so for the whole node. Do not wait for it once for each rank.
            self._unreachable[
                door._replace(port=0, local="") if peer is None and isinstance(error, TimeoutError) else door
            ] += 1
            return None
        line = self._lines[rank] = _Connection(peer, serial)
        return line

    def _hang_up(self, rank: int) -> None:
        line = self._lines.pop(rank)
        wire.hang_up(line.socket)
        line.close()
