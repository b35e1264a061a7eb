"""The attributes that are one object's state.

Modules, optimizers, tensors and the like that the constructor made are *live*: other things point to them, so they are
restored in place. All else is pickled by value, and refers to the live objects by name.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from raypar.errors import UsageError, did_you_mean
from raypar.rank.marks import Stateful
from raypar.rank.part import without_parts
from raypar.rows.columns import is_a
from raypar.rpc.functions import ATOMS
from raypar.worker.state.pickling import Borrowed, local_part


class Attributes:
    def __init__(self, instance: Any, mark: Stateful, peers: Mapping[str, Attributes]) -> None:
        """`instance` has just been built. `peers` are all the rank's stateful objects, at any time, by key."""
        self._peers = peers
        self.instance = instance
        self.name = type(instance).__name__
        self.names = mark.attributes
        for name in self.names:
            if not hasattr(instance, name):
                raise UsageError(
                    f"{self.name} is marked stateful({name!r}), but its constructor sets no such attribute."
                    f"{did_you_mean(name, dir(instance))} Set it there, if only to None."
                )
        self.live = {path: each for name in self.names for path, each in _live_in(name, getattr(instance, name))}
        self.modules = {path: each for path, each in self.live.items() if isinstance(each, nn.Module)}
        # FSDP swaps a module's parameters during a pass. These are the ones that last.
        self.parameters = {path: dict(each.named_parameters()) for path, each in self.modules.items()}
        known = {each for parameters in self.parameters.values() for each in parameters.values()}
        self.optimizers = {
            path: each
            for path, each in self.live.items()
            if isinstance(each, Optimizer) and known.issuperset(_parameters_of(each))
        }
        self.others = {path: each for path, each in self.live.items() if path not in self.modules | self.optimizers}
        self.shapes = {path: each.shape for path, each in self.others.items() if isinstance(each, Tensor)}
        self._structure = self._read_structure()

    def restructured(self) -> str | None:
        """The path of a module or optimizer that no longer has the parameters that the constructor gave it."""
        now = self._read_structure()
        return next((path for path, before in self._structure.items() if now[path] != before), None)

    def fingerprint(self) -> dict[str, Hashable]:
        """By path, something cheap that most changes alter. A write through `.data` is one that does not."""
        found = {name: _glance(getattr(self.instance, name, None)) for name in self.names}
        for path, each in self.live.items():
            if isinstance(each, nn.Module):
                # DDP overwrites the buffers with the first replica's, in any forward pass.
                buffers = () if isinstance(each, DistributedDataParallel) else _persistent_buffers(each).values()
                found[path] = found.get(path), *map(_glance, (*self.parameters[path].values(), *buffers))
            elif isinstance(each, Optimizer):
                found[path] = found.get(path), *map(_glance, (*each.state.values(), *each.param_groups))
            else:
                found[path] = (
                    found.get(path),
                    _glance(each if isinstance(each, Tensor) else getattr(each, "__dict__", 0)),
                )
        return found

    def references(self) -> dict[Hashable, Any]:
        """What the constructor makes again, by a name that holds in any process."""
        found: dict[Hashable, Any] = {("object", key): each.instance for key, each in self._peers.items()}
        found.update(self.live.items())
        for path, module in self.modules.items():
            found |= {(path, "module", name): each for name, each in module.named_modules() if name}
            for name, each in self.parameters[path].items():
                found[path, "parameter", name] = each
                if hasattr(each, "device_mesh"):
                    found[path, "mesh", name] = each.device_mesh
        return found

    def read_sharded(self) -> dict[str, Any]:
        modules = {path: self._read_module(path) for path in self.modules}
        return modules | {path: _read(each) for path, each in self.optimizers.items()}

    def write_sharded(self, states: Mapping[str, Any]) -> None:
        for path in self.modules:
            self._write_module(path, states[path])
        for path, each in self.optimizers.items():
            _write(each, states[path])

    def read_rest(self) -> dict[str, Any]:
        """By path. The values of the attributes themselves are under "." and their names."""
        values = {f".{name}": getattr(self.instance, name) for name in self.names}
        return values | {path: _read(each) for path, each in self.others.items()}

    def write_rest(self, states: Mapping[str, Any]) -> None:
        for name in self.names:
            if getattr(self.instance, name, states) is not states[f".{name}"]:
                setattr(self.instance, name, states[f".{name}"])
        for path, each in self.others.items():
            _write(each, states[path])

    def make_room(self) -> None:
        """Free what a restore makes anew, so that the device never holds it twice."""
        for parameters in self.parameters.values():
            for each in parameters.values():
                each.grad = None
        for optimizer in self.optimizers.values():
            for holder in (optimizer, getattr(optimizer, "inner", optimizer)):
                holder.state.clear()

    def frozen(self) -> list[Tensor]:
        return [each for named in self.parameters.values() for each in named.values() if not each.requires_grad]

    def growth(self) -> int:
        """The bytes that the first step will add, in Adam's two averages."""
        updaters = (getattr(each, "inner", each) for each in self.optimizers.values())
        unstepped = (each for each in updaters if "betas" in each.defaults and not each.state)
        return 2 * sum(local_part(each).nbytes for updater in unstepped for each in _parameters_of(updater))

    def _read_module(self, path: str) -> tuple[dict[str, Any], dict[str, tuple[Tensor | None, bool]]]:
        state = without_parts(self.modules[path].state_dict())
        named = self.parameters[path]
        weights = {each.untyped_storage() for each in map(local_part, named.values())}
        for name, each in state.items():
            if (
                isinstance(each, Tensor)
                and each.layout is torch.strided
                and local_part(each).untyped_storage() in weights
            ):
                state[name] = Borrowed(each)
        return state, {name: (each.grad, each.requires_grad) for name, each in named.items()}

    def _write_module(self, path: str, saved: Any) -> None:
        state, gradients = saved
        module = self.modules[path]
        for name, buffer in _persistent_buffers(module).items():
            if name in state and state[name].shape != buffer.shape:
                buffer.resize_(state[name].shape)
        module.load_state_dict(state)
        for name, each in self.parameters[path].items():
            each.grad, each.requires_grad = gradients[name]

    def _read_structure(self) -> dict[str, object]:
        found: dict[str, object] = {}
        for path, each in self.live.items():
            if isinstance(each, nn.Module):
                forms = [(parameter.shape, parameter.dtype) for parameter in self.parameters[path].values()]
                found[path] = forms, [name for name, _ in each.named_parameters()]
            elif isinstance(each, Optimizer):
                found[path] = [len(group["params"]) for group in each.param_groups]
        return found


def _live_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    has_state_dict = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    if has_state_dict or isinstance(value, Tensor | torch.Generator):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if type(each) not in ATOMS:
                yield from _live_in(f"{path}[{key!r}]", each)


def _read(live: Any) -> Any:
    if isinstance(live, Tensor):
        return live.detach(), live.grad if live.is_leaf else None
    if isinstance(live, torch.Generator):
        return live.get_state()
    if _is_zero(live):
        return live.optim.state_dict(), [{**group, "params": None} for group in live.param_groups]
    return without_parts(live.state_dict())


def _write(live: Any, saved: Any) -> None:
    if isinstance(live, Tensor):
        data, grad = saved
        if (data.shape, data.dtype) == (live.shape, live.dtype):
            live.detach().copy_(data)
        else:
            live.data = data
        live.grad = grad
    elif isinstance(live, torch.Generator):
        live.set_state(saved)
    elif _is_zero(live):
        live.optim.load_state_dict(saved[0])
        for group, options in zip(live.param_groups, saved[1], strict=True):
            group.update(options, params=group["params"])
    else:
        live.load_state_dict(saved)


def _is_zero(value: Any) -> bool:
    """Its own `state_dict` would gather every rank's share on one."""
    return is_a(value, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def _glance(value: Any, depth: int = 1) -> Hashable:
    if isinstance(value, Tensor):
        grad = value.grad if value.is_leaf else None
        return id(value), 0 if value.is_inference() else value._version, grad is not None and _glance(grad)
    if isinstance(value, dict | list | set):
        items = value.values() if isinstance(value, dict) else value
        return len(value), *(_glance(each, depth - 1) for each in (items if depth and len(value) <= 64 else ()))
    return repr(value) if isinstance(value, float) else value if type(value) in ATOMS else id(value)


def _persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]
