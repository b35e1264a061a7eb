"""What raypar knows of Hugging Face's models."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from raypar.rows.columns import is_a
from raypar.util.attributes import replaced

# Their logits are their head on their last hidden state, and their tokens meet only in causal attention.
PLAIN_DECODERS = frozenset(("llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2"))


def is_transformers(model: Any) -> bool:
    return is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def is_linear(module: Any) -> bool:
    """Whether a module is a linear layer and nothing more. GPT-2's are called `Conv1D`."""
    is_plain = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
    return (is_plain and "weight" in module._parameters) or is_a(module, "transformers.pytorch_utils", "Conv1D")


def base_prefix(model: Any) -> str:
    """The path from a model to its base model, with a dot at the end; empty if it is that itself."""
    return "" if model.base_model is model else f"{model.base_model_prefix}."


def is_plain_decoder(model: Any) -> bool:
    """Whether it is one of the `PLAIN_DECODERS`, with any head."""
    return getattr(getattr(model, "config", None), "model_type", "") in PLAIN_DECODERS


def is_causal(model: Any) -> bool:
    """Whether it is a plain decoder with the head of a language model."""
    return is_plain_decoder(model) and hasattr(model, "lm_head")


def generates(model: Any) -> bool:
    """Whether it is a causal language model of any family, which may take images or sound too."""
    if is_plain_decoder(model) or not is_transformers(model):
        return is_causal(model)
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def is_encoder_decoder(model: Any) -> bool:
    """Whether it generates from what an encoder has read."""
    return bool(is_transformers(model) and model.can_generate() and model.config.is_encoder_decoder)


def has_towers(model: Any) -> bool:
    """Whether a model of transformers is more than its text model."""
    return is_transformers(model) and model.config.get_text_config() is not model.config


def without_traces(model: Any) -> contextlib.AbstractContextManager[None]:
    """Qwen-VL keeps its last prompt's shift of positions, which must reach no other prompt or microbatch."""
    has_shift = is_transformers(model) and hasattr(model.base_model, "rope_deltas")
    return replaced(model.base_model, "rope_deltas", None) if has_shift else contextlib.nullcontext()
