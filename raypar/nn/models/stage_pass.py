"""One forward pass through one chunk of a model's layers.

Every stage runs the model's own `forward` from its start. A call that an earlier chunk has made is not made again: its
output comes from that chunk's record. The record has the values only of the outputs that are still needed, and the shapes
of the others, which are NaN here, so that any use of them shows. The pass ends when the next chunk's first layer is called.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives.pipeline_p2p import Activations
from raypar.nn.models.outline import STASHED, CallKey, Outline
from raypar.nn.models.placeholders import Intercepted, InterceptedDraws, RemoteModule
from raypar.nn.models.trial_model import stashes_in, tensors_in
from raypar.nn.rng.tp_rng import outside_graphs
from raypar.patches.torch_internals import pytree

OUT_OF_ORDER = (
    "its stages do not call the same modules, each layer once and in order. If it has a layerdrop, set that to 0"
)
_FILLED = ("the containers that layers fill", 0)
_BY_LAYER = ("hidden_states", "attentions")  # A tower's, which only the modules right after it read.


class StageEnded(Exception):
    """Carries a chunk's `Activations` out of the forward pass."""


class CannotCut(Exception):
    """Says what the model has done that stages cannot follow."""


@dataclasses.dataclass(frozen=True)
class _TensorSlot:
    """A tensor in a record."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    index: int | None  # Among the activations, if it is sent.


class _Unsent:
    """In a record, takes the place of an object that cannot pass between stages."""


class StagePass:
    """Replays the earlier chunks' calls, and records this one's."""

    def __init__(
        self, outline: Outline, own: range, earlier: Activations | None, unknown: nn.Parameter, is_users: bool
    ) -> None:
        """The layers of a model that `is_users` are searched for tensors that they keep on their modules."""
        self._is_users = is_users
        self._has_gradients = torch.is_grad_enabled()
        self._is_over = False
        self._is_inside = False  # A module's call.
        self._outline = outline
        self._own = own
        self._unknown = unknown
        self._is_last = own.stop == len(outline.layers)
        self._tensors = list(earlier.tensors) if earlier else []
        self._records: dict[CallKey, Any] = pickle.loads(earlier.note) if earlier else {}
        self._filled = self._records.pop(_FILLED, {})
        self.replayed = tuple(self._records)
        self._counts: Counter[str] = Counter()
        self._nans: dict[_TensorSlot, Tensor] = {}
        self._lengths: dict[int | str, int] | None = None  # Of the containers among the first layer's arguments.

    @contextlib.contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        """In this block the model's modules are intercepted. The last chunk records nothing."""
        layers, own, replayed = self._outline.layers, self._own, {path for path, _ in self.replayed}
        needed = (
            path
            for path in self._outline.places
            if path in replayed or isinstance(model.get_submodule(path), RemoteModule)
        )
        calls: dict[str, Callable[..., Any]] = dict.fromkeys(
            needed if self._is_last else self._outline.places, self._call
        )
        calls |= dict.fromkeys(layers[: own.start], self._replay_layer)
        calls |= dict.fromkeys(
            layers[own.start : own.start + 1 if self._is_last and not self._is_users else own.stop], self._call_layer
        )
        calls |= dict.fromkeys(layers[own.stop :], self._end)
        originals = []
        try:
            for path, call in calls.items():
                parent, _, key = path.rpartition(".")
                originals.append((table := model.get_submodule(parent)._modules, key, module := table[key]))
                table[key] = Intercepted(module, functools.partial(call, path, module), self._unknown)  # type: ignore[arg-type]
            with InterceptedDraws(self._draw) if self._outline.draws else contextlib.nullcontext():
                yield
        finally:
            self._is_over = True
            for table, key, module in originals:
                table[key] = module

    def require_all_replayed(self) -> None:
        """Raise if the model has left out a call that an earlier chunk made, or this chunk's first layer."""
        if self._lengths is None or any(self._counts[path] <= before for path, before in self.replayed):
            raise CannotCut(OUT_OF_ORDER)

    def _call(self, path: str, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_over:  # Activation checkpointing runs it again.
            return module(*args, **kwargs)
        call = outside_graphs(self._next)(path)
        if call in self._records:
            return outside_graphs(self._restored)(self._records[call])
        self._is_inside = True
        output = module(*args, **kwargs)
        self._is_inside = False
        if not self._is_last:
            outside_graphs(self._record)(call, output)
        return output

    def _draw(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Noise that the model draws between its modules may be used on several stages, as a diffusion's is."""
        return function(*args, **kwargs) if self._is_inside else self._call(name, function, *args, **kwargs)

    def _replay_layer(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (path, self._counts[path]) not in self._records:
            raise CannotCut(OUT_OF_ORDER)
        return self._call(path, module)

    def _call_layer(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._lengths is None:
            outside_graphs(self._enter)(_containers(args, kwargs))
        if (
            self._has_gradients
            and not torch.is_grad_enabled()
            and any(tensor.requires_grad for tensor in tensors_in(args))
        ):
            raise CannotCut(
                "its layers run without gradients, as under a reentrant checkpoint. Pass use_reentrant=False"
            )
        output = self._call(path, module, *args, **kwargs)
        if self._is_users and not self._is_over:
            outside_graphs(_guard_stashes)(module)
        return output

    def _end(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise StageEnded(outside_graphs(self._activations)(_containers(args, kwargs)))

    def _next(self, path: str) -> CallKey:
        self._counts[path] += 1
        return path, self._counts[path] - 1

    def _enter(self, containers: Mapping[int | str, Any]) -> None:
        """Put back what the earlier layers have left for the later ones in a list or a dict, such as shared keys."""
        self._lengths = {name: len(container) for name, container in containers.items()}
        for name, contents in self._filled.items():
            if isinstance(container := containers[name], list):
                container[:] = self._restored(contents)
            else:
                container.update(self._restored(contents))

    def _record(self, call: CallKey, output: Any) -> None:
        is_needed = self._outline.last_use(call) >= self._own.stop
        by_layer = [output.get(name) for name in _BY_LAYER] if isinstance(output, Mapping) else []
        unneeded = {id(tensor) for tensor in tensors_in(by_layer)} - {id(tensor) for tensor in tensors_in(output)[:1]}
        self._records[call] = self._described(output, lambda tensor: is_needed and id(tensor) not in unneeded)

    def _described(self, value: Any, is_needed: Any) -> Any:
        """Return a value with slots for its tensors. It keeps copies, since the model may go on to change them in place."""

        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, int | float | str | torch.Size | None) else _Unsent()
            if leaf.is_floating_point() and not is_needed(leaf):  # Whole numbers have no NaN, and so always go along.
                return _TensorSlot(tuple(leaf.shape), leaf.dtype, None)
            self._tensors.append(leaf.clone())
            return _TensorSlot(tuple(leaf.shape), leaf.dtype, len(self._tensors) - 1)

        return pytree.tree_map_only(object, describe, value)

    def _restored(self, record: Any) -> Any:
        def restore(slot: _TensorSlot) -> Tensor:
            if slot.index is not None:
                return self._tensors[slot.index].clone()
            if slot not in self._nans:
                self._nans[slot] = self._unknown.new_full(slot.shape, torch.nan, dtype=slot.dtype)
            return self._nans[slot]

        return pytree.tree_map_only(_TensorSlot, restore, record)

    def _activations(self, containers: Mapping[int | str, Any]) -> Activations:
        """Return all records, with the tensors that the later chunks need."""
        self.require_all_replayed()
        assert self._lengths is not None
        filled = {
            name: list(container) if isinstance(container, list) else dict(container)
            for name, container in containers.items()
            if len(container) > self._lengths.get(name, len(container))
        }
        records = self._records | {_FILLED: self._described(filled, lambda _: True)}
        sent: list[Tensor] = []

        def renumber(is_needed: bool, slot: _TensorSlot) -> _TensorSlot:
            if slot.index is None or (slot.dtype.is_floating_point and not is_needed):
                return dataclasses.replace(slot, index=None)
            sent.append(self._tensors[slot.index])
            return dataclasses.replace(slot, index=len(sent) - 1)

        for call, record in records.items():
            is_needed = self._outline.last_use(call) >= self._own.stop
            records[call] = pytree.tree_map_only(_TensorSlot, functools.partial(renumber, is_needed), record)
        return Activations(sent, pickle.dumps(records))


def _guard_stashes(layer: nn.Module) -> None:
    """Have a backward pass refuse what a layer has kept on a module, since a loss could sum only this stage's."""

    def refuse(name: str, grad: Tensor) -> None:
        raise UsageError(f"This model cannot be cut into stages: {STASHED.format(name)}, or use a layout with pp=1.")

    for module, name in stashes_in(layer):
        setattr(module, name, view := (kept := getattr(module, name)).view_as(kept))
        view.register_hook(functools.partial(refuse, name))


def _containers(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {name: value for name, value in named if isinstance(value, list | MutableMapping)}
