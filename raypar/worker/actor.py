"""The actor that holds one rank."""

from __future__ import annotations

import gc
import os
import socket
import sys
from typing import Any

import psutil
import ray

from raypar.cluster.planning import rank_environment
from raypar.ipc import sockets
from raypar.protocol.calls import Assignment, Location, Outcome, PlainReply, PlainTicket, Reply, Setting, Task, Ticket
from raypar.protocol.options import Options
from raypar.rpc.codec import Packed
from raypar.rpc.segment_pool import INLINE_BYTES, Parcel
from raypar.worker.output import Capture


class RankActor:
    """A plain, single-threaded actor, so that user code runs in the process's main thread."""

    def locate(self, name: str) -> Location:
        """Say where Ray has put this process. Torch is not loaded yet: its variables depend on the numbering."""
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        files = os.path.join(ray._private.worker.global_worker.node.get_logs_dir_path(), f"raypar-{name}-{os.getpid()}")
        gpus = tuple(map(str, context.get_accelerator_ids().get("GPU", ())))
        self._store_socket: socket.socket | None = None
        self._here = Location(context.get_node_id(), host, os.getpid(), psutil.Process().create_time(), gpus, files)
        return self._here

    def host_store(self) -> int:
        """Take a free port for the rendezvous store, and keep it, so that nobody else can."""
        self._store_socket = sockets.listen(self._here.address)
        return int(self._store_socket.getsockname()[1])

    def join(
        self, options: Options, setting: Setting, own: Assignment, coordinator: Any, crew: int
    ) -> tuple[str, sockets.Address | None]:
        """Become a rank, and return the device's name and where callers can connect."""
        os.environ.update(rank_environment(options, setting, own))
        sys.path += [path for path in options.sys_path if path not in sys.path and os.path.exists(path)]
        if "working_dir" not in ray.get_runtime_context().runtime_env and os.path.isdir(options.cwd):
            os.chdir(options.cwd)
        capture = Capture(self._here.files)
        # Importing torch makes a great many objects and no garbage. Not scanning them takes a sixth off its time,
        # and makes every later collection quick.
        gc.disable()
        try:
            from raypar.worker.joining import join

            self._executor, self._server = join(
                options, setting, own, self._here, self._store_socket, capture, coordinator, crew
            )
        finally:
            gc.freeze()
            gc.enable()
        return str(self._executor.device), self._server.address if self._server else None

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    def execute(self, ticket: Ticket, task: Task) -> tuple[Any, Any]:
        """Run one call."""
        return _returned(ticket, self._executor.execute(ticket, task[:8], task.common, task.own))

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    def serve(self, turn: int, serial: int) -> tuple[Any, Any]:
        """Run the calls that come over a caller's socket. Return the last one's reply, which may not have gone there."""
        assert self._server is not None
        return _returned(*self._server.serve(turn, serial))

    def lifeline(self, never: Any) -> None:
        """Is given an argument that never arrives, so it never runs. It fails when the actor dies."""


def _returned(ticket: PlainTicket | None, fields: PlainReply) -> tuple[Any, Any]:
    """A large result is an object of its own, which the caller owns and need never fetch."""
    reply = Reply(*fields)
    if isinstance(reply.value, Parcel) and reply.value.size > INLINE_BYTES:
        return (ticket, reply._replace(outcome=Outcome.STORED, value=None)), Packed(reply.value)
    return (ticket, reply), None
