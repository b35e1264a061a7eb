"""A rough guess of a step's time, which serves only to put layouts in order."""

from __future__ import annotations

from collections.abc import Mapping

from raypar.layout.geometry import Geometry

# Round figures for nodes of recent GPUs.
NODE_DEVICES = 8
OPERATIONS_PER_SECOND = 400e12
READ_PER_SECOND = 2e12  # Bytes, of a device's own memory.
SENT_PER_SECOND = {True: 200e9, False: 25e9}  # By whether a group lies within a node.
LATENCY_SECONDS = {True: 10e-6, False: 50e-6}  # Of a collective, likewise.


def training_seconds(layout: Geometry, microbatches: int, operations: float, sent: Mapping[str, float]) -> float:
    """Guess a training step's time. `operations` and the bytes `sent`, by axis, are one stage's in a whole step."""
    sending = _sending(layout, sent)
    once = sending.pop("dp")
    with_bubble = (microbatches + layout.pp - 1) / microbatches
    return (operations / OPERATIONS_PER_SECOND + sum(sending.values())) * with_bubble + once


def decoding_seconds(layout: Geometry, layers: int, read: int, sent: Mapping[str, float]) -> float:
    """Guess a decoding step's time.

    A token goes through the stages in turn, and each has to `read` all its weights and its cache.
    """
    axes = [axis for axis in ("tp", "ep") if layout._size(axis) > 1]
    waiting = sum(2 * layers * LATENCY_SECONDS[_is_within_node(layout, axis)] for axis in axes)
    return layout.pp * (read / READ_PER_SECOND + waiting) + sum(_sending(layout, sent).values())


def _sending(layout: Geometry, sent: Mapping[str, float]) -> dict[str, float]:
    return {axis: size / SENT_PER_SECOND[_is_within_node(layout, axis)] for axis, size in sent.items()}


def _is_within_node(layout: Geometry, axis: str) -> bool:
    return layout.group_of(0, axis)[-1] < NODE_DEVICES
