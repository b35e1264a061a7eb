"""Catching a module that computes with a sharded child's weight, and so skips that child's collectives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raypar.errors import UsageError
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.shards.info import shards_of
from raypar.patches.torch_internals import pytree

# These take only a tensor's type and device, or compute nothing.
_HARMLESS = ("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "to", "type_as", "__deepcopy__")


def watch(model: nn.Module) -> None:
    """Watch the model's first forward pass in each mode: training or not, and with gradients or without."""
    model.forward = functools.update_wrapper(functools.partial(_forward, model, model.forward, set()), model.forward)
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.register_forward_pre_hook(_nothing)  # With a hook, it calls its children in evaluation too.
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def _nothing(module: nn.Module, args: Any) -> None:
    pass


def _forward(
    model: nn.Module, forward: Callable[..., Any], passed: set[tuple[bool, bool]], /, *args: Any, **kwargs: Any
) -> Any:
    modes = model.training, torch.is_grad_enabled()
    if torch.compiler.is_compiling() or modes in passed:
        return forward(*args, **kwargs)
    with _Reads(model):
        output = forward(*args, **kwargs)
    passed.add(modes)
    return output


class _Reads(TorchFunctionMode):
    """Raises if a sharded weight is used outside the layer that holds it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        layers = [(path, module) for path, module in model.named_modules() if isinstance(module, ShardedLayer)]
        self._names = {
            id(getattr(layer, name)): f"{path}.{name}" for path, layer in layers for name in shards_of(layer)
        }

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # Its guards on each `id` would fail.
            return result
        if isinstance(result, Tensor) and getattr(func, "__name__", "") not in _HARMLESS:
            for leaf in pytree.tree_leaves((args, kwargs)):
                if id(leaf) in self._names and not _is_in_sharded_layer():
                    raise UsageError(
                        f"The model computes with {self._names[id(leaf)]} without calling its module, but this rank "
                        "holds only a part of that. Call the module, or leave it out of the plan."
                    )
        return result


def _is_in_sharded_layer() -> bool:
    """Whether the caller is such a layer, or a compiled graph, in which layers cannot be told apart."""
    frame = inspect.currentframe()
    while frame is not None:
        is_compiled = frame.f_globals.get("__name__", "").startswith(("torch._functorch.", "torch.fx."))
        if is_compiled or isinstance(frame.f_locals.get("self"), ShardedLayer):
            return True
        frame = frame.f_back
    return False
