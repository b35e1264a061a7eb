"""Many LoRA adapters in one forward pass, each for its own requests' tokens.

At each layer the adapters' matrices are put side by side, whatever their ranks, and a mask between the two products leaves
each token its own adapter's columns. So a step has as many operations for any number of adapters, and sends nothing more.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives import host, mappings
from raypar.nn.inference.lean_layers import adapted
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.shards.info import info_of, rank_of, shards_of
from raypar.nn.shards.inventory import without_wrappers
from raypar.rows.columns import is_a
from raypar.util.attributes import replaced

MERGE_INSTEAD = "Merge the adapter into the model, as nn.export(merge=True) does."

Factors = tuple[Tensor, Tensor]  # [rank, inputs] and [rank, outputs]. LoRA's scale is in the second.


@dataclass(eq=False, frozen=True)
class Adapter:
    """A LoRA adapter, whole and on the host."""

    key: str  # No other adapter has it, nor another version of this one.
    factors: Mapping[str, Factors]  # By the path of a layer.

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each layer's inputs and outputs."""
        return {path: (down.size(1), up.size(1)) for path, (down, up) in self.factors.items()}


class _Stacked(NamedTuple):
    """All adapters' factors for one layer."""

    down: Tensor
    up: Tensor
    ranks: tuple[int, ...]  # Of each adapter, or 0 if it leaves this layer out.


class MultiLoRA:
    """Adds to the outputs of this rank's linear layers what each token's adapter does. It changes no weight."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._device = rank_of(model).device
        self._own_parts: weakref.WeakKeyDictionary[Adapter, dict[str, Factors]] = weakref.WeakKeyDictionary()
        self._banned: dict[tuple[int, ...], Tensor] = {}  # By ranks: the columns that are not a token's own.
        self._skipped: set[nn.Module] = set()
        self.clear()

    @property
    def is_in_use(self) -> bool:
        return bool(self._stacked)

    def clear(self) -> None:
        """Let go of the stacked adapters."""
        self._numbers: dict[Adapter | None, int] = {}
        self._stacked: dict[nn.Module, _Stacked] = {}
        self._columns: dict[tuple[int, ...], Tensor] = {}  # By ranks: whose each column is.

    def prepare(self, adapters: set[Adapter]) -> None:
        """Get ready for a step with these adapters. They are stacked anew if one is missing, or half are unused."""
        if not adapters:
            self.clear()
        elif not adapters <= self._numbers.keys() or 2 * len(adapters) <= len(self._numbers):
            self._stack(sorted(adapters, key=lambda adapter: adapter.key))
        self._skipped.update(self._stacked)

    def number_of(self, adapter: Adapter | None) -> int:
        return self._numbers.get(adapter, -1)

    def select(self, owners: Tensor) -> None:
        """Say whose the next pass's tokens are: each has the number of its adapter."""
        self._banned = {ranks: owners.view(-1, 1) != columns for ranks, columns in self._columns.items()}

    def operands(self, layer: nn.Module) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the last three arguments of `adapted` for a layer, if it has an adapter."""
        if (stacked := self._stacked.get(layer)) is None:
            return None
        self._skipped.discard(layer)
        return stacked.down, stacked.up, self._banned[stacked.ranks]

    @contextlib.contextmanager
    def in_modules(self) -> Iterator[None]:
        """In this block the model's own modules apply the adapters."""
        with contextlib.ExitStack() as stack:
            for layer in self._stacked:
                name = "_product" if isinstance(layer, ColumnLinear | RowLinear) else "forward"
                stack.enter_context(
                    replaced(layer, name, functools.partial(self._through, layer, getattr(layer, name)))
                )
            yield

    @contextlib.contextmanager
    def all_applied(self) -> Iterator[None]:
        """Raise at the end of this block if its passes have gone past a layer that has an adapter."""
        self._skipped.clear()
        yield
        if self._skipped:
            path = next(path for path, layer in _linear_layers(self._model).items() if layer in self._skipped)
            raise UsageError(f"This model does not call {path}, so an adapter there would do nothing. {MERGE_INSTEAD}")

    def _through(self, layer: nn.Module, product: Callable[..., Tensor], input: Tensor, *others: Any) -> Tensor:
        operands = self.operands(layer)
        assert operands is not None
        if input.shape[:-1].numel() != len(operands[2]):
            raise UsageError(f"An adapter is on a layer that does not get one input for each token. {MERGE_INSTEAD}")
        output = product(input, *others)
        return adapted(input.flatten(0, -2), output.flatten(0, -2), *operands).view(output.shape)

    def _stack(self, adapters: Sequence[Adapter]) -> None:
        self.clear()
        layers = _linear_layers(self._model)
        for adapter in adapters:
            if adapter not in self._own_parts:
                here = {path: factors for path, factors in adapter.factors.items() if path in layers}
                self._own_parts[adapter] = {path: self._cut(layers[path], *factors) for path, factors in here.items()}
        parts = [self._own_parts[adapter] for adapter in adapters]
        for path, layer in layers.items():
            if found := [own[path] for own in parts if path in own]:
                down, up = (torch.cat(factors).to(layer.weight.dtype) for factors in zip(*found, strict=True))
                ranks = tuple(len(own[path][0]) if path in own else 0 for own in parts)
                self._stacked[layer] = _Stacked(down, up, ranks)
        for ranks in {stacked.ranks for stacked in self._stacked.values()}:
            columns = [number for number, rank in enumerate(ranks) for _ in range(rank)]
            self._columns[ranks] = host.upload(torch.tensor(columns, device="cpu"), self._device)
        self._numbers = {adapter: number for number, adapter in enumerate(adapters)}

    def _cut(self, layer: Any, down: Tensor, up: Tensor) -> Factors:
        """Return this rank's part of an adapter's factors, on the device."""
        if shard := shards_of(layer).get("weight"):
            columns = dataclasses.replace(shard, dim=1).part_of
            down, up = (columns(down), up) if isinstance(layer, RowLinear) else (down, columns(up))
        return host.upload(down.to(layer.weight.dtype), self._device), host.upload(
            up.to(layer.weight.dtype), self._device
        )


def require_fit(model: Any, shapes: Mapping[str, tuple[int, int]]) -> None:
    """Raise unless the model has linear layers at these paths, with these inputs and outputs. All ranks call it."""
    own = {path: _shape_of(layer) for path, layer in _linear_layers(model).items() if path in shapes}
    found = mappings.merged(own, rank_of(model).host_group("pp"))
    for path, shape in shapes.items():
        if path not in found:
            raise UsageError(
                f"The adapter is for {path}, which is no linear layer of this model, or is its head or an expert. "
                f"Check that it was made for this model. If so: {MERGE_INSTEAD}"
            )
        if tuple(found[path]) != shape:
            raise UsageError(
                f"The adapter was made for another model: its {path} has {shape[0]} inputs and {shape[1]} outputs, "
                f"and this model's has {found[path][0]} and {found[path][1]}."
            )


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return this rank's layers that can take an adapter, by the paths that they have in the plain model."""
    parents = [model.get_output_embeddings(), *(module for module in model.modules() if info_of(module).holds_experts)]
    unfit = {module for parent in parents if parent is not None for module in parent.modules()}
    return {
        without_wrappers(f"{path}.").replace(".base_layer.", ".")[:-1]: module
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear | ColumnLinear | RowLinear) or _is_conv1d(module))
        and module not in unfit
        and ".experts." not in path
    }


def _shape_of(layer: Any) -> tuple[int, int]:
    shard = shards_of(layer).get("weight")
    rows, columns = shard.shape if shard else layer.weight.shape
    return (rows, columns) if _is_conv1d(layer) or getattr(layer, "_transposed", False) else (columns, rows)


def _is_conv1d(module: nn.Module) -> bool:
    return is_a(module, "transformers.pytorch_utils", "Conv1D")
