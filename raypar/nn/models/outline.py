"""Finding a model's layers, and what runs before and after them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from raypar.nn.layers.linear import VocabEmbedding
from raypar.nn.models.families import base_prefix, family_of, is_transformers


class Outline(NamedTuple):
    """Where a model's layers are, and which modules run before them.

    Paths of modules. Those with parameters that are not listed run after the layers.
    """

    layers: str
    before: tuple[str, ...] = ()
    either: tuple[str, ...] = ()  # They may run before the layers or after, so the first and last stage both keep them.
    is_guessed: bool = False


def outline_of(model: Any) -> Outline | None:
    """Return a model's outline: its family's, or else a guess from its largest `ModuleList`. None if it has no layers."""
    if (family := family_of(model)) is not None:
        return Outline(base_prefix(model) + family.layers, tuple(base_prefix(model) + name for name in family.before))
    if isinstance(model, nn.Sequential):
        return Outline("")
    if is_transformers(model) and model.config.is_encoder_decoder:
        return None
    lists = {
        path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList) and len(module)
    }
    if not lists:
        return None
    layers = max(lists, key=lambda path: len(list(lists[path].parameters())))
    order = [path for path, _ in model.named_modules(remove_duplicate=False)]
    others = outside(model, [layers])
    before = [path for path in others if isinstance(model.get_submodule(path), nn.Embedding | VocabEmbedding)]
    either = [path for path in others if path not in before and order.index(path) < order.index(layers)]
    return Outline(layers, tuple(before), tuple(either), is_guessed=True)


def outside(module: nn.Module, known: list[str], prefix: str = "") -> list[str]:
    """The largest modules with parameters that neither are nor contain any of `known`."""
    found = []
    for name, child in module._modules.items():
        if child is not None and (path := prefix + name) not in known:
            if any(other.startswith(f"{path}.") for other in known):
                found += outside(child, known, f"{path}.")
            elif next(child.parameters(), None) is not None:
                found.append(path)
    return found
