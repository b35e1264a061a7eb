"""Putting an attention of raypar's into a Hugging Face model, through transformers' own registry."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def own_attention(model: Any, function: Callable[..., tuple[Tensor, Any]]) -> Iterator[None]:
    """In this block, the model builds no masks, and its layers call `function` for their attention."""
    from transformers import AttentionInterface

    AttentionInterface.register(name := f"raypar{function.__name__}", function)
    config = model.config.get_text_config()  # A tower goes on attending in its own way.
    before = config._attn_implementation
    try:
        config._attn_implementation = name
        yield
    finally:
        config._attn_implementation = before


@functools.cache
def avoid_cudnn_attention() -> None:
    """Turn cuDNN's attention off.

    cuDNN builds a plan for each new length of sequence, which can take a second, and torch prefers it on recent GPUs.
    It is turned off for the whole process, since a checkpointed layer must get the same kernel in the backward pass.
    That is done only once, so a program whose lengths never change can turn it on again.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def windows_of(model: Any) -> dict[int, int]:
    """Return the sliding window of each layer, for the models that put their window only into a mask."""
    from transformers.cache_utils import get_layer_types_and_kwargs

    settings = get_layer_types_and_kwargs(model.config.get_text_config())[1]
    return {layer: setting["sliding_window"] for layer, setting in enumerate(settings) if "sliding_window" in setting}
