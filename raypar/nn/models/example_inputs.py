"""Small inputs that a model may run on, made up from its signature, its config or its first layer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.models.families import is_transformers

TOKENS = 5
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_of(example: Any) -> Arguments:
    """A dict is a call's keywords, a tuple its arguments, and anything else its one argument."""
    return (
        ((), dict(example))
        if isinstance(example, Mapping)
        else (example if isinstance(example, tuple) else (example,), {})
    )


def guessed_examples(model: Any) -> Iterator[Any]:
    """Yield inputs to try, the likeliest first."""
    if is_transformers(model):
        yield from _for_transformers(model)
        return
    first = next((module for module in model.modules() if module._parameters), None)
    if isinstance(first, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sides = (32, 28, 224, 64)
        yield from (_noise(2, first.in_channels, *[side] * len(first.kernel_size)) for side in sides)
    if linear := next((module for module in model.modules() if isinstance(module, nn.Linear)), None):
        has_embedding = any(isinstance(module, nn.Embedding) for module in model.modules())
        yield from [_ids()] * has_embedding
        yield from (_noise(2, TOKENS, linear.in_features), _noise(2, linear.in_features))


def _for_transformers(model: Any) -> Iterator[dict[str, Any]]:
    taken = inspect.signature(type(model).forward).parameters
    always: dict[str, Any] = {"use_cache": False} if "use_cache" in taken else {}
    always |= {"decoder_input_ids": _ids()} if "decoder_input_ids" in taken else {}
    text = {"input_ids": _ids(model.config.get_text_config())} if "input_ids" in taken else {}
    yield from [always | text] * bool(text)
    for config in (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)):
        for media in _media(config):
            if media.keys() <= taken.keys():
                yield always | text | media


def _media(config: Any) -> Iterator[dict[str, Tensor]]:
    """Yield an image, a sound or hidden states, in each form for which the config has the sizes."""

    def size(*names: str) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    side, channels = size("image_size") or 224, size("num_channels", "in_channels") or 3
    sides = (side, side) if isinstance(side, int) else side
    if isinstance(patch := size("patch_size"), int) and (frames := size("temporal_patch_size")):
        patches, grid = _noise(16, channels * frames * patch**2), torch.tensor([[1, 4, 4]])
        yield from ({name: patches, "grid_thw": grid} for name in ("hidden_states", "pixel_values"))
    if size("image_size", "num_channels", "in_channels") and isinstance(sides, list | tuple):
        yield {"pixel_values": _noise(2, channels, *sides)}
    if (bins := size("num_mel_bins")) and (positions := size("max_source_positions")):
        yield {"input_features": _noise(2, bins, 2 * positions)}
    if bins := size("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size"):
        yield {"input_features": _noise(2, 64, bins)}
    yield {"input_values": _noise(2, 3840)}
    if isinstance(width := size("hidden_size"), int):
        yield from ({name: _noise(2, TOKENS, width)} for name in ("inputs_embeds", "hidden_states"))


def _ids(config: Any = None) -> Tensor:
    """Some classifiers look for the token that ends the text."""
    ids = torch.arange(2 * TOKENS).view(2, -1) % 3 + 3
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < getattr(config, "vocab_size", 0):
        ids[:, -1] = end
    return ids


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
