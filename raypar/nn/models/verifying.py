"""Checking a user's plan on the first input that each block gets, against the same block with whole layers.

A block is the smallest module that has a column layer and a row layer. Two copies of it run, without dropout: one as it
is, and one whose layers gather their weights, one at a time. The row layers' inputs must agree.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import RayparError, UsageError
from raypar.nn.core import host
from raypar.nn.core.inputs import InputCheck
from raypar.nn.core.randomness import same_draws_again
from raypar.nn.core.shards import shards_of
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.shared import has_gradients_summed
from raypar.nn.models.whole import gathered, make_whole, silence
from raypar.rank.context import Rank

_ESCAPE = "If the model's own code sees to this, pass check=False."


def on_first_input(model: nn.Module, me: Rank) -> None:
    blocks = set()
    for path, layer in model.named_modules():
        if isinstance(layer, ColumnLinear) and not layer.gather:
            names = path.split(".")
            outer = (".".join(names[:depth]) for depth in reversed(range(len(names))))
            blocks.add(next((each for each in outer if _has_rows(model.get_submodule(each))), None))
    for path in blocks:
        if path is not None:
            block = model.get_submodule(path)
            block.register_forward_pre_hook(_Check(path, me), with_kwargs=True)


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    due = [each for each in hooks if isinstance(each, _Check) and each._is_due]
    try:
        for each in due:
            each._is_due = False
        yield
    finally:
        for each in due:
            each._is_due = True


def _has_rows(module: nn.Module) -> bool:
    return any(isinstance(each, RowLinear) for each in module.modules())


class _Check:
    def __init__(self, path: str, me: Rank) -> None:
        self._path = path
        self._me = me
        self._is_due = True

    def __deepcopy__(self, memo: dict[int, Any]) -> _Check:
        return copy.copy(self)

    def __call__(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_due:
            return
        for tensor in _tensors_in(args, kwargs)[:1]:
            InputCheck(self._me)(tensor)  # Different inputs would pass for a wrong plan.
        with torch.no_grad(), same_draws_again(self._me.device):
            whole = self._inputs(block, args, kwargs, is_whole=True)
            own = self._inputs(block, args, kwargs, is_whole=False)
        names = [name for name, _ in block.named_modules()]
        wrong = next((name for name in own if name in whole and _is_wrong(block, name, own[name], whole[name])), None)
        if found := max(host.all_sizes(0 if wrong is None else 1 + names.index(wrong), self._me, "tp")):
            raise self._error(block, names[found - 1])
        self._is_due = False

    def _inputs(self, block: nn.Module, args: Any, kwargs: Any, is_whole: bool) -> dict[str, Tensor]:
        """What each module of a copy first gets. Code that cannot be copied, or run whole, is checked as far as it ran."""
        found: dict[str, Tensor] = {}

        def record(name: str, module: nn.Module, given: Any) -> None:
            if given and isinstance(given[0], Tensor):
                found.setdefault(name, given[0])

        with _unless_raypars_error():
            kept: dict[int, Tensor] = {id(each): each for each in block.parameters()}
            kept |= {id(each): each.detach().clone() for each in _tensors_in(args, kwargs)}
            block, args, kwargs = copy.deepcopy((block, args, kwargs), kept)
            if is_whole:
                make_whole(block, gathered)
            for name, module in block.eval().named_modules():
                silence(module)
                if isinstance(module, RowLinear) or next(module.parameters(recurse=False), None) is not None:
                    module.register_forward_pre_hook(functools.partial(record, name))
            block.forward(*args, **kwargs)
        return found

    def _error(self, block: nn.Module, name: str) -> UsageError:
        path = f"{self._path}.{name}".strip(".")
        if not isinstance(block.get_submodule(name), RowLinear):
            return UsageError(
                f"The plan is wrong: {path} works on this rank's features alone, so its gradient would be partial. "
                f"Give it the style 'shared'. {_ESCAPE}"
            )
        return UsageError(
            f"The plan is wrong: {path} gets other values than in the whole model. A column layer that fuses projections "
            "needs parts=, as in functools.partial(raypar.nn.ColumnLinear, parts=3, unit=head_size). Attention needs "
            f"unit=, and nothing between the two layers may mix features. {_ESCAPE}"
        )


def _tensors_in(*values: Any) -> list[Tensor]:
    return [each for each in torch.utils._pytree.tree_leaves(values) if isinstance(each, Tensor)]


@contextlib.contextmanager
def _unless_raypars_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RayparError | torch.OutOfMemoryError) and not isinstance(error, UsageError):
            raise


def _is_wrong(block: nn.Module, name: str, own: Tensor, whole: Tensor) -> bool:
    module = block.get_submodule(name)
    if isinstance(module, RowLinear):
        shard = shards_of(module)["weight"]
        expected = whole[..., slice(*shard.spans[shard.index][0])].float()
        tolerance = 3e-2 if own.itemsize < 4 else 1e-3
        return own.shape != expected.shape or bool((own - expected).norm() > tolerance * expected.norm())
    names = name.split(".")
    is_summed = any(has_gradients_summed(block.get_submodule(".".join(names[:end]))) for end in range(len(names) + 1))
    is_trained = any(each.requires_grad for each in module.parameters(recurse=False))
    return own.shape != whole.shape and is_trained and not is_summed and not shards_of(module)
