"""What raypar knows of Hugging Face's model families."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.rows.columns import is_a

Style = str | Callable[[Any], nn.Module]
Plan = Mapping[str, Style]


class Family(NamedTuple):
    """Where a family's models keep their parts, and how a layer is sharded.

    Paths start at the base model, and those of `block` at one layer.
    """

    words: str
    before: tuple[str, ...]  # What runs before the layers, and so on the first stage.
    layers: str
    block: Callable[[Any], Plan] | None = None  # With None, the plan is transformers'.
    fit: Callable[[Any], None] = lambda layer: None  # Brings a sharded layer's counts of heads up to date.
    is_decoder: bool = False


class _Local:
    """A config with some values of one rank's own."""

    def __init__(self, config: Any, **own: int) -> None:
        vars(self).update(own, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # Copying asks for these before it has set anything.
            raise AttributeError(name)
        return getattr(self._config, name)


def _phi3(layer: Any) -> Plan:
    """transformers' own plan gathers these fused projections."""
    config = layer.self_attn.config
    unit = layer.self_attn.head_dim
    heads, pairs = config.num_attention_heads, config.num_key_value_heads
    return {
        "self_attn.qkv_proj": partial(ColumnLinear, unit=unit, parts=(heads, pairs, pairs)),
        "self_attn.o_proj": partial(RowLinear, unit=unit),
        "mlp.gate_up_proj": partial(ColumnLinear, parts=2),
        "mlp.down_proj": "row",
    }


def _fit_phi3(layer: Any) -> None:
    attention = layer.self_attn
    heads, pairs, _ = attention.qkv_proj.units
    attention.config = _Local(attention.config, num_attention_heads=heads)
    attention.num_key_value_heads = pairs
    attention.num_key_value_groups = heads // pairs


def _gpt2(layer: Any) -> Plan:
    unit = layer.attn.head_dim
    return {
        "attn.c_attn": partial(ColumnLinear, unit=unit, parts=3),
        "attn.c_proj": partial(RowLinear, unit=unit),
        "mlp.c_fc": "column",
        "mlp.c_proj": "row",
    }


def _fit_gpt2(layer: Any) -> None:
    layer.attn.num_heads = layer.attn.c_attn.units[0]
    layer.attn.split_size = layer.attn.num_heads * layer.attn.head_dim


def _bert(layer: Any) -> Plan:
    unit = layer.attention.self.attention_head_size
    return {
        **{f"attention.self.{name}": partial(ColumnLinear, unit=unit) for name in ("query", "key", "value")},
        "attention.output.dense": partial(RowLinear, unit=unit),
        "intermediate.dense": "column",
        "output.dense": "row",
    }


def _distilbert(layer: Any) -> Plan:
    unit = layer.attention.attention_head_size
    return {
        "attention.[qkv]_lin": partial(ColumnLinear, unit=unit),
        "attention.out_lin": partial(RowLinear, unit=unit),
        "ffn.lin1": "column",
        "ffn.lin2": "row",
    }


_LLAMA = Family("embed_tokens", ("embed_tokens",), "layers", is_decoder=True)
_BERT = Family("embeddings.word_embeddings", ("embeddings",), "encoder.layer", _bert)
FAMILIES = MappingProxyType(
    {
        **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
        "phi3": _LLAMA._replace(block=_phi3, fit=_fit_phi3),
        "gpt2": Family("wte", ("wte", "wpe", "drop"), "h", _gpt2, _fit_gpt2, True),
        **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
        "distilbert": _BERT._replace(layers="transformer.layer", block=_distilbert),
    }
)


def family_of(model: Any) -> Family | None:
    """Return what raypar itself knows of a model's architecture, or None."""
    return FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))


def is_transformers(model: Any) -> bool:
    return is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def base_prefix(model: Any) -> str:
    """The path from a model to its base model, with a dot at the end; empty if it is that itself."""
    return "" if model.base_model is model else f"{model.base_model_prefix}."


def is_causal(model: Any) -> bool:
    """Whether it is a decoder whose logits are its output head on its base model's last hidden state."""
    family = family_of(model)
    return family is not None and family.is_decoder and hasattr(model, "lm_head")


def generates(model: Any) -> bool:
    """Whether it is a causal language model of any family."""
    if family_of(model) or not is_transformers(model):
        return is_causal(model)
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def plan_for(model: Any, family: Family) -> Plan:
    """Make a whole model's plan from its family's plan for one layer."""
    assert family.block is not None
    prefix = base_prefix(model)
    head = model.get_output_embeddings()
    first = model.base_model.get_submodule(family.layers)[0]
    return {
        prefix + family.words: "vocab",
        **{f"{prefix}{family.layers}.*.{path}": style for path, style in family.block(first).items()},
        **{name: "vocab" for name, module in model.named_modules() if module is head},
    }
