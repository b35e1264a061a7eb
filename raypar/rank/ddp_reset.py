"""Making DDP and FSDP2 models usable again after a call was cut short in the middle of an iteration."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raypar.patches import torch_internals


class DdpReset:
    """Resets the DDP and FSDP2 models of this process after a failed call.

    Ranks stop at different points, so all of them reset every such model, to come out alike. The reset waits for the
    model's next forward pass. A backward pass may still be due from a call that succeeded.
    """

    def __init__(self) -> None:
        self._ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._due: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.hook = nn.modules.module.register_module_module_registration_hook(self._notice)

    def after_failure(self) -> None:
        """Have every such model reset before its next forward pass."""
        for model in self._ddp:
            self._before_next_forward(model, _reset_ddp)
        for model in torch_internals.fsdp_roots():
            in_backward = model._get_fsdp_state()._state_ctx.post_backward_final_callback_queued
            for group in _fsdp_groups(model):
                if in_backward and model not in self._due:
                    _drop_unreduced_gradients(group)
                group._to_sharded()  # At once, so that `parameters()` is the same on every rank.
            self._before_next_forward(model, _reset_fsdp)

    def _notice(self, parent: nn.Module, name: str, child: Any) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._ddp.add(parent)

    def _before_next_forward(self, model: nn.Module, reset: Any) -> None:
        def hook(module: nn.Module, args: Any) -> None:
            handle.remove()
            self._due.discard(module)
            reset(module)

        if model not in self._due:
            self._due.add(model)
            handle = model.register_forward_pre_hook(hook, prepend=True)


def _reset_ddp(model: Any) -> None:
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


def _reset_fsdp(model: Any) -> None:
    groups = list(_fsdp_groups(model))
    root = model._get_fsdp_state()
    for group in groups:
        group._all_gather_result = None  # Torch's reset would wait for it, and it was aborted.
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    # Torch 2.11 has no reset.
    for holder in (*groups, *root._state_ctx.all_states):
        holder._training_state = type(holder._training_state).IDLE
    for group in groups:
        group._post_forward_indices.clear()
        group._partial_reduce_output = group._all_reduce_state = None
    root._comm_ctx.all_gather_state = root._comm_ctx.reduce_scatter_state = None
    root._comm_ctx.post_forward_order.clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False


def _drop_unreduced_gradients(group: Any) -> None:
    """Free the whole gradients of a backward pass that was cut short.

    `zero_grad` reaches only the sharded gradients. These would be added to the next step's.
    """
    for parameter in group.fsdp_params:
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None


def _fsdp_groups(root: Any) -> Iterator[Any]:
    for state in root._get_fsdp_state()._state_ctx.all_states:
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from filter(None, groups)
