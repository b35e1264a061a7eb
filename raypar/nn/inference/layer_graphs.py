"""Replaying the lean layers as CUDA graphs, so that the host launches two graphs for a layer, and not sixty kernels.

Attention and collectives stay outside the graphs. So a graph serves any lengths and any cache, and outlives a recovery.
It works on buffers at fixed addresses, whose rows are padded to a power of two.
"""

from __future__ import annotations

import functools
import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_TOKENS = 256  # With more, the device takes longer than the host.
LEAST_STEPS = 8  # Of one padded size, before it is captured. That takes as long as a few steps.


class _Captured(NamedTuple):
    """A graph, and the buffers that it writes."""

    graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]


class LayerGraphs:
    """The graphs of one model's layers, for as long as its weights stay where they are."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Captured] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._views: dict[int, Tensor] = {}  # By their identity, this pass's rows of the buffers.
        self._steps: Counter[int] = Counter()
        self._tokens = self._padded = 0

    def begin(self, tokens: int) -> bool:
        """Start a pass over so many tokens. Returns False if it is to run without graphs."""
        self._tokens, self._padded = tokens, 1 << (tokens - 1).bit_length()
        self._views.clear()
        self._steps[self._padded] += 1
        return tokens <= MOST_TOKENS and self._steps[self._padded] > LEAST_STEPS

    def staged(self, name: Hashable, tensor: Tensor) -> Tensor:
        """Return a tensor's values in a buffer, which it may be in already."""
        return tensor if id(tensor) in self._views else self._view_of(self._buffer(name, tensor)).copy_(tensor)

    def run(
        self,
        layer: int,
        function: Callable[..., tuple[Tensor, ...]],
        constants: tuple[Any, ...],
        rows: Sequence[Tensor],
        weights: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """Return `function(constants, *rows, *weights)`. Its next call, for any layer, overwrites the results."""
        rows = [self.staged((function, "input", at), tensor) for at, tensor in enumerate(rows)]
        key = layer, function, constants, self._padded, *[tensor.data_ptr() for tensor in rows]
        if key not in self._graphs:
            padded = [tensor.as_strided((self._padded, *tensor.shape[1:]), tensor.stride()) for tensor in rows]
            self._graphs[key] = self._capture(function, functools.partial(function, constants, *padded, *weights))
        graph, outputs = self._graphs[key]
        graph.replay()
        return list(map(self._view_of, outputs))

    def _capture(self, name: Hashable, work: Callable[[], tuple[Tensor, ...]]) -> _Captured:
        current, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        # All share one pool. None leaves anything there, so they can run in any order.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        side.wait_stream(current)
        try:
            gc.disable()  # Freeing another graph would spoil the capture.
            with torch.cuda.stream(side):
                # This first run also lets cuBLAS make its workspace for the stream.
                outputs = [self._buffer((name, "output", at), result) for at, result in enumerate(work())]
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    for output, result in zip(outputs, work(), strict=True):
                        output[: self._padded].copy_(result)
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(side)
            if collects:
                gc.enable()
        return _Captured(graph, outputs)

    def _buffer(self, name: Hashable, like: Tensor) -> Tensor:
        if (key := (name, like.shape[1:], like.dtype)) not in self._buffers:
            self._buffers[key] = like.new_zeros(MOST_TOKENS, *like.shape[1:])
        return self._buffers[key]

    def _view_of(self, buffer: Tensor) -> Tensor:
        view = buffer[: self._tokens]
        self._views[id(view)] = view
        return view


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
