"""A request's inputs beside its tokens, such as images, and the passes of a model that takes them.

The model reads such a prompt whole, with its own masks and positions, so whatever it does with an image is exact. Its keys
and values go into the request's pages on the way, and from there on the request is like any other.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from raypar.errors import UsageError, did_you_mean
from raypar.nn.collectives import host
from raypar.nn.inference.paged_attention import PagedAttention
from raypar.nn.inference.requests import Request
from raypar.nn.layers.attention_interface import own_attention
from raypar.nn.models.families import is_encoder_decoder

_OF_THE_ENGINE = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "use_cache",
    "labels",
    "inputs_embeds",
)


def checked_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the model is to get of a processor's result for one prompt, or refuse a key that it does not take."""
    taken = set().union(*(inspect.signature(type(module).forward).parameters for module in (model, model.base_model)))
    if unknown := sorted(inputs.keys() - taken - {"input_ids", "attention_mask"}):
        raise UsageError(f"A {type(model).__name__} takes no {unknown[0]}.{did_you_mean(unknown[0], taken)}")
    kept = ("attention_mask",) if is_encoder_decoder(model) else ()  # That is then the encoder's.
    found = {name: value for name, value in inputs.items() if name in kept or name not in _OF_THE_ENGINE}
    return {name: torch.as_tensor(value) if hasattr(value, "shape") else value for name, value in found.items()}


def decoder_start(model: Any) -> list[int]:
    """Return the tokens that an encoder-decoder's answer goes on from."""
    config = model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if start is None:
        raise UsageError("This model's generation_config has no decoder_start_token_id. Set one.")
    return [start] + [config.forced_bos_token_id] * (config.forced_bos_token_id is not None)


def arguments_of(request: Request, length: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Return a request's inputs on the device, for a pass over its first so many tokens. Later tokens are plain text."""
    found = dict(request.inputs or {})
    for name, value in found.items():
        if isinstance(value, Tensor):
            if name.endswith("token_type_ids") and value.shape == (1, request.prompt_length):
                value = torch.cat([value, value.new_zeros(1, length - request.prompt_length)], 1)
            found[name] = host.upload(value, device).to(dtype if value.is_floating_point() else value.dtype)
    return found


@contextlib.contextmanager
def reading_prompt(model: Any, request: Request, pages: PagedAttention) -> Iterator[None]:
    """In this block the model attends as it always does, and fills the pages. It notes where the positions go on."""
    from transformers import AttentionInterface, AttentionMaskInterface

    usual = "eager" if model.config.get_text_config()._attn_implementation == "eager" else "sdpa"

    def _whole_prompt(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        pages.store(getattr(module, "layer_idx", None) or 0, torch.cat((key, value), 3)[0].transpose(0, 1))
        attend = (
            sys.modules[type(module).__module__].eager_attention_forward
            if usual == "eager"
            else AttentionInterface()[usual]
        )
        return attend(module, query, key, value, *args, **kwargs)

    def note_positions(module: Any, args: Any, kwargs: Any) -> None:
        if (positions := kwargs.get("position_ids")) is not None:  # An image may take fewer positions than tokens.
            by_axis = positions[-3:] if positions.ndim == 3 else positions
            request.shift = int(by_axis.max()) + 1 - request.prompt_length

    AttentionMaskInterface.register(f"raypar{_whole_prompt.__name__}", AttentionMaskInterface()[usual])
    with (
        own_attention(model, _whole_prompt),
        model.get_decoder().register_forward_pre_hook(note_positions, with_kwargs=True),
    ):
        yield
