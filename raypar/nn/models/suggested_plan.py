"""A plan for a model that has none, which is exact whatever the model's code computes."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from raypar.nn.models.transformers_plans import is_linear
from raypar.nn.shards.inventory import slots_by_tensor

_READS = frozenset(("weight", "bias", "in_features", "out_features", "num_embeddings"))


def how_to_plan(model: nn.Module, tp: int) -> str:
    """Write the message for a model that has no plan, with one that the user can paste."""
    return (
        f"raypar has no plan for a {type(model).__name__}; nor has transformers. This one is exact:\n"
        f"    tensor_parallel(model, {gathering_plan(model, tp)})\n"
        "It gathers each layer's output. Layers in pairs of 'column' and 'row' send less: see the manual's page on models."
    )


def gathering_plan(model: nn.Module, tp: int) -> dict[str, str]:
    """Plan each linear layer by itself, but for those that are tied, and those whose weights other modules may read."""
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    tied = {module for places in slots_by_tensor(model).values() if len(places) > 1 for _, module, _ in places}
    chosen = [
        path
        for path, layer in modules.items()
        if path and is_linear(layer) and "weight" in layer._parameters and layer not in tied
        if layer.out_features >= tp and not _may_be_read(path, modules)
    ]
    plan: dict[str, str] = {}
    for pattern in dict.fromkeys(map(_with_wildcards, chosen)):
        matched = [path for path in fnmatch.filter(modules, pattern) if path.count(".") == pattern.count(".")]
        plan |= dict.fromkeys([pattern] if set(chosen) >= set(matched) else filter(chosen.count, matched), "gather")
    return plan


def _with_wildcards(path: str) -> str:
    return ".".join("*" if word.isdigit() else word for word in path.split("."))


def _may_be_read(path: str, modules: dict[str, nn.Module]) -> bool:
    """Whether a method of a module around it names both this layer, or its list, and one of its attributes."""
    words = path.split(".")
    name = next((word for word in reversed(words) if not word.isdigit()), None)
    for depth in range(len(words)):
        kind = type(modules[".".join(words[:depth])])
        if kind in (nn.TransformerEncoderLayer, nn.TransformerEncoder):  # `direct_reads` has these call their children.
            continue
        for title, method in inspect.getmembers_static(kind, inspect.isfunction):
            names = set(_names_in(inspect.unwrap(method).__code__))
            if "init" not in title and name in names and names & _READS:
                return True
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
