"""Looking at a rank from outside, on its node, when it cannot answer for itself."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypar.ipc.polling import wait_until
from raypar.protocol.startup import DUMP_SIGNAL, Location
from raypar.util.sources import Origin, origin_of

T = TypeVar("T")
TAIL_BYTES = 8192
PROBE_SECONDS = 5.0
_FRAME = re.compile(r'  File "(.+)", line ')


async def on_node(location: Location, probe: Callable[[Location], T], otherwise: T) -> T:
    """Run `probe` where the rank is, or give `otherwise` if that node cannot be reached."""
    try:
        if is_here(location):
            return await asyncio.to_thread(probe, location)
        there = NodeAffinitySchedulingStrategy(location.node_id, soft=False)
        task: Any = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(probe)
        found: T = await asyncio.wait_for(task.remote(location), PROBE_SECONDS)
        return found
    except (TimeoutError, OSError, psutil.Error, ray.exceptions.RayError):
        return otherwise


def last_output(location: Location) -> list[str]:
    """The ends of the rank's standard output and error, without Ray's and the worker's own frames in a crash's stack."""

    def is_worth_showing(line: str) -> bool:
        return _origin_of_frame(line) not in (Origin.RAY, Origin.WORKER)

    tails = map(_tail, location.output_files.values())
    return ["".join(filter(is_worth_showing, tail.splitlines(keepends=True))) for tail in tails]


def frozen_stack(location: Location) -> str:
    """Why the process is silent, and its stacks if it can still dump them."""
    if _process(location).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return f"Process {location.pid} is stopped, by SIGSTOP or a debugger.\n"
    path = location.stack_file
    os.truncate(path, 0)
    os.kill(location.pid, DUMP_SIGNAL)
    time.sleep(0.2)
    main = re.split(r"(?:Current thread|Thread) 0x.*\n", _tail(path))[-1].splitlines(keepends=True)
    own = [line for line in main if line.strip()]
    ours = next((index for index, line in enumerate(own) if _origin_of_frame(line) is Origin.WORKER), len(own))
    return f"Process {location.pid} is in native code that holds the GIL.\n" + "".join(reversed(own[:ours]))


def has_exited(location: Location) -> bool:
    """Whether the process has ended, even if its parent has not yet collected it."""
    try:
        return bool(_process(location).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def end(location: Location) -> None:
    """Wait until the process, which Ray has been told to kill, is gone. Kill it if it lingers."""
    with contextlib.suppress(psutil.Error):
        process = _process(location)

        def is_gone() -> bool:
            return process.status() == psutil.STATUS_ZOMBIE

        if not wait_until(is_gone, 1.0, longest_pause=0.005):  # Any sooner, and Ray would report a crash.
            process.kill()
            wait_until(is_gone, PROBE_SECONDS)


def is_here(location: Location) -> bool:
    """Whether a worker is on this process's node."""
    return bool(location.node_id == ray.get_runtime_context().get_node_id())


def _process(location: Location) -> psutil.Process:
    """Find a worker's process, and not a later one with the same pid."""
    process = psutil.Process(location.pid)
    if abs(process.create_time() - location.born) > 1:
        raise psutil.NoSuchProcess(location.pid)
    return process


def _origin_of_frame(line: str) -> Origin | None:
    """None unless the line is a frame of a Python stack."""
    frame = _FRAME.match(line)
    return origin_of(frame[1]) if frame else None


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        start = max(0, os.path.getsize(path) - TAIL_BYTES)
        file.seek(start)
        text = file.read().decode(errors="replace")
    return text.partition("\n")[2] if start else text
