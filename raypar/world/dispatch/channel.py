"""Carrying one lease's calls to the ranks: over a direct connection where that works, and else as Ray actor calls."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from raypar.ipc.sockets import Address
from raypar.protocol.calls import CallId, Outcome, RayReply, Reply, RunsCalls, Task
from raypar.protocol.leases import Lease
from raypar.protocol.refs import Ref
from raypar.rpc import actors, wire_format
from raypar.rpc.connection import Connection, Frame, NeedsRay, NodeUnreachable, connect

MOST_ATTEMPTS = 3  # After that, a rank's port counts as closed.


class Unreachable:
    """The endpoints that are not worth trying again. It outlives a lease."""

    def __init__(self) -> None:
        self._failures: Counter[Address] = Counter()
        self._nodes: set[str] = set()

    def __contains__(self, endpoint: Address) -> bool:
        return endpoint.node in self._nodes or self._failures[endpoint] >= MOST_ATTEMPTS

    def add(self, endpoint: Address, error: OSError) -> None:
        self._failures[endpoint] += 1
        if isinstance(error, NodeUnreachable):  # Then the node's other ranks would each take as long to fail.
            self._nodes.add(endpoint.node)


class _ActorCall(NamedTuple):
    """The two results of a call that goes through Ray."""

    reply: Ref[RayReply]
    stored_result: Ref[Any]


@dataclass
class _Direct:
    """A direct connection to one rank."""

    connection: Connection
    number: int
    serving: _ActorCall | None = None  # The rank's `serve`, which runs the calls of this connection.


class Channel:
    """One lease's way to all its ranks."""

    def __init__(self, lease: Lease, node: str, unreachable: Unreachable) -> None:
        """`node` is this process's, or empty if it is on none."""
        self.lease = lease
        self.lost: dict[int, Exception] = {}  # Ranks whose reply Ray could not bring.
        self._node = node
        self._unreachable = unreachable
        self._direct: dict[int, _Direct] = {}
        self._connection_numbers = itertools.count()
        self._call = CallId(lease.id, 0)
        self._tasks: Sequence[Task] = ()
        self._due_directly: list[int] = []
        self._due_through_ray: dict[int, _ActorCall] = {}

    def send(self, call: CallId, tasks: Sequence[Task], may_connect: bool) -> None:
        """Send each rank its task."""
        self._call = call
        self._tasks = tasks
        frames: dict[int, Frame] = {}  # By the task's id, since most ranks have the very same task.
        for rank, task in enumerate(tasks):
            direct = self._direct.get(rank) or (self._connect(rank) if may_connect else None)
            if direct is None:
                self._send_through_ray(rank)
                continue
            try:
                if id(task) not in frames:
                    frames[id(task)] = wire_format.pack_task(call.number, task)
                direct.connection.send(frames[id(task)])
            except (NeedsRay, OSError) as error:
                if direct.serving or isinstance(error, OSError):
                    self._hang_up(rank)  # That ends the rank's `serve`, and frees its actor for this call.
                self._send_through_ray(rank)
                continue
            if direct.serving is None:
                worker = self.lease.workers[rank]
                direct.serving = _ActorCall(*actors.call_for_two(worker, RunsCalls.serve, call.lease, direct.number))
            self._due_directly.append(rank)

    def receive(self, deadline: float) -> dict[int, Reply]:
        """The replies that are new, after waiting for the rest until `deadline` at most."""
        replies = {}
        due, self._due_directly = self._due_directly, []
        for rank in due:
            direct = self._direct[rank]
            try:
                frame = direct.connection.receive(deadline)
            except OSError:  # The rank's `serve` has ended, and its result is the reply.
                assert direct.serving is not None
                self._due_through_ray[rank] = direct.serving
                self._hang_up(rank)
                continue
            if frame is None:
                self._due_directly.append(rank)
            else:
                replies[rank] = wire_format.unpack_reply(frame)
        if self._due_through_ray:
            replies |= self._receive_through_ray(max(0.0, deadline - time.monotonic()))
        if not self._due_directly and not self._due_through_ray:
            self._tasks = ()
        return replies

    def close(self) -> None:
        for rank in list(self._direct):
            self._hang_up(rank)

    def _send_through_ray(self, rank: int) -> None:
        refs = actors.call_for_two(self.lease.workers[rank], RunsCalls.execute, self._call, self._tasks[rank])
        self._due_through_ray[rank] = _ActorCall(*refs)

    def _receive_through_ray(self, seconds: float) -> dict[int, Reply]:
        replies = {}
        ranks = {call.reply: rank for rank, call in self._due_through_ray.items()}
        for ref in actors.ready(list(ranks), seconds):
            rank = ranks[ref]
            stored = self._due_through_ray.pop(rank).stored_result
            try:
                call, reply = actors.get(ref)
            except ray.exceptions.RayError as error:
                self.lost[rank] = error
                continue
            if call != self._call:
                self._send_through_ray(rank)  # The connection closed before the rank heard of this call.
            else:
                replies[rank] = reply._replace(result=stored) if reply.outcome is Outcome.STORED else reply
        return replies

    def _connect(self, rank: int) -> _Direct | None:
        """Open a direct connection to a rank, or return None if that cannot be done."""
        endpoint = self.lease.endpoints[rank]
        if endpoint is None or not self._node or endpoint in self._unreachable:
            return None
        number = next(self._connection_numbers)
        try:
            connection = connect(endpoint, self._node, self.lease.secret, self.lease.id, number)
        except OSError as error:
            self._unreachable.add(endpoint, error)
            return None
        direct = self._direct[rank] = _Direct(connection, number)
        return direct

    def _hang_up(self, rank: int) -> None:
        self._direct.pop(rank).connection.hang_up()
