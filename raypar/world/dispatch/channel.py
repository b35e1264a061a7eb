"""Carrying one turn's calls to the ranks: over a line of its own where that works, and else as Ray actor calls."""

from __future__ import annotations

import hmac
import itertools
import socket
import struct
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from raypar.ipc import segments, sockets
from raypar.protocol.calls import Grant, Head, Outcome, Reply, Task, Ticket
from raypar.rpc import trays
from raypar.rpc.connection import Line, NeedsRay
from raypar.rpc.framing import HELLO, of_call, read_reply

CONNECT_SECONDS = 2.0
MOST_ATTEMPTS = 3  # After that, a rank's port counts as closed.
MOST_HEADS = 256


@dataclass(slots=True)
class _Connection:
    line: Line
    serial: int
    heads: set[int] = field(default_factory=set)  # Those that the rank has been sent.
    serving: Sequence[Any] = ()


class Channel:
    def __init__(self, grant: Grant, node: str, unreachable: Counter[sockets.Address]) -> None:
        self.turn, self.size = grant.turn, len(grant.actors)
        self.lost: dict[int, Exception] = {}  # Ranks whose reply Ray could not bring.
        self._grant, self._node, self._unreachable = grant, node, unreachable
        self._connections: dict[int, _Connection] = {}
        self._heads: dict[Head, int] = {}  # A task's head, with its function, is sent once and then by its number.
        self._serials = itertools.count()
        self._on_line: list[int] = []
        self._on_ray: dict[Any, tuple[int, Any]] = {}
        self._tasks: Sequence[Task] = ()

    def send(self, ticket: Ticket, tasks: Sequence[Task], direct: bool) -> None:
        self._ticket, self._tasks = ticket, tasks
        frame, framed, index, number = b"", None, 0, ticket[1]
        for rank, task in enumerate(tasks):
            connection = self._connections.get(rank) or (self._connect(rank) if direct else None)
            try:
                if connection is None:
                    raise NeedsRay
                line, heads = connection.line, connection.heads
                if task is not framed or index not in heads:
                    head, framed = task[:8], None
                    index = self._heads.get(head) or self._add_head(head)
                    frame = of_call(line, number, index, None if index in heads else head, task[8], task[9])
                    framed = None if line.outgoing else task
                    line.send(frame)
                    heads.add(index)
                else:
                    line.send(frame)
                if not connection.serving:
                    connection.serving = self._grant.actors[rank].serve.remote(self.turn, connection.serial)
                self._on_line.append(rank)
            except (NeedsRay, OSError) as error:
                if connection is not None and (connection.serving or isinstance(error, OSError)):
                    self._hang_up(rank)  # That ends its `serve`, and frees the actor for this call.
                self._through_ray(rank)

    def is_direct(self) -> bool:
        return len(self._connections) == self.size

    def receive(self, deadline: float) -> dict[int, Reply]:
        """The replies that have come, after waiting for the rest until `deadline` at most."""
        replies, waiting, self._on_line = {}, self._on_line, []
        for rank in waiting:
            connection = self._connections[rank]
            try:
                if (frame := connection.line.receive(deadline)) is None:
                    self._on_line.append(rank)
                else:
                    replies[rank] = read_reply(connection.line, frame)
            except OSError:  # `serve` has ended. Its return value says how.
                self._on_ray[connection.serving[0]] = rank, connection.serving[1]
                self._hang_up(rank)
        if self._on_ray:
            self._collect(replies, max(0.0, deadline - time.monotonic()))
        if not self._on_line and not self._on_ray:
            self._tasks = ()
        return replies

    def close(self) -> None:
        for rank in list(self._connections):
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

    def _add_head(self, head: Head) -> int:
        if len(self._heads) >= MOST_HEADS:
            self._heads.clear()
            for connection in self._connections.values():
                connection.heads.clear()
        return self._heads.setdefault(head, len(self._heads) + 1)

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
            hello = HELLO.pack(self.turn, serial, segments.are_on())
            peer = sockets.dial(door, self._node, secret[: sockets.SECRET_BYTES] + hello, CONNECT_SECONDS)
            peer.settimeout(CONNECT_SECONDS)
            shown, line = trays.hear(peer)
            # Replies are unpickled too, so the rank has to show its half of the secret.
            if not hmac.compare_digest(shown, secret[sockets.SECRET_BYTES :]):
                raise ConnectionError("wrong secret")
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 900_000))
        except OSError as error:
            if peer is not None:
                peer.close()
            # A firewall that drops packets does so for the whole node. Do not wait for it once for each rank.
            self._unreachable[
                door._replace(port=0, local="") if peer is None and isinstance(error, TimeoutError) else door
            ] += 1
            return None
        connection = self._connections[rank] = _Connection(line, serial)
        return connection

    def _hang_up(self, rank: int) -> None:
        self._connections.pop(rank).line.hang_up()
