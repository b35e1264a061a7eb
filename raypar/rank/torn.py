"""Weights that a failure has left half updated. Whatever would use them refuses, until they have been written again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from raypar.errors import UsageError
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part
from raypar.rank.state import on_leaving

_REMEDY = (
    "Load the weights again, with nn.load or load_state_dict. A class marked @raypar.stateful is rolled back by itself. "
    "To go on with them as they are, call model.load_state_dict(model.state_dict())."
)

_ROLE = "_part_of_nn_optimizer"
_torn: Any = WeakIdKeyDictionary()  # By parameter: its version when it was marked, and the reason.
_spoilt: Any = WeakIdKeyDictionary()  # Gradients that have been filled with NaN.
_refusals: list[RemovableHandle] = []  # Hooks on all modules and optimizers, which exist only while anything is marked.


@dataclass
class _CallUpdates:
    """What the running call has done to weights."""

    updates: int = 0  # Updates of weights that have ended.
    updated: Any = field(default_factory=WeakIdKeyDictionary)  # Their parameters, and those of any that has begun.
    steps: Any = field(default_factory=weakref.WeakKeyDictionary)  # By optimizer that is in its step: `_writes_of` it.


_call = [_CallUpdates()]


@contextlib.contextmanager
def updating(parameters: Iterable[Tensor], what: str) -> Iterator[None]:
    """Count a block as one update of these parameters, and mark them as torn if it raises.

    All ranks must run the block equally often.
    """
    parameters = list(parameters)
    _call[0].updated.update(dict.fromkeys(parameters))
    try:
        yield
    except BaseException:
        mark(parameters, f"{what} was cut short")
        raise
    _call[0].updates += 1


def require_sound(parameters: Iterable[Tensor]) -> None:
    """Raise if any of these parameters is marked as torn, and has not been written since."""
    for parameter in parameters if _torn else ():
        if parameter in _torn:
            version, why = _torn[parameter]
            if _version_of(parameter) == version:
                raise UsageError(f"These weights are torn, since {why}. {_REMEDY}")
            del _torn[parameter]


def spoil(gradients: Iterable[Tensor]) -> None:
    """Fill gradients that a failure has left unfinished with NaN, and have them refused until they are cleared."""
    for grad in gradients:
        _spoilt[grad] = local_part(grad).detach().fill_(torch.nan).shape
        _refuse()


def is_spoilt(grad: Tensor) -> bool:
    if grad in _spoilt and not local_part(grad).isnan().any():
        del _spoilt[grad]
    return grad in _spoilt


def require_sound_gradients(parameters: Iterable[Tensor]) -> None:
    """Raise if the gradient of any of these parameters is spoilt."""
    if _spoilt and any(parameter.grad is not None and is_spoilt(parameter.grad) for parameter in parameters):
        raise UsageError("These gradients are from a step that was cut short. Call zero_grad().")


class UpdateWatch:
    """Follows a launched rank's calls, so that it can mark what a failed one has torn."""

    def __init__(self, is_on_gpu: bool) -> None:
        self._parameters: Any = WeakIdKeyDictionary()
        self._before: list[tuple[weakref.ref[Tensor], int, tuple[int, int]]] = []  # Versions, as the call began.
        self._hooks = [
            register_optimizer_step_pre_hook(torch_internals.disable_dynamo(_before_step)),
            register_optimizer_step_post_hook(torch_internals.disable_dynamo(_after_step)),
        ]
        if is_on_gpu:
            self._hooks.append(nn.modules.module.register_module_parameter_registration_hook(self._notice))

    @property
    def updates(self) -> int:
        return _call[0].updates

    def begin_call(self, is_transaction: bool) -> None:
        """Note the versions of parameters and gradients. A transaction needs none, since it is rolled back."""
        if _call[0].updated or _call[0].updates:
            _call[0] = _CallUpdates()
        watched = self._parameters if self._parameters and not is_transaction else ()
        self._before = [(weakref.ref(tensor), _version_of(tensor), _gradient_of(tensor)) for tensor in watched]

    def after_failure(self, why: str, has_garbage: bool) -> None:
        """Mark the weights that the failed call has torn, and fill its gradients with NaN if they may be garbage.

        `why` says what has torn all the call's updates, if anything. With `has_garbage`, NCCL was aborted in it.
        """
        call = _call[0]
        for optimizer, writes in call.steps.items():
            if _writes_of(optimizer) != writes:
                mark(_parameters_of(optimizer), f"a step of {type(optimizer).__name__} was cut short")
        if why:
            mark(list(call.updated), why)
        for reference, version, gradient in self._before if has_garbage else ():
            if (parameter := reference()) is None:
                continue
            if _version_of(parameter) != version and parameter not in call.updated:
                mark([parameter], "a call wrote to them while its NCCL operations were cut short")
            if (grad := parameter.grad) is not None and _gradient_of(parameter) != gradient and not grad.is_sparse:
                spoil([grad])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _notice(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None:
            self._parameters[parameter] = None


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _call[0].updated.update(dict.fromkeys(_parameters_of(optimizer)))
    if part_of_nn_optimizer(optimizer) is None:  # That uses `updating`, since its step goes on after the inner one's.
        _call[0].steps[optimizer] = _writes_of(optimizer)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _call[0].steps.pop(optimizer, None) is not None:
        _call[0].updates += 1


def part_of_nn_optimizer(optimizer: Optimizer) -> str | None:
    """Return "outer" for what `nn.optimizer` makes, "inner" for the optimizer inside that, and None for any other."""
    return vars(optimizer).get(_ROLE)


def pair_optimizers(outer: Optimizer, inner: Optimizer) -> None:
    """Note that `outer` makes its updates through `inner`."""
    vars(outer)[_ROLE], vars(inner)[_ROLE] = "outer", "inner"


def mark(parameters: Iterable[Tensor], why: str) -> None:
    """Mark parameters as torn. `why` completes "These weights are torn, since"."""
    _torn.update({parameter: (_version_of(parameter), why) for parameter in parameters})
    _refuse()


def unmark(tensors: Iterable[Tensor]) -> None:
    """Clear the marks of tensors that have been written whole, perhaps in a way that their versions do not show."""
    for tensor in tensors:
        _torn.pop(tensor, None)


def _refuse() -> None:
    """Install the hooks that refuse torn weights in forward passes and optimizers' steps."""
    if not _refusals:
        _refusals.append(
            nn.modules.module.register_module_forward_pre_hook(torch_internals.disable_dynamo(_refuse_forward))
        )
        _refusals.append(register_optimizer_step_pre_hook(torch_internals.disable_dynamo(_refuse_step)))


def _refuse_forward(module: nn.Module, args: Any) -> None:
    require_sound(module.parameters(recurse="_orig_mod" in module._modules))
    if not _torn and not _spoilt:
        _forget()


def _refuse_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    require_sound(_parameters_of(optimizer))
    if not any(map(callable, (*args[1:], *kwargs.values()))):  # A closure clears the gradients itself.
        require_sound_gradients(_parameters_of(optimizer))


def _forget() -> None:
    _torn.clear()
    _spoilt.clear()
    while _refusals:
        _refusals.pop().remove()


on_leaving(_forget)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _writes_of(optimizer: Optimizer) -> int:
    """A number that grows with each write to an optimizer's parameters or state."""
    slots = [slot for state in optimizer.state.values() if isinstance(state, dict) for slot in state.values()]
    return sum(_version_of(tensor) for tensor in (*_parameters_of(optimizer), *slots) if isinstance(tensor, Tensor))


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _gradient_of(parameter: Tensor) -> tuple[int, int]:
    return (0, 0) if parameter.grad is None else (parameter.grad._cdata, _version_of(parameter.grad))
