"""The actor that holds one rank."""

from __future__ import annotations

import gc
import os
import socket
import sys
from typing import TYPE_CHECKING, Any

import psutil
import ray

from raypar.cluster.output import Capture
from raypar.comm import wire

if TYPE_CHECKING:
    from raypar.cluster.options import Options
    from raypar.cluster.protocol import Assignment, Location, Reply, Setting, Task, Ticket


class RankActor:
    """A plain, single-threaded actor, so that user code runs in the process's main thread."""

    def locate(self, name: str) -> Location:
        """Say where Ray has put this process. Torch is not loaded yet: its variables depend on the numbering."""
        from raypar.cluster.protocol import Location

        context, self._host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        logs = ray._private.worker.global_worker.node.get_logs_dir_path()
        self._files = os.path.join(logs, f"raypar-{name}-{os.getpid()}")
        self._store_socket: socket.socket | None = None
        gpus = tuple(map(str, context.get_accelerator_ids().get("GPU", ())))
        return Location(
            context.get_node_id(), self._host, os.getpid(), psutil.Process().create_time(), gpus, self._files
        )

    def host_store(self) -> int:
        """Take a free port for the rendezvous store, and keep it, so that nobody else can."""
        self._store_socket = wire.listen(self._host)
        return int(self._store_socket.getsockname()[1])

    def join(self, options: Options, setting: Setting, own: Assignment, coordinator: Any, crew: int) -> str:
        """Become a rank, and return the device's name."""
        from raypar.cluster.planning import rank_environment

        os.environ.update(rank_environment(options, setting, own))
        sys.path += [path for path in options.sys_path if path not in sys.path and os.path.exists(path)]
        if "working_dir" not in ray.get_runtime_context().runtime_env and os.path.isdir(options.cwd):
            os.chdir(options.cwd)
        capture = Capture(self._files)
        # Importing torch makes a great many objects and no garbage. Not scanning them takes a sixth off its time,
        # and makes every later collection quick.
        gc.disable()
        try:
            from raypar.cluster.joining import join

            self._executor = join(options, setting, own, self._host, self._store_socket, capture, coordinator, crew)
        finally:
            gc.freeze()
            gc.enable()
        return str(self._executor.device)

    def execute(self, ticket: Ticket, task: Task) -> Reply:
        return self._executor.execute(ticket, task)

    def lifeline(self, never: Any) -> None:
        """Is given an argument that never arrives, so it never runs. It fails when the actor dies."""
