"""A model's and its optimizer's state, described without reference to the layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import CheckpointError, UsageError
from raypar.nn.core.inventory import inventory

MODEL = "model/"
OPTIMIZER = "optimizer/"


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class State:
    """`held` has the tensors that are shared out, as "model/NAME" and "optimizer/NAME/SLOT". `settings` has the rest."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise UsageError(
                f"Expected a model and its optimizer, not {type(model).__name__} and {type(optimizer).__name__}."
            )
        self._optimizer = optimizer
        self._model = inventory(model)
        self.held = {MODEL + name: each for name, each in self._model.items()}
        names = {each.tensor: name for name, each in self._model.items()}
        groups = optimizer.param_groups if optimizer else []
        if any(parameter not in names for group in groups for parameter in group["params"]):
            raise UsageError("The optimizer has parameters that the model has not. Make it after sharding the model.")
        self._groups = [[names[parameter] for parameter in group["params"]] for group in groups]

    def describe(self) -> dict[str, Any]:
        """Add the optimizer's tensors to `held`, and return each parameter's settings."""
        settings: dict[str, Any] = {}
        optimizer: Any = self._optimizer
        for names, group in zip(self._groups, optimizer.param_groups if optimizer else (), strict=True):
            options = {key: _on_cpu(value) for key, value in group.items() if key not in ("params", "param_names")}
            for name in names:
                held = self._model[name]
                plain = {}
                for slot, value in optimizer.state.get(held.tensor, {}).items():
                    if isinstance(value, Tensor) and value.ndim and value.shape == held.tensor.shape:
                        self.held[f"{OPTIMIZER}{name}/{slot}"] = held._replace(tensor=value)
                    elif isinstance(value, Tensor) and value.ndim and held.shard:
                        raise UsageError(
                            f"The optimizer's {slot!r} for {name} is not elementwise, so it means nothing under "
                            "another layout. Use an optimizer such as AdamW or SGD, or leave it out."
                        )
                    else:
                        plain[slot] = _on_cpu(value)
                settings[name] = {"kind": type(optimizer).__name__, "options": options, "state": plain}
        return settings

    def mismatch(self, forms: Mapping[str, Form], settings: Mapping[str, Any]) -> str | None:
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
                if settings[name]["kind"] != type(self._optimizer).__name__:
                    return f"its optimizer is {settings[name]['kind']}, not {type(self._optimizer).__name__}"
                if repr(settings[name]["options"]) != repr(settings[known[0]]["options"]):
                    return f"its optimizer has other settings for {name} than for {known[0]}, which are one group here"
        return None

    def expect(self, forms: Mapping[str, Form]) -> None:
        """Add to `held` new tensors for the optimizer's state, to be filled and then given to it by `adopt`."""
        trained = {name for names in self._groups for name in names}
        for key, form in forms.items():
            if key.startswith(OPTIMIZER) and (name := _name(key)) in trained:
                held = self._model[name]
                self.held[key] = held._replace(tensor=torch.empty_like(held.tensor, dtype=form.dtype))

    def adopt(self, settings: Mapping[str, Any]) -> None:
        if self._optimizer is None:
            return
        state = {name: dict(settings[name]["state"]) for names in self._groups for name in names if name in settings}
        for key, held in self.held.items():
            if key.startswith(OPTIMIZER):
                state[_name(key)][key.rpartition("/")[2]] = held.tensor
        groups = [
            {**group, **next((settings[name]["options"] for name in names if name in settings), {}), "params": names}
            for names, group in zip(self._groups, self._optimizer.param_groups, strict=True)
        ]
        self._optimizer.load_state_dict({"state": {k: v for k, v in state.items() if v}, "param_groups": groups})


def require_fit(what: str, forms: Mapping[str, Form], answers: Iterable[tuple[str | None, Iterable[str]]]) -> None:
    """Raise alike on all ranks, given each receiver's `mismatch` and keys, unless they take just that state."""
    unused = {key for key in forms if key.startswith(MODEL)}
    for why, keys in answers:
        if why:
            raise CheckpointError(f"{what} does not fit this model: {why}. Nothing has been changed.")
        unused.difference_update(keys)
    if unused:
        first = min(unused).removeprefix(MODEL)
        raise CheckpointError(f"{what} does not fit this model, which has no {first}. Nothing has been changed.")


def _name(key: str) -> str:
    return key.removeprefix(OPTIMIZER).rpartition("/")[0]


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
