"""CUDA graphs that hold collectives: recording each replay, and releasing them so that an abort can end.

NCCL's abort waits for as long as a graph holds one of the communicator's kernels. Such a graph is of no use after a
recovery, since its communicator is gone.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Concatenate, ParamSpec

import torch

from raypar import patches
from raypar.comm.cuda.connection import NcclConnection
from raypar.comm.records import OpRecord
from raypar.errors import UsageError

P = ParamSpec("P")
Method = Callable[Concatenate[torch.cuda.CUDAGraph, P], None]
Captured = dict[NcclConnection, list[OpRecord]]
_capturing: Captured = {}  # Torch allows one capture at a time in a process.
_graphs: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Captured] = weakref.WeakKeyDictionary()
_released: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


def capture(connection: NcclConnection, records: Sequence[OpRecord]) -> None:
    """Note operations that a CUDA graph is capturing.

    These operations go into the graph that is being captured, and do not run now.
    """
    _capturing.setdefault(connection, []).extend(records)


def release(connections: Collection[NcclConnection]) -> None:
    """Reset every graph that holds an operation of these connections."""
    for graph, captured in list(_graphs.items()):
        if any(connection in connections for connection in captured):
            _released.add(graph)
            del _graphs[graph]
            graph.reset()


@functools.cache
def install() -> None:
    """Wrap the methods of `torch.cuda.CUDAGraph`, once."""
    patches.wrap("torch.cuda:CUDAGraph.capture_begin", _begin)
    patches.wrap("torch.cuda:CUDAGraph.capture_end", _end)
    patches.wrap("torch.cuda:CUDAGraph.replay", _replay)


def _begin(original: Method[P]) -> Method[P]:
    def capture_begin(graph: torch.cuda.CUDAGraph, /, *args: P.args, **kwargs: P.kwargs) -> None:
        _capturing.clear()
        _graphs.pop(graph, None)
        _released.discard(graph)
        original(graph, *args, **kwargs)

    return capture_begin


def _end(original: Method[[]]) -> Method[[]]:
    def capture_end(graph: torch.cuda.CUDAGraph, /) -> None:
        if shared := {connection: records for connection, records in _capturing.items() if connection.size > 1}:
            _graphs[graph] = shared
        _capturing.clear()
        original(graph)

    return capture_end


def _replay(original: Method[[]]) -> Method[[]]:
    def replay(graph: torch.cuda.CUDAGraph, /) -> None:
        captured = _graphs.get(graph, {})
        for connection in captured:
            connection.epoch.check()
        if graph in _released:
            raise UsageError(
                "This CUDA graph holds collectives, and a failed call, or the end of their group, has ended them. "
                "Capture it again."
            )
        replayed = {connection: _reopen(connection, records) for connection, records in captured.items()}
        original(graph)
        for connection, records in replayed.items():
            connection.follow(records)

    return replay


def _reopen(connection: NcclConnection, captured: Sequence[OpRecord]) -> list[OpRecord]:
    """Record the captured operations anew, for one replay."""
    records = [copy.copy(record) for record in captured]
    for record in records:
        connection.epoch.recorder.open(record)
        record.in_graph = True
        record.begin_waiting()
    return records
