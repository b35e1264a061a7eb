"""One collective, described so that ranks can compare it and any transport can run it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch


class Operation(NamedTuple):
    method: str  # Of torch's ProcessGroup. The old names exist in every supported version.
    args: tuple[Any, ...]  # The options are last.
    outputs: Sequence[torch.Tensor]
    device: torch.device


def shapes(tensors: Iterable[torch.Tensor]) -> str:
    """Types and numbers of elements, which is all that has to match: `float32[4], int64[2]×3`."""
    runs: list[list[Any]] = []
    for tensor in tensors:
        text = f"{kind(tensor)}[{tensor.numel()}]"
        if runs and runs[-1][0] == text:
            runs[-1][1] += 1
        else:
            runs.append([text, 1])
    return ", ".join(text if count == 1 else f"{text}×{count}" for text, count in runs)


def kind(tensor: torch.Tensor) -> str:
    name = str(tensor.dtype)[len("torch.") :]
    if tensor.is_sparse:
        name = f"sparse {name}"
    return name if tensor.is_cpu else f"{tensor.device.type} {name}"


def reduction(options: Any) -> str:
    name: str = options.reduceOp.op.name
    return name.lower()


def split_elements(tensor: torch.Tensor, rows: Sequence[int], parts: int) -> list[int]:
    """How many elements go to, or come from, each rank in `all_to_all_single`."""
    if not rows:
        return [tensor.numel() // parts] * parts
    return [count * tensor.shape[1:].numel() for count in rows]
