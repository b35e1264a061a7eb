"""A model's and its optimizer's state, described without reference to the layout."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from raypar.errors import CheckpointError, UsageError
from raypar.nn.shards.inventory import LocalShard, inventory, unwrapped, without_wrappers
from raypar.nn.training.optimizer import KERNELS, MASTER, SHARE, DistributedOptimizer
from raypar.rows.columns import is_a

MODEL = "model/"
OPTIMIZER = "optimizer/"


class TensorMeta(NamedTuple):
    """The shape and type of a whole tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class ModelState:
    """One rank's part of a model and its optimizer, under the names that they have in the whole.

    `held` has the tensors that are shared out, as "model/NAME" and "optimizer/NAME/SLOT". `describe` returns the rest.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, frozen: bool = True) -> None:
        """Without `frozen`, the parameters that need no gradient are left out."""
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise UsageError(
                f"Expected a model and its optimizer, not {type(model).__name__} and {type(optimizer).__name__}."
            )
        self.module = unwrapped(model)
        self._entries = {without_wrappers(key): entry for key, entry in self.module.state_dict(keep_vars=True).items()}
        self._model = inventory(model)
        self._names = {shard.tensor: name for name, shard in self._model.items()}
        self._known = {name for shard in self._model.values() for name in shard.names}
        self.optimizer = optimizer
        self._optimizer = holder_of_state(optimizer)
        self._groups = self._names_in(self._optimizer)
        if not frozen:
            optimized = set(itertools.chain(*self._groups))
            self._model = {
                name: shard
                for name, shard in self._model.items()
                if shard.tensor.requires_grad or name in optimized or not isinstance(shard.tensor, nn.Parameter)
            }
        self.held = {MODEL + name: shard for name, shard in self._model.items()}

    @property
    def has_optimizer(self) -> bool:
        return self._optimizer is not None

    def keys(self) -> list[str]:
        """List the keys of all that this rank would store."""
        return [*self.held, *(MODEL + name for name in self._with_extra_state())]

    def require_complete(self) -> None:
        """Raise if `state_dict()` has something that would be lost."""
        known = self._known | set(self._with_extra_state())
        for key, value in self._entries.items():
            if key not in known and not (isinstance(value, Tensor) and value in self._names):
                raise UsageError(
                    f"The model's state_dict() has {key}, which is no parameter, buffer or extra state. "
                    "Register it as a buffer, or return it from its module's get_extra_state."
                )
        if (optimizer := self._optimizer) is not None:
            unknown: list[object] = [
                key for key in optimizer.state_dict() if key not in ("state", "param_groups", SHARE)
            ]
            unknown += [key for key in list[object](optimizer.state) if not isinstance(key, Tensor)]
            if unknown:
                raise UsageError(
                    f"{type(optimizer).__name__} has state that belongs to no parameter: {unknown[0]!r}. "
                    "Leave the optimizer out, and pass its state_dict() in extra."
                )

    def extra_states(self) -> dict[str, Any]:
        """Return what each module's `get_extra_state` does, by its key."""
        return {name: _on_cpu(module.get_extra_state()) for name, module in self._with_extra_state().items()}

    def extra_mismatch(self, states: Mapping[str, Any]) -> str | None:
        return next((f"it has no {name}" for name in self._with_extra_state() if name not in states), None)

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for name, module in self._with_extra_state().items():
            if name in states:
                module.set_extra_state(states[name])

    def buffers(self, keys: Iterable[str]) -> dict[str, list[Tensor]]:
        """Return copies of this rank's blocks of these tensors."""
        return {
            key: [block.data.to("cpu", copy=True) for block in self.held[key].blocks()]
            for key in keys
            if key in self.held
        }

    def set_buffers(self, saved: Mapping[str, list[Tensor]]) -> None:
        for key, blocks in saved.items():
            for block, values in zip(self.held[key].blocks(), blocks, strict=True):
                block.data.copy_(values)

    def describe(self, on_cpu: bool = True) -> dict[str, Any]:
        """Add the optimizer's tensors to `held`, and return each parameter's settings."""
        moved = _on_cpu if on_cpu else lambda value: value
        settings: dict[str, Any] = {}
        optimizer: Any = self._optimizer
        for names, group in zip(self._groups, self.optimizer.param_groups if self.optimizer else (), strict=True):
            options = {key: moved(value) for key, value in group.items() if key not in ("params", "param_names")}
            for name in names:
                held = self._optimized(name)
                plain = {}
                for slot, value in optimizer.state.get(self._model[name].tensor, {}).items():
                    if isinstance(value, Tensor) and value.ndim and value.shape == held.tensor.shape:
                        self.held[f"{OPTIMIZER}{name}/{slot}"] = held._replace(tensor=value)
                    elif isinstance(value, Tensor) and value.ndim and (held.shard or held.within):
                        raise UsageError(
                            f"The optimizer's {slot!r} for {name} is not elementwise, so it means nothing under "
                            "another layout. Use an optimizer such as AdamW or SGD, or leave it out."
                        )
                    else:
                        plain[slot] = moved(value)
                settings[name] = {"kind": _kind(optimizer), "options": options, "state": plain}
        return settings

    def mismatch(self, forms: Mapping[str, TensorMeta], settings: Mapping[str, Any]) -> str | None:
        """Why this rank cannot take that state, if it cannot."""
        for name, held in self._model.items():
            if MODEL + name not in forms:
                return f"it has no {name}"
            if forms[MODEL + name].shape != held.shape:
                return f"its {name} is {list(forms[MODEL + name].shape)}, not {list(held.shape)}"
        if self._optimizer is not None and not settings:
            return "it has no optimizer state; leave the optimizer out"
        for names in self._groups:
            known = [name for name in names if name in settings]
            for name in known:
                if settings[name]["kind"] not in (_kind(self._optimizer), _kind(self.optimizer)):
                    return f"its optimizer is {settings[name]['kind']}, not {_kind(self._optimizer)}"
                if _described(settings[name]["options"]) != _described(settings[known[0]]["options"]):
                    return f"its optimizer has other settings for {name} than for {known[0]}, which are one group here"
        return None

    def expect(self, forms: Mapping[str, TensorMeta]) -> None:
        """Add to `held` tensors for the optimizer's state, to be filled and then given to it by `adopt`.

        Those that it has already are used again, since a device need not have room for its state twice.
        """
        optimizer: Any = self._optimizer
        trained = {name for names in self._groups for name in names}
        for key, form in forms.items():
            if key.startswith(OPTIMIZER) and (name := _name(key)) in trained:
                held = self._optimized(name)
                own = optimizer.state.get(self._model[name].tensor, {}).get(key.rpartition("/")[2])
                if not (isinstance(own, Tensor) and (own.shape, own.dtype) == (held.tensor.shape, form.dtype)):
                    own = torch.empty_like(held.tensor, dtype=form.dtype)
                self.held[key] = held._replace(tensor=own)

    @contextlib.contextmanager
    def across_types(self, forms: Mapping[str, TensorMeta]) -> Iterator[dict[str, LocalShard]]:
        """Once `held` is filled: what else to fill, by the source's keys, if its weights have another type than these.

        Its most exact copy of each trained weight goes into the most exact one here. Otherwise a run that goes on in
        another type would lose every update that is too small for bfloat16.
        """
        optimizer: Any = self._optimizer
        wanted: dict[str, LocalShard] = {}
        rounded: list[tuple[Tensor, Tensor]] = []
        for name in itertools.chain(*self._groups):
            weight, key, dtype = self._model[name], f"{OPTIMIZER}{name}/{MASTER}", forms[MODEL + name].dtype
            if dtype == weight.tensor.dtype:
                continue
            if key in forms:
                wanted[key] = weight
                rounded += [(block.data, block.data.to(dtype)) for block in weight.blocks()]
            elif (master := optimizer.state.get(weight.tensor, {}).get(MASTER)) is not None:
                wanted[MODEL + name] = self.held[key] = self._optimized(name)._replace(tensor=master)
        yield wanted
        for data, stored in rounded:  # A weight that was set after the source's last step has left its master behind.
            torch.where(data.to(stored.dtype) == stored, data, stored, out=data)

    def adopt(self, settings: Mapping[str, Any]) -> None:
        """Give the optimizer its settings, and the tensors that `expect` has made, through its own `load_state_dict`."""
        if self._optimizer is None:
            return
        shared = self._optimizer if isinstance(self._optimizer, DistributedOptimizer) else None
        assert self.optimizer is not None
        options: list[dict[str, Any]] = [
            next((settings[name]["options"] for name in names if name in settings), {})
            for names in self._names_in(self.optimizer)
        ]
        groups = [
            {**group, **saved, "params": names}
            for names, saved, group in zip(self._groups, options, self._optimizer.param_groups, strict=True)
        ]
        load = shared.load_slices if shared else self._optimizer.load_state_dict
        load({"state": self._slots(settings), "param_groups": groups})
        if self.optimizer is not self._optimizer:
            for group, saved in zip(self.optimizer.param_groups, options, strict=True):
                group.update(saved)

    def put(self, settings: Mapping[str, Any]) -> None:
        """As `adopt`, but past `load_state_dict`, which would cast the state and replace the groups."""
        assert self.optimizer is not None and self._optimizer is not None
        for names, group in zip(self._names_in(self.optimizer), self.optimizer.param_groups, strict=True):
            for key, value in next((settings[name]["options"] for name in names if name in settings), {}).items():
                if isinstance(own := group.get(key), Tensor) and isinstance(value, Tensor):
                    own.copy_(value)
                elif isinstance(own, Tensor) or isinstance(value, Tensor) or own != value:
                    group[key] = value
        if isinstance(self._optimizer, DistributedOptimizer):
            return self.adopt(settings)
        self._optimizer.state.clear()
        for name, slots in self._slots(settings).items():
            self._optimizer.state[self._model[name].tensor] = slots

    def _slots(self, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The state of each parameter that has any, by its name."""
        state = {name: dict(settings[name]["state"]) for names in self._groups for name in names if name in settings}
        for key, held in self.held.items():
            slot = key.rpartition("/")[2]
            if key.startswith(OPTIMIZER) and (isinstance(self._optimizer, DistributedOptimizer) or slot != MASTER):
                state[_name(key)][slot] = held.tensor
        return {name: slots for name, slots in state.items() if slots}

    def _optimized(self, name: str) -> LocalShard:
        """The part of a parameter that this rank's optimizer has the state of."""
        held = self._model[name]
        return self._optimizer.slice_of(held) if isinstance(self._optimizer, DistributedOptimizer) else held

    def _names_in(self, optimizer: torch.optim.Optimizer | None) -> list[list[str]]:
        groups = optimizer.param_groups if optimizer else []
        if any(parameter not in self._names for group in groups for parameter in group["params"]):
            raise UsageError("The optimizer has parameters that the model has not. Make it after sharding the model.")
        return [[self._names[parameter] for parameter in group["params"]] for group in groups]

    def _with_extra_state(self) -> dict[str, nn.Module]:
        """By their keys in a `state_dict()`."""
        return {
            without_wrappers(f"{path}._extra_state").lstrip("."): module
            for path, module in self.module.named_modules(remove_duplicate=False)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }


def require_fit(what: str, stored: Iterable[str], answers: Iterable[tuple[str | None, Iterable[str]]]) -> None:
    """Raise alike on all ranks, given each receiver's `mismatch` and keys, unless they take just that state."""
    unused = {key for key in stored if key.startswith(MODEL)}
    for why, keys in answers:
        if why:
            raise CheckpointError(f"{what} does not fit this model: {why}. Nothing has been changed.")
        unused.difference_update(keys)
    if unused:
        first = min(unused).removeprefix(MODEL)
        raise CheckpointError(f"{what} does not fit this model, which has no {first}. Nothing has been changed.")


def holder_of_state(optimizer: Any) -> torch.optim.Optimizer | None:
    """Return the optimizer that has the state.

    A ZeroRedundancyOptimizer has the settings, and an optimizer inside it has the state of this rank's share.
    """
    if not is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return cast(torch.optim.Optimizer | None, optimizer)
    if not isinstance(inner := getattr(optimizer, "optim", None), torch.optim.Optimizer):
        raise UsageError("The state of a ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be stored or moved.")
    return inner


def _kind(optimizer: torch.optim.Optimizer | None) -> str:
    """Name the class that makes the updates. Checkpoints store this name."""
    return type(optimizer.inner if isinstance(optimizer, DistributedOptimizer) else optimizer).__name__


def _described(options: Mapping[str, Any]) -> dict[str, str]:
    """Each stage may have chosen another kernel for the same update."""
    return {key: repr(value) for key, value in options.items() if key not in KERNELS}


def _name(key: str) -> str:
    return key.removeprefix(OPTIMIZER).rpartition("/")[0]


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
