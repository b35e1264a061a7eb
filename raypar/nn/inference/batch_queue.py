"""Batches on their way through a model's stages."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from raypar.nn.collectives.pipeline_p2p import Activations, PipelineP2P
from raypar.nn.models.stages import Stages

Batch = TypeVar("Batch")


class BatchQueue(Generic[Batch]):
    """In each tick every chunk of layers runs the batch that has reached it, and then all batches move on by one chunk.

    So the stages work at once, and a batch can enter while earlier ones are still inside. All stages hold the same queue.
    No message is open between ticks, so they can talk to one another there.
    """

    def __init__(self, stages: Stages, run_chunk: Callable[[int, Activations | None, Batch], Any]) -> None:
        """`run_chunk` takes a chunk's number, the last chunk's output if there is one, and the batch."""
        self.waiting: deque[Batch] = deque()
        self._stages = stages
        self._run_chunk = run_chunk
        self._relay = PipelineP2P(stages.me)
        self._inside: dict[int, Batch] = {}  # By the chunk that is to run it next.
        self._hidden: dict[int, Activations] = {}

    def __iter__(self) -> Iterator[Batch]:
        yield from self._inside.values()
        yield from self.waiting

    def __len__(self) -> int:
        return len(self._inside) + len(self.waiting)

    def tick(self) -> tuple[Batch, Tensor | None] | None:
        """Return the batch that has come out, if one has, with its output on the last stage."""
        own, last = self._stages.chunks, self._stages.count - 1
        inside = ({0: self.waiting.popleft()} if self.waiting else {}) | self._inside
        outputs = {
            chunk: self._run_chunk(chunk, self._hidden.pop(chunk, None), batch)
            for chunk, batch in inside.items()
            if chunk in own
        }
        self._inside = {chunk + 1: batch for chunk, batch in inside.items() if chunk < last}
        for (
            chunk
        ) in self._inside:  # All stages post their messages in this one order, so a send that blocks does no harm.
            if chunk - 1 in own:
                self._relay.send_activations(outputs[chunk - 1])
            if chunk in own:
                self._hidden[chunk] = self._relay.receive_activations().take()
        self._relay.finish()
        return (inside[last], outputs.get(last)) if last in inside else None
