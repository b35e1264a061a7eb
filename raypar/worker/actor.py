"""The actor that holds one rank."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psutil
import ray

from raypar.cluster.exit_handlers import end_with_raylet
from raypar.cluster.logs import log_path
from raypar.cluster.placement_policy import rank_environment
from raypar.ipc import sockets
from raypar.protocol.calls import CallId, Outcome, RayReply, Reply, Task
from raypar.protocol.options import LaunchOptions
from raypar.protocol.payloads import INLINE_BYTES, Payload
from raypar.protocol.refs import Actor
from raypar.protocol.startup import Assignment, Joined, Location, Setting
from raypar.rpc import actors
from raypar.rpc.child_processes import send_main_by_value
from raypar.rpc.codec import SelfDecoding
from raypar.util.imports import without_garbage_collection
from raypar.worker.call_server import CallServer
from raypar.worker.output import Capture

if TYPE_CHECKING:
    from raypar.worker.executor import Executor


class Worker:
    """A plain, single-threaded actor, so that user code runs in the process's main thread.

    The coordinator imports this module, so nothing here may import torch before `prepare` or `join`.
    """

    def locate(self, world_name: str) -> Location:
        """Say where Ray has put this process. Its rank, and so its environment, depends on where the others are."""
        end_with_raylet()
        context = ray.get_runtime_context()
        self._store_socket: socket.socket | None = None
        self._capture: Capture | None = None
        self._executor: Executor | None = None
        self._here = Location(
            node_id=context.get_node_id(),
            address=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            born=psutil.Process().create_time(),
            gpu_ids=tuple(map(str, context.get_accelerator_ids().get("GPU", ()))),
            files=log_path(f"{world_name}-{os.getpid()}"),
        )
        return self._here

    def prepare(self, options: LaunchOptions, gpus: Sequence[str], modules: Sequence[str]) -> None:
        """As a spare, import the libraries that the ranks have. `gpus` are theirs on this node."""
        if self._capture is None:
            visible = ",".join(dict.fromkeys((*gpus, *self._here.gpu_ids)))
            self._settle_in(options, {**options.env, "CUDA_VISIBLE_DEVICES": visible})
        with without_garbage_collection():
            from raypar.worker.startup import install_patches

            install_patches(options)
            for name in ("raypar.worker.control", *modules):
                if name not in sys.modules:
                    with contextlib.suppress(Exception, SystemExit):  # It may work only on a rank.
                        importlib.import_module(name)

    def host_store(self) -> int:
        """Take a free port for the rendezvous store, and keep it, so that nobody else can."""
        self._store_socket = sockets.listen(self._here.address)
        return int(self._store_socket.getsockname()[1])

    def join(
        self, options: LaunchOptions, setting: Setting, own: Assignment, coordinator: Actor[Any], group: int
    ) -> Joined:
        """Become a rank of the worker group with the id `group`."""
        variables = rank_environment(options, setting, own)
        if self._capture is not None and setting.device == "cuda":  # CUDA may have read which GPUs there are.
            visible = variables["CUDA_VISIBLE_DEVICES"] = self._visible_gpus
            variables["LOCAL_RANK"] = str(visible.split(",").index(self._here.gpu_ids[0]))
        is_new = self._capture is None
        capture = self._capture or self._settle_in(options, variables)
        os.environ.update(variables)
        with without_garbage_collection() if is_new else contextlib.nullcontext():
            from raypar.worker.control import Control
            from raypar.worker.executor import Executor
            from raypar.worker.startup import become_rank

        rank = become_rank(options, setting, own, self._here, self._store_socket)
        self._store_socket = None
        if not is_new:
            capture.take()
        self._executor = Executor(rank, capture, coordinator, group)
        self._server = CallServer(self._here, setting.call_secret, listen=options.channel == "auto")
        start_exit = functools.partial(actors.call, ray.get_runtime_context().current_actor, Worker.exit)
        control = Control(self._executor, self._server, options, coordinator, group, own.rank, start_exit)
        sockets.background(control.follow_commands)
        return Joined(str(rank.device), self._server.address)

    def leave(self) -> None:
        """Leave the worker group, after the command `Leave`. The process is then as good as a spare."""
        if self._executor is not None:
            self._executor.close()
        self._executor = None
        gc.collect()

    def execute(self, call: CallId, task: Task) -> tuple[RayReply, Any]:
        """Run one call that has come as a Ray actor call."""
        reply = self._executor.execute(call, task) if self._executor else Reply(Outcome.REFUSED)
        return _with_result_apart(RayReply(call, reply))

    def serve(self, lease: int, connection: int) -> tuple[RayReply, Any]:
        """Run the calls that come over a direct connection. Return the last reply, which may not have gone that way."""
        with self._server.caller(lease, connection) as caller:
            if self._executor is not None:
                self._executor.serve(caller)
        return _with_result_apart(caller.last_reply)

    def exit(self, seconds: float) -> None:
        """Flush files and run exit handlers, before the process is killed."""
        if self._executor is not None:
            self._executor.exit(seconds)

    def lifeline(self, end: Any) -> None:
        """Do nothing, once `end` arrives as the worker group ends. Until then the call fails when the actor dies."""

    def _settle_in(self, options: LaunchOptions, variables: Mapping[str, str]) -> Capture:
        """Make this look like a process that the launcher had started itself."""
        os.environ.update(variables)
        self._visible_gpus = variables["CUDA_VISIBLE_DEVICES"]
        sys.argv = list(options.argv)
        sys.path += [path for path in options.sys_path if path not in sys.path and os.path.exists(path)]
        if "working_dir" not in ray.get_runtime_context().runtime_env and os.path.isdir(options.cwd):
            os.chdir(options.cwd)
        send_main_by_value()
        self._capture = Capture(self._here)
        return self._capture


def _with_result_apart(answer: RayReply) -> tuple[RayReply, Any]:
    """A large result is an object of its own, which the caller owns and need never fetch."""
    call, reply = answer
    if isinstance(reply.result, Payload) and reply.result.size > INLINE_BYTES:
        return RayReply(call, reply._replace(outcome=Outcome.STORED, result=None)), SelfDecoding(reply.result)
    return answer, None
