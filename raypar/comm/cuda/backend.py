"""A group's operations on NCCL. They are queued at once: nothing is compared first, and the host does not wait."""

from __future__ import annotations

import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.backend import Operation, P2PMessage
from raypar.comm.collectives import copy_elements
from raypar.comm.cuda import graphs, torch_nccl
from raypar.comm.cuda.communicator import Communicator, NcclTransfer, SingleRankCommunicator
from raypar.comm.cuda.connection import NcclConnection
from raypar.comm.cuda.connections import NcclConnections
from raypar.comm.cuda.work import NcclWork
from raypar.comm.epoch import Epoch
from raypar.comm.records import GroupInfo, OpRecord
from raypar.comm.store import EpochStore
from raypar.comm.work import FinishedWork
from raypar.ipc.tensors import as_plain
from raypar.patches.torch_internals import c10d

_QUEUED_IN_ORDER = FinishedWork(())  # For blocking operations, where torch's NCCL returns nothing at all.


@functools.cache
def prepare_process() -> None:
    """Set NCCL's environment, and begin to watch CUDA graphs. Call this before the process's first communicator is made."""
    os.environ.update(torch_nccl.ENVIRONMENT)
    # By default NCCL connects for each algorithm at its first use, which blocks the host where no abort is safe.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    graphs.install()


class NcclBackend:
    """One communicator for the group's collectives, and one for each pair of members that exchanges messages.

    So a message needs only its two ends, and a send that waits for its receive holds up no other pair.
    """

    def __init__(
        self,
        epoch: Epoch,
        connections: NcclConnections,
        group: GroupInfo,
        through_ray: bool,
        options: c10d.ProcessGroupNCCL.Options | None,
    ) -> None:
        self._epoch = epoch
        self._connections = connections
        self._group = group
        self._through_ray = through_ray
        self._options = options
        self._lock = threading.Lock()
        self._everyone: NcclConnection | None = None
        self._pairs: dict[int, NcclConnection] = {}

    @property
    def native(self) -> c10d.Backend | None:
        return self._group_connection().communicator.native

    def collective(self, operation: Operation, record: OpRecord) -> dist.Work:
        connection = self._everyone or self._group_connection()
        records = (record,)
        record.on_device = True
        try:
            if None not in connection.prepared:
                connection.connect(records)
            if operation.pattern in connection.prepared:
                return self._queue(connection, operation, records)
            with connection.first_use(operation.pattern, records):
                work = self._queue(connection, operation, records)
            record.waited = operation.blocking
            return work
        except Exception as error:
            self._refused(error, records)

    def barrier(self, record: OpRecord, blocking: bool) -> dist.Work:
        token = torch.zeros(1, device=self._epoch.site.device)
        options = c10d.AllreduceOptions()
        options.asyncOp = False
        work = self.collective(Operation(lambda on, out, _: on.allreduce(out, options), [token], [], False), record)
        if blocking:
            work.wait()
        return work

    def exchange(self, messages: Sequence[P2PMessage]) -> list[dist.Work]:
        by_peer: defaultdict[int, list[P2PMessage]] = defaultdict(list)
        for message in messages:
            message.record.on_device = True
            message.record.started = messages[0].record.started  # So that none seems to be behind another.
            lane = message.record.lane
            peer = lane.target if message.record.op == "send" else lane.source
            assert peer is not None
            by_peer[peer].append(message)
        # Every rank takes its peers in rising order, so ranks that all connect at once never wait in a circle.
        peers = sorted(by_peer)
        records = {peer: [message.record for message in by_peer[peer]] for peer in peers}
        try:
            connections = {peer: self._pair_connection(peer, records[peer]) for peer in peers}
            return [self._exchange_with(peer, connections[peer], by_peer[peer]) for peer in peers]
        except Exception as error:
            self._refused(error, [message.record for message in messages])

    def abort(self) -> None:
        """The host's waits watch the epoch. `NcclConnections` aborts the communicators, all together and later."""

    def close(self) -> None:
        for connection in (self._everyone, *self._pairs.values()):
            if connection is not None:
                self._connections.release(connection)

    def _queue(self, connection: NcclConnection, operation: Operation, records: Sequence[OpRecord]) -> dist.Work:
        """Queue a blocking operation on the current stream, and any other on the connection's own."""
        if not operation.blocking:
            run = functools.partial(_run, operation, connection.communicator)
            return self._queue_aside(connection, run, records, operation.outputs)
        records[0].waited = True
        since = None if torch.cuda.is_current_stream_capturing() else connection.mark()
        _run(operation, connection.communicator)
        if since is None:
            self._capture(connection, records)
        else:
            connection.follow(records, since)
        return _QUEUED_IN_ORDER

    def _queue_aside(
        self,
        connection: NcclConnection,
        run: Callable[[], None],
        records: Sequence[OpRecord],
        outputs: Sequence[Tensor],
    ) -> NcclWork:
        """Queue `run` on the connection's own stream, and return its work."""
        held: list[object] = [run]  # It refers to all the operation's tensors.
        flight = connection.run_aside(run, records, held)
        if torch.cuda.is_current_stream_capturing():
            self._capture(connection, records)
        return NcclWork(connection, flight, outputs)

    def _exchange_with(self, peer: int, connection: NcclConnection, messages: Sequence[P2PMessage]) -> NcclWork:
        """Queue all the messages to and from one peer, as one NCCL group."""
        index = int(peer > self._epoch.site.rank)

        def run() -> None:
            transfers = [NcclTransfer(record.op == "send", as_plain(tensor), index) for tensor, record in messages]
            connection.communicator.exchange(transfers)
            for message, transfer in zip(messages, transfers, strict=True):
                if not transfer.is_send and transfer.tensor is not message.tensor:
                    copy_elements(message.tensor, transfer.tensor)

        return self._queue_aside(
            connection, run, [message.record for message in messages], [message.tensor for message in messages]
        )

    def _capture(self, connection: NcclConnection, records: Sequence[OpRecord]) -> None:
        """Hand these operations to the CUDA graph that is being captured."""
        graphs.capture(connection, records)
        for record in records:
            self._epoch.recorder.close(record)

    def _refused(self, error: Exception, records: Sequence[OpRecord]) -> NoReturn:
        """Raise for an operation that could not be queued. Only a failure of NCCL itself ends the epoch."""
        self._epoch.check()
        if isinstance(error, dist.DistError):
            self._epoch.fail(f"NCCL failed: {error}")
        for record in records:  # The arguments were refused, and the program may go on.
            self._epoch.recorder.close(record)
        raise error

    def _group_connection(self) -> NcclConnection:
        with self._lock:
            if self._everyone is None:
                self._everyone = self._new_connection("all", self._group.members)
            return self._everyone

    def _pair_connection(self, peer: int, records: Sequence[OpRecord]) -> NcclConnection:
        with self._lock:
            if peer not in self._pairs:
                ranks = sorted({peer, self._epoch.site.rank})
                self._pairs[peer] = self._new_connection(f"{ranks[0]}-{ranks[-1]}", ranks)
        if not self._pairs[peer].prepared:
            self._pairs[peer].connect_pair(records)
        return self._pairs[peer]

    def _new_connection(self, name: str, members: Sequence[int]) -> NcclConnection:
        store = EpochStore(self._epoch, f"{self._group.key}/nccl/{name}")
        rank, size = members.index(self._epoch.site.rank), len(members)
        connection = NcclConnection(store, self._communicator(store.plain, rank, size), rank, size)
        self._connections.add(connection)
        return connection

    def _communicator(self, store: dist.Store, rank: int, size: int) -> Communicator:
        """Choose the library that binds NCCL."""
        device = self._epoch.site.device
        if size == 1:
            return SingleRankCommunicator()
        if self._through_ray:
            from raypar.comm.cuda.cupy_nccl import CupyCommunicator

            return CupyCommunicator(store, rank, size, device)
        return torch_nccl.TorchCommunicator(store, rank, size, device, self._options)


def _run(operation: Operation, communicator: Communicator) -> None:
    """Queue an operation so that the current stream's later work follows it."""
    operation.run(communicator.collectives, lambda work: work.wait())
