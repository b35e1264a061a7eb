"""Turning the `base_model_tp_plan` of transformers' configs into a plan of raypar's, whose sizes need not divide.

A block is a module with planned linear layers as children. One that is plain attention or a plain MLP works on this
rank's heads or features alone. In any other, each planned layer is sharded by columns and gathers its output, which is
exact whatever the block computes.
"""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.stacked_experts import StackedExperts, can_shard
from raypar.nn.models.families import is_linear
from raypar.nn.shards.inventory import class_of
from raypar.rank.state import current

_NORM = "replicated_with_grad_allreduce"
_PROJECTIONS = {"q_proj", "k_proj", "v_proj"}
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")
GATHERED = partial(ColumnLinear, gather=True)


def published_plan(model: Any, tp: int) -> dict[str, Any]:
    """Return the plan that transformers has for a model, by paths from `model`. It is empty if there is none."""
    if not (styles := getattr(model.config, "base_model_tp_plan", None)):
        return {}
    paths = {module: path for path, module in model.named_modules()}
    blocks: defaultdict[nn.Module, dict[str, str]] = defaultdict(dict)
    for path, module in _base_of(model).named_modules():
        for name, _ in module.named_children():
            own = f"{path}.{name}".lstrip(".")
            for pattern, style in styles.items():
                if pattern.count(".") == own.count(".") and fnmatch.fnmatchcase(own, pattern):
                    blocks[module][name] = style
    plan: dict[str, Any] = {}
    for block, planned in blocks.items():
        chosen = _attention(block, planned, tp) or _mlp(block, planned, tp) or _gathered(block, planned, tp)
        plan |= {f"{paths[block]}.{name}".lstrip("."): style for name, style in chosen.items()}
    return plan


def experts_plan(model: nn.Module) -> dict[str, Any]:
    """Return the plan for a model's stacked experts. It is empty if the layout leaves them whole."""
    layout = current().layout
    is_spread = layout.ep * layout._size("etp") > 1
    return {path: StackedExperts for path, module in model.named_modules() if is_spread and can_shard(module)}


def is_transformers_own(model: nn.Module) -> bool:
    """Whether the model's code is part of transformers. `make test-models` tries these, and no remote code."""
    return class_of(model).__module__.startswith("transformers.models.")


def logits_are_elementwise(model: Any) -> bool:
    """Whether the model only scales or caps its head's outputs, so that it can do so on a part of the vocabulary."""
    config = model.config.get_text_config()
    return is_transformers_own(model) and bool(config.base_model_tp_plan) and not hasattr(config, "unpadded_vocab_size")


def keeps_documents_apart(model: Any) -> bool:
    """Whether tokens meet only in attention whose mask follows `position_ids`, and in no state or convolution."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    is_tried = is_transformers_own(model) and bool(config.base_model_tp_plan)
    return is_tried and kinds <= {"full_attention", "sliding_attention"}


def fit_heads(model: nn.Module) -> None:
    """Tell each attention whose heads are shared out how many query heads a key-value head serves on this rank."""
    blocks: Iterable[Any] = model.modules()
    for block in blocks:
        query, key = (block._modules.get(name) for name in ("q_proj", "k_proj"))
        is_by_heads = all(isinstance(layer, ColumnLinear) and not layer.gather for layer in (query, key))
        if is_by_heads and hasattr(block, "num_key_value_groups"):
            block.num_key_value_groups = query.units[0] // key.units[0]


def _base_of(model: Any) -> nn.Module:
    """Return the module from which a plan's paths start. Llama 4's `base_model_prefix` names no child."""
    base: nn.Module = model.base_model if model.base_model is not model else getattr(model, "model", model)
    return base


def _attention(block: Any, planned: Mapping[str, str], tp: int) -> dict[str, Any] | None:
    """Plan a block by heads, if it is plain attention with enough of them."""
    columns, rows, norms = (_with_style(planned, style) for style in ("colwise", "rowwise", _NORM))
    if columns != _PROJECTIONS or len(rows) != 1 or not _is_all_planned(block, columns | rows, norms):
        return None
    unit = getattr(block, "head_dim", 0)
    # A block that counts its heads itself would not follow a rank's own number.
    if (
        not unit
        or not hasattr(block, "num_key_value_groups")
        or any(hasattr(block, attribute) for attribute in _HEAD_COUNTS)
    ):
        return None
    query, key, value, out = (
        block.get_submodule(projection).weight.shape for projection in ("q_proj", "k_proj", "v_proj", *rows)
    )
    heads = out[1] // unit
    is_by_head = all(
        parameter.shape == (unit,) for name in norms for parameter in block.get_submodule(name).parameters()
    )
    if query[0] != out[1] or key[0] != value[0] or heads < tp or not is_by_head:
        return None
    plan: dict[str, Any] = dict.fromkeys(columns, partial(ColumnLinear, unit=unit, heads=heads))
    return plan | dict.fromkeys(rows, partial(RowLinear, unit=unit)) | dict.fromkeys(norms, "shared")


def _mlp(block: Any, planned: Mapping[str, str], tp: int) -> dict[str, Any] | None:
    """Plan a block by features, if it is a plain MLP."""
    columns, rows = (_with_style(planned, style) for style in ("colwise", "rowwise"))
    if len(rows) != 1 or not 1 <= len(columns) <= 2 or not _is_all_planned(block, columns | rows, set()):
        return None
    width = block.get_submodule(*rows).in_features
    if {block.get_submodule(column).out_features for column in columns} != {width} or width < tp:
        return None
    if getattr(block, "activation_sparsity", 0):  # Gemma 3n's keeps only the largest of all its features.
        return None
    return dict.fromkeys(columns, "column") | dict.fromkeys(rows, "row")


def _gathered(block: nn.Module, planned: Mapping[str, str], tp: int) -> dict[str, Any]:
    """Plan each of a block's linear layers by itself, with its output gathered."""
    layers = {name: block.get_submodule(name) for name in planned}
    return {name: GATHERED for name, layer in layers.items() if _is_torchs(layer) and len(layer.weight) >= tp}  # type: ignore[arg-type]


def _with_style(planned: Mapping[str, str], style: str) -> set[str]:
    return {name for name, planned_style in planned.items() if planned_style == style}


def _is_all_planned(block: nn.Module, linears: set[str], norms: set[str]) -> bool:
    """Whether the block has no weights but those of these plain linear layers and norms."""
    owners = {name.partition(".")[0] for name, _ in (*block.named_parameters(), *block.named_buffers())}
    return owners <= linears | norms and all(_is_torchs(block.get_submodule(linear)) for linear in linears)


def _is_torchs(module: nn.Module) -> bool:
    return is_linear(module) and isinstance(module, nn.Linear)
