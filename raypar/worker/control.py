"""A rank's side of the control plane: a thread that fetches the coordinator's orders and carries them out.

The actor's only Ray thread is busy with user code, so orders cannot be actor calls. The rank asks for them instead.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from itertools import takewhile
from types import FrameType
from typing import Any

import psutil
import ray
import torch

from raypar.comm.cuda import runtime
from raypar.comm.link import LinkFabric
from raypar.errors import describe_exception
from raypar.protocol.calls import Failure, Snapshot, Ticket, Vitals
from raypar.rank.state import current
from raypar.sources import Origin, origin_of
from raypar.worker.executor import Executor
from raypar.worker.server import Server

_WAITS_FOR_FUTURES = ("_engine_run_backward", "wait", "wait_all")


class Orders:
    def __init__(self, executor: Executor, server: Server | None) -> None:
        self._server = server
        self._executor, self._gate, self._device = executor, executor.gate, executor.device
        self._on_nccl = executor.groups.backend == "nccl" and executor.groups.fabric is not None
        self._fabric = executor.groups.fabric
        self._main = threading.main_thread().ident or 0
        self._own_threads = set(threading.enumerate())

    def follow(self, coordinator: Any, crew: int, rank: int) -> None:
        answer = None
        if self._on_nccl:
            runtime.allow_polling_during_capture()
        while True:
            try:
                name, args = ray.get(coordinator.next_order.remote(crew, rank, answer))
            except ray.exceptions.ActorUnavailableError:
                time.sleep(0.2)
                continue
            except ray.exceptions.RayError:
                os._exit(1)  # Without its coordinator a rank is of no use, and may hold a GPU.
            try:
                answer = (args[0], getattr(self, name)(*args[1:]))
            except Exception as error:
                answer = (args[0], RuntimeError(f"it cannot go on after {describe_exception(error)}"))

    def look(self, with_output: bool = False, with_stack: bool = False) -> Snapshot:
        executor, frame = self._executor, sys._current_frames().get(self._main)
        # In this order: if the call is seen to be over, the rest is its final state.
        with self._gate.lock:
            ticket = Ticket(*self._gate.ticket) if self._gate.ticket else None
            snapshot = Snapshot(
                ticket, self._gate.running, current()._geometry._plain(), group_count=executor.groups.count
            )
            if executor.failure and executor.failure[0] == snapshot.ticket:
                snapshot.failure = executor.failure[1]
            if self._fabric is not None:
                self._fabric.connections.poll()
                recorder = self._fabric.epoch.recorder
                if recorder.call == snapshot.ticket:
                    snapshot.traffic = recorder.traffic()
                others = (each for each in threading.enumerate() if each not in self._own_threads)
                snapshot.has_helpers = any(not each.daemon or each.ident in recorder.side_threads for each in others)
        if frame is not None and frame.f_code.co_name in _WAITS_FOR_FUTURES and hasattr(time, "pthread_getcpuclockid"):
            snapshot.waits_on_futures = origin_of(frame.f_code.co_filename) is Origin.TORCH
            snapshot.cpu_time = time.clock_gettime(time.pthread_getcpuclockid(self._main))
        snapshot.communicators = sum(each.connections.live for each in executor.groups.fabrics)
        for link, _ in list(executor.groups.links.values()):
            self._look_at_link(link, snapshot)
        if with_stack:
            snapshot.stack = _user_stack(frame) if snapshot.running else "Idle.\n"
        if with_output:
            snapshot.output = executor.capture.take(final=not snapshot.running)
        return snapshot

    def vitals(self) -> Vitals:
        on_gpu = self._device.type == "cuda"
        memory = torch.cuda.memory_reserved(self._device) if on_gpu else psutil.Process().memory_info().rss
        return Vitals("busy" if self._gate.running else "idle", memory)

    def pause(self) -> Snapshot:
        self._gate.pause()
        return self.look()

    def limit(self, number: int) -> None:
        self._gate.limit(number)

    def abort(self, seconds: float, with_output: bool = False, communicators: bool = False) -> Snapshot:
        """End the turn, wake every collective, interrupt the call, and wait a while for it to end.

        NCCL's `communicators` are aborted only on request, once all ranks have had this order without it.
        """
        self._gate.limit(0)
        if self._fabric is not None:
            self._fabric.interrupt()
        for link, _ in list(self._executor.groups.links.values()):
            link.abort("A call failed in one of the two worlds; that call's error has the cause.")
        if communicators:
            self._abort_communicators(seconds)
        live = any(each.connections.live for each in self._executor.groups.fabrics)
        self._gate.stop(0 if live else seconds)
        if self._on_nccl and not live and not self._gate.running:
            runtime.raise_sticky_error(self._device)
        return self.look(with_output)

    def open(self, turn: int, group_count: int) -> None:
        if self._fabric is not None and self._fabric.epoch.aborted:
            if self._on_nccl:
                torch.cuda.synchronize(self._device)  # What the abort released may yet raise a sticky CUDA error.
            self._executor.groups.renew(turn, group_count)
        self._gate.open(turn)
        if self._server is not None:
            self._server.end_turns_before(turn)

    def _abort_communicators(self, seconds: float) -> None:
        deadline, every = time.monotonic() + seconds, [each.connections for each in self._executor.groups.fabrics]
        for connections in every:
            connections.begin_abort()
        for connections in every:
            connections.wait_for_abort(deadline - time.monotonic())

    def _look_at_link(self, link: LinkFabric, snapshot: Snapshot) -> None:
        if snapshot.running:
            snapshot.link_wait = link.waiting() or snapshot.link_wait
        if link.stale or not any(each.unfinished() for each in list(link.connections.open)):
            return
        snapshot.link_cut_short = True
        if snapshot.running and snapshot.failure is None and (fault := link.fault()):
            # The program may be waiting for its GPU, and only this world's abort will wake it.
            snapshot.failure = Failure(time.time(), False, fault, _user_stack(sys._current_frames()[self._main]), None)


def _user_stack(frame: FrameType | None) -> str:
    """The frames from the user's function inwards."""
    frames = traceback.extract_stack(frame)
    inner = takewhile(lambda each: origin_of(each.filename) is not Origin.WORKER, reversed(frames))
    before_comm = takewhile(lambda each: origin_of(each.filename) is not Origin.COMM, reversed(list(inner)))
    shown = [each for each in before_comm if origin_of(each.filename) not in Origin.RAYPAR | Origin.RUNPY]
    return "".join(traceback.format_list(shown)) or "Loading the call's arguments.\n"
