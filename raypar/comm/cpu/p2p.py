"""Sends and receives of CPU tensors.

Gloo's own need the whole group to have connected, and end the process when the sizes differ. These go over one socket
per direction. As on Gloo and NCCL, a send ends only when its receive has been posted.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from raypar.comm.epoch import Epoch
from raypar.comm.records import STOPPED, Aborted, OpRecord, digest
from raypar.comm.work import PendingWork
from raypar.ipc import sockets
from raypar.ipc.tensors import flat_bytes, is_plain, memory_of

HEADER = struct.Struct("!QqQQ")  # number, tag, the signature's digest, bytes
ACK = struct.Struct("!Q")


@dataclass
class _Route:
    """The socket for one direction of one pair, with the sends on it that no receive has taken yet."""

    peer: socket.socket
    lock: threading.Lock = field(default_factory=threading.Lock)
    unanswered: dict[int, PendingWork] = field(default_factory=dict)


@dataclass(eq=False)
class _Incoming:
    """A message whose header has arrived."""

    source: int
    tag: int
    signature: int
    number: int
    route: _Route
    early: torch.Tensor | None = None  # Its bytes, if it came before its receive.


class P2P:
    """All of one rank's messages in one epoch. A message may arrive before this rank has made its group."""

    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._lock = threading.Lock()
        self._dialling = threading.Lock()
        self._numbers = itertools.count()
        self._routes: dict[tuple[int, int], _Route] = {}
        self._posted: defaultdict[int, list[PendingWork]] = defaultdict(list)
        self._arrived: defaultdict[int, list[_Incoming]] = defaultdict(list)

    def send(self, tensor: torch.Tensor, record: OpRecord) -> PendingWork:
        """Write the tensor to the peer. The work ends when the peer has received it."""
        assert record.lane.target is not None
        route = self._route(digest(record.group.key), record.lane.target)
        work = PendingWork(self._epoch, record, [tensor])
        number = next(self._numbers)
        data = flat_bytes(tensor)
        route.unanswered[number] = work
        try:
            with route.lock:
                route.peer.sendall(HEADER.pack(number, record.lane.tag, record.mark, data.numel()))
                route.peer.sendall(memory_of(data))
        except OSError:
            self._epoch.check()
            self._epoch.fail(f"the connection to rank {record.lane.target} closed")
        return work

    def receive(self, tensor: torch.Tensor, record: OpRecord) -> PendingWork:
        """Post a receive, which is done at once if its message has come already."""
        work = PendingWork(self._epoch, record, [tensor])
        group = digest(record.group.key)
        with self._lock:
            self._epoch.check()
            message = next((arrival for arrival in self._arrived[group] if _fits(arrival, record)), None)
            if message is None:
                self._posted[group].append(work)
                return work
            self._arrived[group].remove(message)
        self._deliver(message, work)
        return work

    def read_from(self, peer: socket.socket, group: int, source: int) -> None:
        """Take one peer's messages until it hangs up."""
        route = _Route(self._epoch.watch(peer))
        with peer, contextlib.suppress(OSError):
            while True:
                number, tag, signature, size = HEADER.unpack(sockets.read(peer, HEADER.size))
                self._take(group, _Incoming(source, tag, signature, number, route), size)

    def forget(self, key: str) -> None:
        """Hang up on the peers of a destroyed group."""
        group = digest(key)
        with self._dialling:
            for name in [name for name in self._routes if name[0] == group]:
                with contextlib.suppress(OSError):
                    self._routes.pop(name).peer.shutdown(socket.SHUT_WR)
        with self._lock:
            for table in (self._posted, self._arrived):
                if not table.get(group):
                    table.pop(group, None)

    def abort(self) -> None:
        with self._lock:
            works = [work for posted in self._posted.values() for work in posted]
            self._posted.clear()
        for work in works:
            work.finish(Aborted(STOPPED))

    def close(self) -> None:
        self._routes.clear()
        self._arrived.clear()

    def _take(self, group: int, message: _Incoming, size: int) -> None:
        """Read one message's bytes: into its receive if that is posted, and otherwise into a buffer."""
        work = self._claim(group, message)
        if work is None:
            message.early = torch.empty(size, dtype=torch.uint8, device="cpu")
            sockets.read_into(message.route.peer, memory_of(message.early))
            work = self._claim(group, message)
        if work is not None:
            self._deliver(message, work)

    def _claim(self, group: int, message: _Incoming) -> PendingWork | None:
        """Find the receive for a message. If there is none and its bytes are in, keep it for later."""
        with self._lock:
            work = next((work for work in self._posted[group] if _fits(message, work.record)), None)
            if work is not None:
                self._posted[group].remove(work)
            elif message.early is not None:
                self._arrived[group].append(message)
        return work

    def _deliver(self, message: _Incoming, work: PendingWork) -> None:
        """Fill a receive from its message, and acknowledge that to the sender."""
        record = work.record
        tensor = work.outputs[0]
        work.source = record.group.members.index(message.source)
        if record.lane.source is None:
            self._epoch.recorder.resolve_source(record, message.source)
        if message.signature != record.mark:
            work.finish(Aborted(f"what rank {message.source} sent does not match {record}"))
            sockets.hang_up(message.route.peer)
            return
        try:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                direct = message.early is None and is_plain(tensor)
                data = flat_bytes(tensor) if message.early is None else message.early
                if message.early is None:
                    sockets.read_into(message.route.peer, memory_of(data))
                if not direct and tensor.numel():
                    tensor.data.copy_(data.view(tensor.dtype).view(tensor.shape))
        except OSError:
            work.finish(Aborted(f"the connection to rank {message.source} closed"))
            return
        with message.route.lock, contextlib.suppress(OSError):
            message.route.peer.sendall(ACK.pack(message.number))
        work.finish()

    def _route(self, group: int, target: int) -> _Route:
        with self._dialling:
            if (group, target) not in self._routes:
                route = self._routes[group, target] = _Route(self._epoch.dial(target, group, sockets.MESSAGES))
                sockets.background(_read_acks, route, target)
            return self._routes[group, target]


def _read_acks(route: _Route, target: int) -> None:
    """Finish each send as its acknowledgement comes, and fail the rest when the socket closes."""
    with contextlib.suppress(OSError):
        while True:
            route.unanswered.pop(ACK.unpack(sockets.read(route.peer, ACK.size))[0]).finish()
    sockets.hang_up(route.peer)  # From here on a send fails by itself.
    with route.lock:
        route.peer.close()
    for work in list(route.unanswered.values()):
        work.finish(Aborted(f"the connection to rank {target} closed"))


def _fits(message: _Incoming, record: OpRecord) -> bool:
    return record.lane.tag == message.tag and record.lane.source in (None, message.source)
