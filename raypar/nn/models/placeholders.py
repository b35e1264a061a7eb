"""What stands in for the modules of other pipeline stages, so that a model's forward pass runs unchanged."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raypar.errors import UsageError

_DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|(normal|bernoulli|multinomial|poisson|uniform|exponential|random)_?")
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

    def __init__(self, parts: dict[str, Any], unknown: Tensor | None = None) -> None:
        """`parts` are from `parts_of`. `unknown` is a NaN on this rank's device, while a pass runs."""
        super().__init__()
        vars(self).update({name: part for name, part in parts.items() if isinstance(part, str | int | float)})
        vars(self).update(_parts=parts, _unknown=unknown)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(NOT_HERE)

    def __getattr__(self, name: str) -> Any:
        """Make a child when it is asked for. During a pass, also a weight, which is all NaN, so that any use of it shows."""
        parts, unknown = vars(self).get("_parts", {}), vars(self).get("_unknown")
        if isinstance(part := parts.get(name), dict):
            return RemoteModule(part, unknown)
        if unknown is None or not (name in parts or name in ("dtype", "device")):
            return super().__getattr__(name)
        if isinstance(part, _Weight):
            return unknown.detach().to(part.dtype).expand(part.shape)
        return (
            getattr(unknown, name)
            if name not in parts
            else part.to(unknown.device)
            if isinstance(part, Tensor)
            else part
        )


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
        return getattr(module if unknown is None else RemoteModule(vars(module)["_parts"], unknown), name)


class InterceptedDraws(TorchFunctionMode):
    """Has torch's random functions go to `call(name, function, ...)`, so that all stages can get the same noise."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _DRAWS.fullmatch(name := getattr(func, "__name__", "")):
            return func(*args, **(kwargs or {}))
        drawn = self._call(f"torch.{name}", func, *args, **(kwargs or {}))
        return args[0].copy_(drawn) if name.endswith("_") and drawn is not args[0] else drawn


def parts_of(module: nn.Module, is_deep: bool) -> dict[str, Any]:
    """Describe a module's settings; and if `is_deep` its config, sizes, weights and children too.

    Small tensors of whole numbers, such as positions, stay as they are.
    """
    attributes = vars(type(module)) | vars(module)
    found: dict[str, Any] = {name: value for name, value in attributes.items() if isinstance(value, str | int | float)}
    if is_deep:
        found |= {name: value for name, value in vars(module).items() if name == "config" or _is_size(value)}
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and tensor.is_floating_point():
                found[name] = _Weight(tuple(tensor.shape), tensor.dtype)
            elif tensor is None or tensor.numel() <= MOST_KEPT:
                found[name] = tensor
        children = (pair for pair in module.named_children() if not isinstance(pair[1], nn.ModuleList))
        found |= {name: parts_of(child, True) for name, child in children}
    return {
        name: value for name, value in found.items() if not name.startswith("_") and name != "gradient_checkpointing"
    }


def _is_size(value: Any) -> bool:
    return value is None or (isinstance(value, tuple | list) and all(type(item) is int for item in value))
