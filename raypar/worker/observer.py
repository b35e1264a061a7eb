"""Describing a rank to the coordinator, from another thread than the one that runs its calls."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Collection, Hashable
from itertools import takewhile
from types import FrameType

import psutil
import torch

from raypar.comm.flight_recorder import FlightRecorder
from raypar.comm.link import LinkFabric
from raypar.comm.records import OpRecord
from raypar.comm.usage import Times
from raypar.protocol.commands import Failure, Heartbeat, RecorderDump, Vitals
from raypar.rank.state import current
from raypar.util.sources import Origin, origin_of
from raypar.worker.executor import Executor

_WAITS_FOR_FUTURES = ("_engine_run_backward", "wait", "wait_all")  # Functions of torch's.
_HOUSEKEEPERS = Origin.RAYPAR | Origin.TORCH | Origin.RAY


class Observer:
    """Reads the executor and the flight recorder, and changes neither."""

    def __init__(self, executor: Executor, patience: float) -> None:
        self._executor = executor
        self._patience = patience
        self._threads_at_start = set(threading.enumerate())
        self._progress: Hashable = None
        self._progress_at = 0.0

    def heartbeat(self) -> Heartbeat:
        """Sum the rank up in a few numbers."""
        gate = self._executor.gate
        fabric = self._executor.groups.fabric
        with gate.lock:  # If the call is seen to be over, what is read after that is its final state.
            call = gate.call
            running = gate.running
            failed = self._executor.failure_of(call) is not None
            recorder = fabric.epoch.recorder if fabric else None
            if not running:
                return Heartbeat(call, False, failed, recorder.balance if recorder else 0)
        has_output = self._executor.capture.has_new()
        stopped = self._executor.debugger.stopped
        if fabric is None or recorder is None:
            return Heartbeat(call, True, failed, has_output=has_output, stopped=stopped)
        fabric.connections.poll()
        pending = recorder.pending()
        link_wait = self._link_wait()
        overdue = any(map(self._is_overdue, pending)) or (link_wait is not None and link_wait[1] > self._patience)
        failed = failed or self._link_failure() is not None
        return Heartbeat(call, True, failed, 0, self._stalled_for(recorder, pending), overdue, has_output, stopped)

    def snapshot(self) -> RecorderDump:
        """Describe the rank in full, with its flight recorder."""
        gate = self._executor.gate
        groups = self._executor.groups
        frame = _main_frame()
        with gate.lock:  # If the call is seen to be over, what is read after that is its final state.
            snapshot = RecorderDump(gate.call, gate.running, current().geometry._plain(), group_count=groups.count)
            snapshot.failure = self._executor.failure_of(gate.call)
            if groups.fabric is not None:
                groups.fabric.connections.poll()
                recorder = groups.fabric.epoch.recorder
                if recorder.call == snapshot.call:
                    snapshot.traffic = recorder.traffic()
                snapshot.has_helpers = self._has_helpers(recorder.side_threads)
        if frame is not None and frame.f_code.co_name in _WAITS_FOR_FUTURES and hasattr(time, "pthread_getcpuclockid"):
            snapshot.waits_on_futures = origin_of(frame.f_code.co_filename) is Origin.TORCH
            snapshot.cpu_time = time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
        snapshot.communicators = sum(fabric.connections.live for fabric in groups.fabrics)
        if snapshot.running:
            snapshot.link_wait = self._link_wait()
            snapshot.failure = snapshot.failure or self._link_failure()
        snapshot.stopped = self._executor.debugger.stopped
        snapshot.used_link = groups.used_link
        snapshot.link_cut_short = bool(self._links_with_work_on_device())
        return snapshot

    def stack(self) -> str:
        """The main thread's frames, from the user's function down to the collective that it is in, if any."""
        frame = _main_frame()
        if not self._executor.gate.running:
            return "Idle.\n"
        innermost_first = reversed(traceback.extract_stack(frame))
        in_call = list(takewhile(lambda summary: origin_of(summary.filename) is not Origin.WORKER, innermost_first))
        above_comm = takewhile(lambda summary: origin_of(summary.filename) is not Origin.COMM, reversed(in_call))
        shown = [summary for summary in above_comm if origin_of(summary.filename) not in Origin.RAYPAR | Origin.RUNPY]
        return "".join(traceback.format_list(shown)) or "Loading the call's arguments.\n"

    def vitals(self) -> Vitals:
        device = self._executor.device
        memory = torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss
        state = "stopped" if self._executor.debugger.stopped else "busy" if self._executor.gate.running else "idle"
        return Vitals(state, memory, self._executor.usage.idle_for(time.monotonic()))

    def periods(self, start: float, end: float, count: int) -> list[Times]:
        return self._executor.usage.periods(start, end, count, self._executor.open_waits())

    def _stalled_for(self, recorder: FlightRecorder, pending: list[OpRecord]) -> float:
        """How long the rank has been waiting with no operation starting or ending."""
        now = time.monotonic()
        is_waiting = any((record.waited or record.has_future) and not record.side_thread for record in pending)
        progress = (recorder.call, recorder.ended, len(pending)) if is_waiting else None
        if progress is None or progress != self._progress:
            self._progress = progress
            self._progress_at = now
        return now - self._progress_at

    def _is_overdue(self, record: OpRecord) -> bool:
        return time.monotonic() - record.started > min(record.timeout, self._patience)

    def _has_helpers(self, known_helpers: Collection[int]) -> bool:
        """Whether the program has another thread that might issue collectives."""
        frames = sys._current_frames()
        return any(
            thread.ident in known_helpers or _may_communicate(thread, frames.get(thread.ident or 0))
            for thread in threading.enumerate()
            if thread not in self._threads_at_start
        )

    def _link_wait(self) -> tuple[str, float] | None:
        """Return what the rank waits in for another world.

        Looking also wakes a wait on a link whose other side has failed.
        """
        waits = [link.waiting() for link, _ in list(self._executor.groups.links.values())]
        return next(filter(None, waits), None)

    def _link_failure(self) -> Failure | None:
        """Report a link's fault as this rank's failure.

        After a failure in the other world, the program may wait for its GPU until this world aborts too.
        """
        for link in self._links_with_work_on_device():
            if fault := link.fault():
                return Failure(time.time(), False, fault, self.stack(), None)
        return None

    def _links_with_work_on_device(self) -> list[LinkFabric]:
        links = (link for link, _ in list(self._executor.groups.links.values()) if not link.stale)
        return [link for link in links if any(connection.unfinished() for connection in list(link.connections.open))]


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _may_communicate(thread: threading.Thread, frame: FrameType | None) -> bool:
    """False only for the housekeeping threads of raypar, torch, Ray and tqdm, which never issue collectives."""
    if thread.name.startswith("raypar-") or type(thread).__module__.startswith("tqdm.") or frame is None:
        return False
    if not thread.daemon:
        return True
    origins = {origin_of(caller.f_code.co_filename) for caller, _ in traceback.walk_stack(frame)}
    is_housekeeping = any(origin in _HOUSEKEEPERS for origin in origins) and not origins & {Origin.USER, Origin.LIBRARY}
    return not is_housekeeping and not isinstance(thread, threading._DummyThread)
