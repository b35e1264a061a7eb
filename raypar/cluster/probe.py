"""Looking at a rank from outside, on its node, when it cannot answer for itself."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypar.cluster.output import DUMP_SIGNAL, STACK_SUFFIX, SUFFIXES
from raypar.cluster.protocol import Location

T = TypeVar("T")
TAIL_BYTES = 8192
PROBE_SECONDS = 5.0


async def on_node(location: Location, probe: Callable[[Location], T], otherwise: T) -> T:
    """Run `probe` where the rank is, or give `otherwise` if that node cannot be reached."""
    try:
        if location.node_id == ray.get_runtime_context().get_node_id():
            return await asyncio.to_thread(probe, location)
        there = NodeAffinitySchedulingStrategy(location.node_id, soft=False)
        task: Any = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(probe)
        return await asyncio.wait_for(task.remote(location), PROBE_SECONDS)
    except (TimeoutError, OSError, ray.exceptions.RayError):
        return otherwise


def last_output(location: Location) -> list[str]:
    """The ends of the rank's standard output and error."""
    return [_tail(location.files + suffix) for _, suffix in SUFFIXES]


def frozen_stack(location: Location) -> str:
    """Why the process is silent, and its stacks if it can still dump them."""
    if _state(location.pid) in ("T", "t"):
        return f"Process {location.pid} is stopped, by SIGSTOP or a debugger.\n"
    path = location.files + STACK_SUFFIX
    os.truncate(path, 0)
    os.kill(location.pid, DUMP_SIGNAL)
    time.sleep(0.2)
    main = re.split(r"(?:Current thread|Thread) 0x.*\n", _tail(path))[-1].splitlines(keepends=True)
    own = [line for line in main if line.strip()]
    ours = next((index for index, line in enumerate(own) if f"raypar{os.sep}cluster" in line), len(own))
    return f"Process {location.pid} is in native code that holds the GIL.\n" + "".join(reversed(own[:ours]))


def _state(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return ""


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        start = max(0, os.path.getsize(path) - TAIL_BYTES)
        file.seek(start)
        text = file.read().decode(errors="replace")
    return text.partition("\n")[2] if start else text
