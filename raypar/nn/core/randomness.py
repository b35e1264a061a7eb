"""Seeds, and the states of the default generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


def draw_seed(generator: torch.Generator | None = None) -> int:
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
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]
