"""NCCL's communicators. As in NCCL, operations take addresses, and nothing is compared between ranks."""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import socket
import threading
import time
import uuid
from multiprocessing.connection import Client, Listener

import standin_native as native
import torch

from tests.standin import cuda

GARBAGE = b"\xff"  # NaN as a float, -1 as an integer.
COMBINE = {"sum": torch.add, "avg": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
made = []  # The size of every communicator that this process has made.
_changed = threading.Condition()  # Guards all of the model's state.
_kernels = collections.Counter()  # How many are queued or running, by communicator.


class NcclError(RuntimeError):
    pass


class _Thread(threading.local):
    def __init__(self):
        self.depth, self.calls, self.blocks = 0, [], []


_thread = _Thread()


def _wait_until(ready):
    with _changed:
        _changed.wait_for(ready)


def _on_host(address, size):
    """Where the device's memory really is. The next kernel counts as using it."""
    if size:
        block = native.block_at(address)
        assert block is not None, "NCCL was given an address that is not in the device's memory"
        _thread.blocks.append(block)
    return address & ~native.DEVICE_BIT


def unique_id():
    return uuid.uuid4().hex.encode()


def group_start():
    """Until as many ends have come, this thread's operations are only collected. (src/group.cc, ncclGroupDepth.)"""
    _thread.depth += 1


def group_end():
    _thread.depth -= 1
    if not _thread.depth:
        calls, blocks, _thread.calls, _thread.blocks = _thread.calls, _thread.blocks, [], []
        for (communicator, stream), own in itertools.groupby(calls, lambda call: call[:2]):
            communicator._enqueue([call[2:] for call in own], stream, blocks)


@contextlib.contextmanager
def group():
    group_start()
    try:
        yield
    finally:
        group_end()


class Communicator:
    def __init__(self, size, identity, rank):
        """Blocks the host until all ranks have come, and nothing ends that. (src/bootstrap.cc, bootstrapInit.)"""
        self.size, self.rank, self.aborted = size, rank, False
        self._inbox = collections.defaultdict(collections.deque)
        self._sending = threading.Lock()
        self._issued = self._ended = 0
        # By default even collectives connect at their first use. (src/init.cc, NCCL_PARAM(RuntimeConnect).)
        self._connected = {"rings"} if os.environ.get("NCCL_RUNTIME_CONNECT") == "0" else set()
        self._others = [peer for peer in range(size) if peer != rank]
        self._sockets = _connect_all(f"\0raypar-standin-{identity.decode()}", size, rank)
        for peer in self._others:
            threading.Thread(target=self._read, args=(peer,), daemon=True).start()
        self._greet([(peer, "up", "up") for peer in self._others])
        made.append(size)

    def all_reduce(self, source, target, count, dtype, op, stream):
        size = count * dtype.itemsize
        self._call_collective(stream, source, size, target, size, lambda parts: _reduce(parts, dtype, op))

    def reduce(self, source, target, count, dtype, op, root, stream):
        size = count * dtype.itemsize
        kept = size if root == self.rank else 0
        self._call_collective(stream, source, size, target, kept, lambda parts: _reduce(parts, dtype, op))

    def reduce_scatter(self, source, target, count, dtype, op, stream):
        size = count * dtype.itemsize
        own = slice(self.rank * size, (self.rank + 1) * size)
        self._call_collective(stream, source, size * self.size, target, size, lambda p: _reduce(p, dtype, op)[own])

    def broadcast(self, source, target, size, root, stream):
        source = source if root == self.rank else target
        self._call_collective(stream, source, size, target, size, lambda parts: parts[root])

    def all_gather(self, source, target, size, stream):
        self._call_collective(stream, source, size, target, size * self.size, b"".join)

    def send(self, source, size, peer, stream):
        self._call(stream, "send", _on_host(source, size), size, peer)

    def recv(self, target, size, peer, stream):
        self._call(stream, "recv", _on_host(target, size), size, peer)

    def abort(self):
        """Releases this communicator's kernels at once, and then waits:

        - for all other NCCL kernels of the process, since it frees memory (src/init.cc, commFree; nccl#1013);
        - for graphs that hold its kernels to be destroyed (src/init.cc, commDestroySync, localPersistentRefs).
        """
        with _changed:
            self.aborted = True
            _changed.notify_all()
        self.destroy()

    def destroy(self):
        with _changed:
            while any(_kernels.values()) or self._is_in_a_graph():
                _changed.wait(0.05)
            _kernels.pop(self, None)
        while self._sockets:
            connection = self._sockets.popitem()[1]
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def _is_in_a_graph(self):
        return any(owner is self for graph in list(cuda.graphs) for owner, _ in graph.launches)

    def _call_collective(self, stream, source, size, target, kept, combine):
        self._call(stream, "collective", _on_host(source, size), size, _on_host(target, kept), kept, combine)

    def _call(self, stream, *call):
        if self.aborted:
            raise NcclError("NCCL communicator was aborted")
        with group():
            _thread.calls.append((self, stream, *call))

    def _enqueue(self, calls, stream, blocks):
        """The first use of each connection blocks the host until the peer's. (src/transport.cc, ncclTransportP2pSetup.)"""
        needed = {"rings" if kind == "collective" else (kind, rest[2]) for kind, *rest in calls} - self._connected
        self._connected |= needed
        greetings = [(peer, "rings", "rings") for peer in self._others] if "rings" in needed else []
        for kind, peer in needed - {"rings"}:
            greetings.append((peer, f"will {kind}", "will recv" if kind == "send" else "will send"))
        self._greet(greetings)
        launch = functools.partial(self._launch, calls, blocks)
        if cuda.is_capturing():
            cuda.capturing[0].launches.append((self, launch))
        else:
            launch(stream)

    def _greet(self, greetings):
        """An abort while the host is in here may spin for ever, so here it does. (src/proxy.cc, ncclProxyCallBlocking.)"""
        for peer, said, _ in greetings:
            self._post(peer, said, b"")
        for peer, _, expected in greetings:
            _wait_until(lambda key=(peer, expected): self._inbox[key] and not self.aborted)
            self._inbox[peer, expected].popleft()

    def _launch(self, calls, blocks, stream):
        def kernel():
            # A communicator's kernels run in order, whatever their streams. (src/enqueue.cc, ncclLaunchPrepare.)
            _wait_until(lambda: self._ended == turn)
            for kind, *rest in calls:
                if kind == "collective":
                    self._collective(*rest)
            self._messages([call for call in calls if call[0] != "collective"])
            with _changed:
                self._ended += 1
                _kernels[self] -= 1
                _changed.notify_all()

        with _changed:
            turn, self._issued = self._issued, self._issued + 1
            _kernels[self] += 1
            native.launch(stream, kernel, blocks)

    def _collective(self, source, size, target, kept, combine):
        """An aborted kernel stops waiting but goes on with its steps, so it also *sends* garbage to its peers.

        (src/device/prims_simple.h, waitPeer and postPeer.) Sizes and types are never sent. (src/enqueue.cc.)
        """
        own = GARBAGE * size if self.aborted else ctypes.string_at(source, size)
        for peer in self._others:
            self._post(peer, "part", own)
        _wait_until(lambda: self.aborted or all(self._inbox[peer, "part"] for peer in self._others))
        result = b""
        if not self.aborted and size:
            parts = [own if peer == self.rank else self._inbox[peer, "part"][0] for peer in range(self.size)]
            result = combine([_fit(part, size) for part in parts])
        for peer in () if self.aborted else self._others:
            self._inbox[peer, "part"].popleft()
        ctypes.memmove(target, _fit(result, kept), kept)

    def _messages(self, calls):
        """A send holds its stream until its receive runs. Only those of one group make progress together.

        (NCCL User Guide, "Point-to-point communication".)
        """
        for kind, _, _, peer in calls:
            if kind == "recv":
                self._post(peer, "room", b"")

        def ready():
            return next((call for call in calls if self._inbox[call[3], "room" if call[0] == "send" else "data"]), None)

        while calls:
            _wait_until(lambda: self.aborted or ready())
            with _changed:
                aborted = self.aborted
                call = calls[0] if aborted else ready()
            calls.remove(call)
            kind, at, size, peer = call
            data = b"" if aborted else self._inbox[peer, "room" if kind == "send" else "data"].popleft()
            if kind == "send":
                self._post(peer, "data", GARBAGE * size if aborted else ctypes.string_at(at, size))
            else:
                ctypes.memmove(at, _fit(data, size), size)

    def _post(self, peer, topic, data):
        if peer == self.rank:
            self._deliver(peer, topic, data)
            return
        # A peer that is gone raises nothing in a kernel, which just waits. (src/proxy.cc, asyncResult.)
        with self._sending, contextlib.suppress(OSError, KeyError):
            self._sockets[peer].send((topic, data))

    def _read(self, peer):
        connection = self._sockets[peer]
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._deliver(peer, *connection.recv())

    def _deliver(self, peer, topic, data):
        with _changed:
            self._inbox[peer, topic].append(data)
            _changed.notify_all()


def _connect_all(name, size, rank):
    sockets = {}
    with Listener(f"{name}-{rank}", "AF_UNIX", backlog=size) as listener:
        for peer in range(rank):
            while peer not in sockets:
                try:
                    sockets[peer] = Client(f"{name}-{peer}", "AF_UNIX")
                except ConnectionError:
                    time.sleep(0.002)
            sockets[peer].send(rank)
        for _ in range(rank + 1, size):
            connection = listener.accept()
            sockets[connection.recv()] = connection
    return sockets


def _fit(data, size):
    return data[:size].ljust(size, GARBAGE)


def _reduce(parts, dtype, op):
    total = functools.reduce(COMBINE[op], [torch.frombuffer(bytearray(each), dtype=dtype) for each in parts])
    if op == "avg":
        total = (total / len(parts)).to(dtype)
    return ctypes.string_at(total.data_ptr(), total.nbytes)
