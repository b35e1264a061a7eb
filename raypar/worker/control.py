"""The thread that follows the coordinator's commands, and sends it heartbeats.

The actor's only Ray thread is busy with user code, so commands cannot be actor calls. The worker asks for them instead.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import torch

from raypar.cluster import exit_handlers
from raypar.comm.cuda import runtime
from raypar.errors import describe_exception
from raypar.protocol.commands import (
    KEEPALIVE_SECONDS,
    Abort,
    Command,
    CommandAnswer,
    Dump,
    Exit,
    FinishSave,
    GetStack,
    GetTimes,
    GetVitals,
    GivesCommands,
    Heartbeat,
    IsSaving,
    Leave,
    Limit,
    MarkTorn,
    OpenLease,
    Pause,
    Ping,
    RecorderDump,
    Terminate,
)
from raypar.protocol.debugger import DebugCommand
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor, Ref
from raypar.rank import background_save
from raypar.rpc import actors
from raypar.worker.call_server import CallServer
from raypar.worker.executor import Executor
from raypar.worker.metrics import Metrics
from raypar.worker.observer import Observer

RETRY_SECONDS = 0.2
BLOCKED_SECONDS = 0.5  # A step in the debugger that has waited this long in a collective waits for a stopped rank.

log = logging.getLogger(__name__)


class Control:
    """Carries out the coordinator's commands on one rank, while the main thread runs the user's code."""

    def __init__(
        self,
        executor: Executor,
        server: CallServer,
        options: LaunchOptions,
        coordinator: Actor[GivesCommands],
        group: int,
        rank: int,
        start_exit: Callable[[float], Ref[None]],
    ) -> None:
        """`start_exit` queues `Executor.exit` for the main thread."""
        self._start_exit = start_exit
        self._executor = executor
        self._server = server
        self._coordinator = coordinator
        self._group = group
        self._rank = rank
        self._interval = options.heartbeat_seconds
        self._observer = Observer(executor, options.patience)
        self._metrics = Metrics(self._observer, options.name, rank) if options.recover else None
        self._on_nccl = executor.groups.backend == "nccl" and executor.groups.fabric is not None
        self._seen = Heartbeat()
        self._sent = Heartbeat()
        self._sent_at = 0.0
        self._sending: Ref[None] | None = None
        self._has_left = False

    def follow_commands(self) -> None:
        """Fetch and answer commands until the rank leaves, and send heartbeats between them."""
        if self._on_nccl:
            runtime.allow_polling_during_capture()
        answer = None
        next_beat = time.monotonic()
        while True:
            request = actors.call(self._coordinator, GivesCommands.next_command, self._group, self._rank, answer)
            if self._has_left:
                return
            while not actors.ready([request], max(0.0, next_beat - time.monotonic())):
                self._beat()
                next_beat = time.monotonic() + self._interval
            try:
                answer = self._answer(*actors.get(request))
            except ray.exceptions.ActorUnavailableError:
                time.sleep(RETRY_SECONDS)
            except ray.exceptions.RayError:
                os._exit(1)  # Without its coordinator a rank is of no use, and may hold a GPU.

    def _beat(self) -> None:
        """Send a heartbeat if the latest call is at least one interval old, and there is something to say."""
        before = self._seen
        try:
            now = self._seen = self._observer.heartbeat()
            if self._metrics is not None:
                self._metrics.report_if_due()
        except Exception:  # Such as a CUDA error. The `Dump` that this brings about will meet it too, and report it.
            now = self._seen = Heartbeat(self._executor.gate.call, self._executor.gate.running, overdue=True)
        keepalive_due = now.running and time.monotonic() - self._sent_at > KEEPALIVE_SECONDS
        if now.call != before.call or not (now != self._sent or now.has_output or keepalive_due):
            return
        if self._sending is None or actors.ready([self._sending], 0):  # A frozen coordinator gets no backlog.
            with contextlib.suppress(ray.exceptions.RayError):
                self._sending = actors.call(self._coordinator, GivesCommands.heartbeat, self._group, self._rank, now)
            self._sent = now
            self._sent_at = time.monotonic()

    def _answer(self, number: int, command: Command[Any]) -> CommandAnswer:
        try:
            value = self._obey(command)
        except Exception as error:
            return CommandAnswer(number, problem=f"it cannot go on after {describe_exception(error)}")
        output = self._executor.capture.take(final=not self._executor.gate.running) if command.with_output else ()
        return CommandAnswer(number, value, output)

    def _obey(self, command: Command[Any]) -> object:
        """Carry out one command, and return its answer."""
        gate = self._executor.gate
        match command:
            case Ping():
                return self._observer.heartbeat()
            case Dump():
                return self._observer.snapshot()
            case GetStack():
                return self._observer.stack()
            case GetVitals():
                return self._observer.vitals()
            case GetTimes(seconds, ago, periods):
                end = time.monotonic() - ago
                return self._observer.periods(end - seconds, end, periods)
            case Pause():
                gate.pause()
                return self._observer.heartbeat()
            case Limit(last):
                gate.limit(last)
            case OpenLease(lease, group_count, last_failed):
                self._executor.last_failed = last_failed
                position = self._executor.position()
                self._open(lease, group_count)
                return position
            case MarkTorn():
                self._executor.verdict = command
            case IsSaving():
                return not all(save.done() for save in background_save.saves)
            case FinishSave():
                return next(filter(None, [save._problem_alone() for save in background_save.saves]), "")
            case Abort():
                return self._abort(command)
            case Terminate():
                exit_handlers.terminating.set()
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            case Leave():
                gate.limit(0)
                self._server.close()
                self._has_left = True
            case Exit(seconds):
                gate.limit(0)
                self._server.close()
                actors.ready([self._start_exit(seconds)], seconds)
            case _ if isinstance(command, DebugCommand):
                prompt = self._executor.debugger.obey(command)
                return prompt._replace(blocked=self._observer.heartbeat().stalled_for > BLOCKED_SECONDS)
            case _:
                raise TypeError(f"{command} is no known command")
        return None

    def _open(self, lease: int, group_count: int) -> None:
        """Accept the calls of a new lease, in a new epoch if the last has been aborted."""
        groups = self._executor.groups
        if groups.fabric is not None and groups.fabric.epoch.aborted:
            if self._on_nccl:
                # What the abort released may yet raise a sticky CUDA error.
                torch.cuda.synchronize(self._executor.device)
            groups.renew(lease, group_count)
            log.debug("Rank %d began epoch %d", self._rank, lease)
        self._executor.gate.open(lease)
        self._server.end_leases_before(lease)

    def _abort(self, command: Abort) -> RecorderDump:
        """Wake every collective, interrupt the running call, and describe the rank afterwards."""
        gate = self._executor.gate
        groups = self._executor.groups
        log.debug("Rank %d got %s in call %s", self._rank, command, gate.call)
        gate.limit(0)
        self._executor.debugger.abort()
        if groups.fabric is not None:
            groups.fabric.interrupt()
        for link, _ in list(groups.links.values()):
            link.abort("A call failed in one of the two worlds; that call's error has the cause.")
        if command.communicators:
            self._abort_communicators(command.seconds)
        has_communicators = any(fabric.connections.live for fabric in groups.fabrics)
        gate.stop(0 if has_communicators else command.seconds)
        if self._on_nccl and not has_communicators and not gate.running:
            runtime.raise_sticky_error(self._executor.device)
        return self._observer.snapshot()

    def _abort_communicators(self, seconds: float) -> None:
        """Abort all of this rank's NCCL communicators at once, and wait up to `seconds` for that."""
        deadline = time.monotonic() + seconds
        every = [fabric.connections for fabric in self._executor.groups.fabrics]
        for connections in every:
            connections.begin_abort()
        for connections in every:
            connections.wait_for_abort(deadline - time.monotonic())
