"""Which tensors of this process are only a part of a model. Parameters are plain tensors, and cannot say so themselves."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.shards.info import shards_of
from raypar.patches.torch_internals import DisableTorchFunction, local_part, pytree
from raypar.rank.partial_tensor import Part, parts_in, without_parts

# By module, the axis along which other ranks hold the rest.
_modules: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]] = weakref.WeakKeyDictionary()
_taken_on_purpose: weakref.WeakSet[nn.Module] = weakref.WeakSet()
SAMPLED = 16  # Elements, by which a copy of a shard is known.


def register(module: nn.Module, axis: str) -> None:
    """Note that other ranks along `axis` hold the rest of this module, and have its `state_dict()` say so."""
    _modules[module] = axis
    if _mark_parts not in module._state_dict_hooks.values():  # A copy has the hooks already.
        module.register_state_dict_post_hook(_mark_parts)
        module.register_load_state_dict_pre_hook(_unmark_parts)


def exist() -> bool:
    """Whether this process holds a part of any model."""
    return bool(_modules)


def local_state_dict(holder: nn.Module | torch.optim.Optimizer) -> dict[str, Any]:
    """The `state_dict()` of a model or an optimizer as plain tensors, which `torch.save` takes.

    It has only this rank's part, so save one file for each rank, and load it on the same rank of the same layout.
    """
    _taken_on_purpose.update(modules_of(getattr(holder, "param_groups", holder)))
    state: dict[str, Any] = without_parts(holder.state_dict())
    return state


def originals_of(tensors: list[Tensor]) -> list[Tensor]:
    """The parameters that are parts, and that these plain tensors are views or copies of, as `.detach().cpu()` makes.

    A stage's tensors are whole, so only its views count. So do none of a module whose `local_state_dict` has been taken.
    """
    views = _memories(tensors)
    by_shape = defaultdict(list)
    taken = _memories([list(_parts(module, _modules[module])) for module in _taken_on_purpose])
    for tensor in tensors:
        if tensor.layout is torch.strided and _memory(tensor) not in taken and not tensor.is_meta:
            by_shape[tensor.shape].append(tensor)
    return [
        part
        for module, axis in list(_modules.items())
        if module not in _taken_on_purpose
        for part in _parts(module, axis)
        if _memory(part) in views
        or (axis == "tp" and any(_start_alike(part, tensor) for tensor in by_shape[part.shape]))
    ]


def _start_alike(part: Tensor, other: Tensor) -> bool:
    """Whether two tensors begin with the same few values, and those are varied enough to mean something."""
    if type(part) not in (Tensor, nn.Parameter) or part.is_meta:
        return False
    first, second = (tensor.detach().reshape(-1)[:SAMPLED].to("cpu", other.dtype).tolist() for tensor in (part, other))
    return len(set(first)) > 3 and first == second  # As lists, since torch cannot sort or compare float8.


def marked_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict()`, with the state of parameters that are parts marked as parts."""
    if not (axes := set(modules_of(optimizer.param_groups).values())):
        return state_dict
    state = pytree.tree_map_only(
        Tensor, lambda slot: _marked(slot, min(axes)) if slot.ndim else slot, state_dict["state"]
    )
    return {**state_dict, "state": state}


def register_state(optimizer: torch.optim.Optimizer, axes: set[str]) -> None:
    """Note that an optimizer's state is cut along these axes."""
    _optimizers[optimizer] = axes


def axes_of(value: Any) -> set[str]:
    """The axes over which anything in `value` is cut: a module, a weight, its gradient or state, or a container."""
    given = _memories(value)
    by_state = (
        axes for optimizer, axes in list(_optimizers.items()) if given & _memories(list(optimizer.state.values()))
    )
    return set(modules_of(value).values()).union(*by_state, (part.axis for part in parts_in(value)))


def modules_of(value: Any) -> dict[nn.Module, str]:
    """The modules whose parts are in `value`, each with its axis."""
    given = _memories(value)
    return {module: axis for module, axis in list(_modules.items()) if given & _memories(list(_parts(module, axis)))}


def _mark_parts(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict()` hook that turns the module's shards into `Part` tensors."""
    axis = _modules.get(module, "pp")
    for key in [prefix + name for name in shards_of(module)] if axis == "tp" else list(state):
        if key.startswith(prefix) and key in state:
            state[key] = _marked(state[key], axis)


def _unmark_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict()` hook that turns `Part` tensors back into plain ones."""
    state.update({key: value.plain() for key, value in state.items() if isinstance(value, Part)})


def _marked(value: Any, axis: str) -> Any:
    return Part.of(value, axis) if type(value) is Tensor and value.layout is torch.strided else value


def _parts(module: nn.Module, axis: str) -> Iterator[Tensor]:
    """Yield a module's parameters that are parts, and their gradients."""
    own = [getattr(module, name) for name in shards_of(module)] if axis == "tp" else module.parameters()
    for parameter in own:
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad


def _memories(value: Any) -> set[int | None]:
    """The identities of the storages of all tensors in `value`."""
    with DisableTorchFunction():  # This needs no values, so weights that are `unread` may stay so.
        return {_memory(tensor) for tensor in _tensors(value)} - {None}


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from _tensors(leaf.param_groups)
        elif isinstance(leaf, Tensor):
            yield leaf


def _memory(tensor: Tensor) -> int | None:
    """Identify a tensor's storage.

    Its own identity would not do, since `state_dict()` makes other tensors on the same memory.
    """
    local: Tensor = local_part(tensor)  # FSDP's DTensor.
    return local.untyped_storage()._cdata if local.layout is torch.strided else None
