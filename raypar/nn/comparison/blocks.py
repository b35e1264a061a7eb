"""Cutting a model into blocks: the smallest parts with sharded layers whose inputs are equal on all tp ranks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.models.placeholders import RemoteModule
from raypar.nn.shards.info import shards_of


class ModelBlock(NamedTuple):
    """A part of a model that can be run by itself, sharded or whole."""

    path: str  # That of `module`, to which the names in it are added.
    module: nn.Module
    entry: nn.Module  # The module of the model that gets the block's input. A run of a Sequential's starts with it.
    name: str


def blocks_of(module: nn.Module, path: str = "") -> Iterator[ModelBlock]:
    """Yield the blocks of a model, in the order of its modules."""
    if not any(map(shards_of, module.modules())):
        return
    children = dict(module.named_children())
    if type(module).forward is nn.Sequential.forward:
        yield from _runs(children, path)
    elif shards_of(module) or any(map(_is_open, _without_head(children, path))):
        yield ModelBlock(path, module, module, path)
    else:
        for name, child in children.items():
            yield from blocks_of(child, joined(path, name))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def _runs(children: dict[str, nn.Module], path: str) -> Iterator[ModelBlock]:
    """Cut a Sequential's children into blocks, each from a column layer to its row layer."""
    run: OrderedDict[str, nn.Module] = OrderedDict()
    for name, child in children.items():
        if not run and not _is_open(child):
            yield from blocks_of(child, joined(path, name))
        elif not isinstance(child, RemoteModule):
            run[name] = child
        if run and (_has_rows(child) or name == next(reversed(children))):
            first = next(iter(run))
            yield ModelBlock(path, nn.Sequential(run), run[first], joined(path, first))
            run = OrderedDict()


def _without_head(children: dict[str, nn.Module], path: str) -> list[nn.Module]:
    """Return the children that have parameters, but for an output head at the end.

    A model may end in a column layer, as for `vocab_cross_entropy`. That is a block by itself.
    """
    weighted = [child for child in children.values() if next(child.parameters(), None) is not None]
    has_head = not path and isinstance(weighted[-1], ColumnLinear) and not any(map(_is_open, weighted[:-1]))
    return weighted[:-1] if has_head else weighted


def _is_open(module: nn.Module) -> bool:
    """Whether it takes or gives only this rank's features. So does a list of layers, which cannot be run by itself."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return any(map(_is_open, module.children()))
    return any(isinstance(module, ColumnLinear) and not module.gather for module in module.modules()) != _has_rows(
        module
    )


def _has_rows(module: nn.Module) -> bool:
    return any(isinstance(module, RowLinear) for module in module.modules())
