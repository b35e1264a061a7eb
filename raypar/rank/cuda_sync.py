"""Waiting for a GPU's collectives at the two places where garbage would last: an optimizer's step, and a reply.

On a GPU the host runs ahead. An abort releases all that is queued, which then works on whatever the collective left.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypar.comm.records import OpRecord
from raypar.patches import torch_internals
from raypar.rank.process import RankProcess
from raypar.rank.state import current_or_none
from raypar.rank.torn import part_of_nn_optimizer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def settle(process: RankProcess) -> None:
    """Wait until the collectives that the GPU's later work follows have truly ended, and raise if any has not."""
    on_main = threading.current_thread() is threading.main_thread()
    _wait(process, lambda record: (record.waited or record.has_future) and not (on_main and record.side_thread))


def settle_call(process: RankProcess) -> None:
    """Wait for all of a call's collectives, so that no later abort can reach them."""
    _wait(process, lambda record: not record.side_thread)


@functools.cache
def guard_optimizers() -> None:
    """From now on every `torch.optim.Optimizer` of this process settles before it changes weights."""
    register_optimizer_step_pre_hook(torch_internals.disable_dynamo(_before_step))


def after_gradients(action: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """For a hook before an optimizer's step: run `action` now, and again whenever the step's closure has run."""

    def following(closure: Callable[[], object]) -> Callable[[], object]:
        def run() -> object:
            loss = closure()
            action()
            return loss

        return run

    action()
    if callable(kwargs.get("closure")):
        kwargs = {**kwargs, "closure": following(kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]):  # The first is the optimizer.
        args = (args[0], following(args[1]), *args[2:])
    return args, kwargs


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    me = current_or_none()
    if me is None or part_of_nn_optimizer(optimizer):  # That one settles by itself, once its replicas have met.
        return args, kwargs
    return after_gradients(functools.partial(settle, me.process), args, kwargs)


def _wait(process: RankProcess, wanted: Callable[[OpRecord], bool]) -> None:
    """Wait for the `wanted` operations on the GPU, and then run the checks that were put off until now."""
    for fabric in process.groups.fabrics:
        fabric.wait_for_device(wanted)
    if process.deferred_checks and not torch.cuda.is_current_stream_capturing():
        checks = list(process.deferred_checks.values())
        process.deferred_checks.clear()
        values = torch.cat([check.values.flatten().double() for check in checks]).cpu()  # In one transfer.
        for check, own in zip(checks, values.split([check.values.numel() for check in checks]), strict=True):
            check.run(own.view(check.values.shape))
