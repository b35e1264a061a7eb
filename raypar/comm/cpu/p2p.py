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

from raypar.comm.epoch import Generation
from raypar.comm.records import STOPPED, Aborted, Record, digest
from raypar.comm.work import Pending
from raypar.ipc import sockets
from raypar.ipc.tensors import flat_bytes, memory_of

ENVELOPE = struct.Struct("!QqQQ")  # number, tag, the signature's digest, bytes
RECEIPT = struct.Struct("!Q")


@dataclass
class _Route:
    peer: socket.socket
    lock: threading.Lock = field(default_factory=threading.Lock)
    unanswered: dict[int, Pending] = field(default_factory=dict)


@dataclass(eq=False)
class _Letter:
    source: int
    tag: int
    signature: int
    number: int
    route: _Route
    early: torch.Tensor | None = None  # Its bytes, if it came before its receive.


class Mail:
    """All of one rank's messages in one generation. A message may arrive before this rank has made its group."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._lock = threading.Lock()
        self._dialling = threading.Lock()
        self._numbers = itertools.count()
        self._routes: dict[tuple[int, int], _Route] = {}
        self._posted: defaultdict[int, list[Pending]] = defaultdict(list)
        self._arrived: defaultdict[int, list[_Letter]] = defaultdict(list)

    def send(self, tensor: torch.Tensor, record: Record) -> Pending:
        assert record.lane.target is not None
        route = self._route(digest(record.group.key), record.lane.target)
        work, number, data = Pending(self._generation, record, [tensor]), next(self._numbers), flat_bytes(tensor)
        route.unanswered[number] = work
        try:
            with route.lock:
                route.peer.sendall(ENVELOPE.pack(number, record.lane.tag, record.mark, data.numel()))
                route.peer.sendall(memory_of(data))
        except OSError:
            self._generation.check()
            self._generation.fail(f"the connection to rank {record.lane.target} closed")
        return work

    def receive(self, tensor: torch.Tensor, record: Record) -> Pending:
        work, group = Pending(self._generation, record, [tensor]), digest(record.group.key)
        with self._lock:
            self._generation.check()
            letter = next((each for each in self._arrived[group] if _fits(each, record)), None)
            if letter is None:
                self._posted[group].append(work)
                return work
            self._arrived[group].remove(letter)
        self._deliver(letter, work)
        return work

    def read_from(self, peer: socket.socket, group: int, source: int) -> None:
        """Take one peer's messages until it hangs up."""
        route = _Route(self._generation.watch(peer))
        with peer, contextlib.suppress(OSError):
            while True:
                number, tag, signature, size = ENVELOPE.unpack(sockets.read(peer, ENVELOPE.size))
                self._take(group, _Letter(source, tag, signature, number, route), size)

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

    def _take(self, group: int, letter: _Letter, size: int) -> None:
        work = self._claim(group, letter)
        if work is None:
            letter.early = torch.empty(size, dtype=torch.uint8, device="cpu")
            sockets.read_into(letter.route.peer, memory_of(letter.early))
            work = self._claim(group, letter)
        if work is not None:
            self._deliver(letter, work)

    def _claim(self, group: int, letter: _Letter) -> Pending | None:
        """Find the receive for a letter. If there is none and its bytes are in, keep it for later."""
        with self._lock:
            work = next((each for each in self._posted[group] if _fits(letter, each.record)), None)
            if work is not None:
                self._posted[group].remove(work)
            elif letter.early is not None:
                self._arrived[group].append(letter)
        return work

    def _deliver(self, letter: _Letter, work: Pending) -> None:
        record, tensor = work.record, work.outputs[0]
        work.source = record.group.members.index(letter.source)
        if record.lane.source is None:
            self._generation.journal.resolve_source(record, letter.source)
        if letter.signature != record.mark:
            work.finish(Aborted(f"what rank {letter.source} sent does not match {record}"))
            sockets.hang_up(letter.route.peer)
            return
        try:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                direct = letter.early is None and tensor.is_contiguous()
                data = flat_bytes(tensor) if letter.early is None else letter.early
                if letter.early is None:
                    sockets.read_into(letter.route.peer, memory_of(data))
                if not direct and tensor.numel():
                    tensor.data.copy_(data.view(tensor.dtype).view(tensor.shape))
        except OSError:
            work.finish(Aborted(f"the connection to rank {letter.source} closed"))
            return
        with letter.route.lock, contextlib.suppress(OSError):
            letter.route.peer.sendall(RECEIPT.pack(letter.number))
        work.finish()

    def _route(self, group: int, target: int) -> _Route:
        with self._dialling:
            if (group, target) not in self._routes:
                route = self._routes[group, target] = _Route(self._generation.dial(target, group, sockets.MESSAGES))
                sockets.background(_receipts, route, target)
            return self._routes[group, target]


def _receipts(route: _Route, target: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            route.unanswered.pop(RECEIPT.unpack(sockets.read(route.peer, RECEIPT.size))[0]).finish()
    sockets.hang_up(route.peer)  # From here on a send fails by itself.
    with route.lock:
        route.peer.close()
    for work in list(route.unanswered.values()):
        work.finish(Aborted(f"the connection to rank {target} closed"))


def _fits(letter: _Letter, record: Record) -> bool:
    return record.lane.tag == letter.tag and record.lane.source in (None, letter.source)
