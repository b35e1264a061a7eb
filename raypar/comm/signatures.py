"""Describing an operation's arguments as text, which ranks compare and errors show."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist


def shapes(tensors: Sequence[torch.Tensor]) -> str:
    """Types and numbers of elements, which is all that has to match: `float32[4], int64[2]×3`."""
    if len(tensors) == 1:
        return _shape(tensors[0])
    runs = [(text, len(list(equal))) for text, equal in itertools.groupby(map(_shape, tensors))]
    return ", ".join(text if count == 1 else f"{text}×{count}" for text, count in runs)


def kind(tensor: torch.Tensor) -> str:
    """Describe a tensor's type, such as "cuda bfloat16"."""
    return _kind(tensor.dtype, tensor.is_sparse, tensor.is_cuda)


def into(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> str:
    return f"{shapes(inputs)} into {shapes(outputs)}"


def reduction(op: dist.ReduceOp) -> str:
    """Return a reduction's name, such as "sum". Asking torch's enum for that takes microseconds."""
    return _REDUCTIONS[int(op.op)]  # type: ignore[attr-defined]


def _shape(tensor: torch.Tensor) -> str:
    return f"{kind(tensor)}[{tensor.numel()}]"


@functools.cache
def _kind(dtype: torch.dtype, is_sparse: bool, is_cuda: bool) -> str:
    return f"{'cuda ' * is_cuda}{'sparse ' * is_sparse}{str(dtype).removeprefix('torch.')}"


_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
