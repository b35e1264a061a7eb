"""Putting an attention of raypar's into a Hugging Face model, through transformers' own registry."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Takes the layer's number, then query, key and value as [batch, heads, tokens, size], the scale, the dropout and the
# sliding window. Returns [batch, tokens, heads, size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, float, int | None], Tensor]


@contextlib.contextmanager
def own_attention(model: Any, function: Callable[..., tuple[Tensor, None]] | None = None) -> Iterator[None]:
    """In this block, the model builds no masks, and calls `function`. By default, its forward takes `raypar_attend=`."""
    from transformers import AttentionInterface

    function = function or _attend
    AttentionInterface.register(name := f"raypar{function.__name__}", function)
    before = model.config._attn_implementation
    try:
        model.config._attn_implementation = name
        yield
    finally:
        model.config._attn_implementation = before


@functools.cache
def avoid_cudnn_attention() -> None:
    """Turn cuDNN's attention off.

    cuDNN builds a plan for each new length of sequence, which can take a second, and torch prefers it on recent GPUs.
    It is turned off for the whole process, since a checkpointed layer must get the same kernel in the backward pass.
    That is done only once, so a program whose lengths never change can turn it on again.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    """A causal mask that looks back `window` tokens, unless that is all of them."""
    if window is None or window >= length:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    raypar_attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls. It passes the work on to the `raypar_attend` argument."""
    return raypar_attend(module.layer_idx, query, key, value, scaling, dropout, sliding_window), None
