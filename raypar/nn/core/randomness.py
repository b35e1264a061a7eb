"""Dropout under tensor parallelism: equal where activations are replicated, different where they are sharded.

Both kinds draw from torch's default generators, which is what activation checkpointing saves and restores.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.core import host
from raypar.rank.context import Rank


class Dice:
    def __init__(self, me: Rank) -> None:
        self._me = me
        # The replicated random state, kept while sharded layers use the rank's own.
        self._shared: list[Tensor] | None = None

    def govern(self, module: nn.Module) -> None:
        forward = functools.partial(self._forward, module, module.forward)
        module.forward = functools.update_wrapper(forward, module.forward)

    def enter_sharded(self) -> None:
        if self._shared is None:
            seed = draw_seed()
            generators = default_generators(self._me.device)
            self._shared = [each.get_state() for each in generators]
            for each in generators:
                each.manual_seed(seed + self._me.coords.tp)

    def leave_sharded(self) -> None:
        if self._shared is not None:
            _restore(self._me.device, self._shared)
            self._shared = None

    def _forward(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not module.training:
            return forward(*args, **kwargs)
        # Ranks agree on the seed each time, since a failed call or a rank's own draws can make their states differ.
        with seeded(host.from_first(draw_seed() + self._me.rank, self._me, "tp"), self._me.device):
            try:
                return forward(*args, **kwargs)
            finally:
                self._shared = None


def has_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and ("drop" in name or "drop" in type(module).__name__.lower())
        for module in model.modules()
        for name, value in vars(module).items()
    )


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators for a block, and put them back after it."""
    with same_draws_again(device):
        for each in default_generators(device):
            each.manual_seed(seed)
        yield


@contextlib.contextmanager
def same_draws_again(device: torch.device) -> Iterator[None]:
    """Put the default generators back after a block."""
    states = [each.get_state() for each in default_generators(device)]
    try:
        yield
    finally:
        _restore(device, states)


def default_generators(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def _restore(device: torch.device, states: list[Tensor]) -> None:
    for each, state in zip(default_generators(device), states, strict=True):
        each.set_state(state)
