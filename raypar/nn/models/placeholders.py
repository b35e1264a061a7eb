"""What stands in for the modules of other pipeline stages, so that a model's forward pass runs unchanged."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import UsageError

MOST_KEPT = 1 << 16
NOT_HERE = "This rank holds one stage of the model. Run it through nn.pipeline(model) or nn.generate."


class _Weight(NamedTuple):
    """What is known of a tensor that another stage has."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class RemoteModule(nn.Module):
    """Stands in for a module that another stage holds, so that all others keep their names.

    It has the module's plain settings, such as a layer's type of attention, which the model may read.
    """

    def __init__(self, module: nn.Module, is_deep: bool) -> None:
        """`is_deep` has `part` know what is within the module's children too."""
        super().__init__()
        vars(self).update(_settings_of(module))
        self._parts = _parts_of(module, is_deep)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(NOT_HERE)

    def part(self, name: str, like: Tensor) -> Any:
        """Return a child or a weight of the module, for code that looks at shapes, types and devices.

        A weight is all NaN, so that any other use of it shows.
        """
        if name in ("dtype", "device") and name not in self._parts:
            return getattr(like, name)
        if name not in self._parts:
            return getattr(self, name)
        return _made_up(self._parts[name], like)


class Intercepted(nn.Module):
    """Takes a module's place for one pass, and has its calls go to a function. All else is the module's."""

    def __init__(self, module: nn.Module, call: Callable[..., Any], unknown: nn.Parameter | None = None) -> None:
        """`unknown` is a NaN on this rank's device. With it, a part of the model that is elsewhere still has a device."""
        super().__init__()
        self._modules["inner"] = module
        self._parameters["unknown"] = unknown if isinstance(module, RemoteModule) else None
        self._call = call
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_modules" not in vars(self):
            raise AttributeError(name)
        module, unknown = self._modules["inner"], self._parameters["unknown"]
        return getattr(module, name) if unknown is None else module.part(name, unknown)  # type: ignore[union-attr,operator]


def _settings_of(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in (vars(type(module)) | vars(module)).items()
        if isinstance(value, str | int | float) and not name.startswith("_") and name != "gradient_checkpointing"
    }


def _parts_of(module: nn.Module, is_deep: bool) -> dict[str, Any]:
    """Describe a module's config, sizes, weights and children. Small tensors of whole numbers, such as positions, stay."""
    found = {
        name: value
        for name, value in vars(module).items()
        if value is None
        or (
            is_deep and (name == "config" or (isinstance(value, tuple | list) and all(type(at) is int for at in value)))
        )
    }
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and tensor.is_floating_point():
            found[name] = _Weight(tuple(tensor.shape), tensor.dtype)
        elif tensor is None or (is_deep and tensor.numel() <= MOST_KEPT):
            found[name] = tensor
    for name, child in module._modules.items():
        if child is not None and not isinstance(child, nn.ModuleList):
            found[name] = _settings_of(child) | _parts_of(child, True) if is_deep else {}
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _made_up(part: Any, like: Tensor) -> Any:
    if isinstance(part, _Weight):
        return like.detach().to(part.dtype).expand(part.shape)
    if isinstance(part, Tensor):
        return part.to(like.device)
    return (
        SimpleNamespace(**{name: _made_up(inner, like) for name, inner in part.items()})
        if isinstance(part, dict)
        else part
    )
