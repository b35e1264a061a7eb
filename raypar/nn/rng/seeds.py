"""Seeds, and the states of the default generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from raypar.patches.torch_internals import TorchDispatchMode

_NOISES = "rand", "rand_like", "randn", "randn_like", "uniform_", "normal", "normal_", "exponential_"


class ConstantDraws(TorchDispatchMode):
    """In this block all noise is `level`, and dropout keeps everything. So a shard draws what its whole would."""

    def __init__(self, level: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._level = level

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "native_dropout":
            return func(args[0], 0.0, False)
        if name.startswith("_scaled_dot_product"):  # A GPU's fused attention drops out within its kernel.
            args = [
                0.0 if given.name == "dropout_p" else arg
                for given, arg in zip(func._schema.arguments, args, strict=False)
            ]
        result = func(*args, **(kwargs or {}))
        if name in _NOISES or name in ("bernoulli", "bernoulli_"):
            result.fill_(self._level if name in _NOISES else 1)
        return result


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed from a generator; by default from torch's on the CPU."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators for a block, and put them back after it."""
    with same_draws_again(device):
        for generator in default_generators(device):
            generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def same_draws_again(device: torch.device) -> Iterator[None]:
    """Put the default generators back after a block."""
    states = {generator: generator.get_state() for generator in default_generators(device)}
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's default generator for the CPU, and for `device` if that is a GPU."""
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]
