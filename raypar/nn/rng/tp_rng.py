"""Random draws under tensor parallelism: equal where activations are replicated, different where they are sharded.

The ranks of a tp group keep their default generators in one state, so any code draws alike on all of them. A sharded
model's forward pass runs on a fork of torch's, which is seeded anew at each column layer and at each row layer. Where
a rank stands is written in the fork's seed, so activation checkpointing, which restores that, repeats every draw.
"""

from __future__ import annotations

import functools
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raypar.ipc.tensors import bytes_of
from raypar.nn.collectives import host, mappings
from raypar.nn.rng import generators
from raypar.nn.rng.seeds import default_generators, draw_seed
from raypar.rank.context import Rank

# A fork's seed has one of these above its 32 random bits.
_REPLICATED = 0x5241_5950
_SHARDED = 0x5241_5951
_BITS = 32


class TensorParallelRNG:
    """Forks the generators for a model's forward pass. A pass that draws nothing leaves them as they were."""

    def __init__(self, model: nn.Module, me: Rank, may_draw_unevenly: bool) -> None:
        self._me = me
        self._has_drawn = False
        self._seeded: list[Tensor] = []  # The states right after the last seeding.
        self._cuts_graphs = may_draw_unevenly or _has_dropout(model)
        share_generators(me)

    @property
    def seeds_anew(self) -> bool:
        """Seeding cuts a compiled graph in two. So it is left out there, if the ranks stay in step without it."""
        return not torch.compiler.is_compiling() or self._cuts_graphs

    def wrap(self, module: nn.Module) -> None:
        """Have a module's forward pass run on a fork of the generators."""
        forward = functools.partial(self._forward, module.forward)
        module.forward = functools.update_wrapper(forward, module.forward)

    def enter_sharded(self) -> None:
        """From here on this rank draws its own numbers."""
        if self.seeds_anew:
            outside_graphs(self._switch)(_REPLICATED, _SHARDED)

    def leave_sharded(self) -> None:
        """From here on all tp ranks draw the same numbers again."""
        if self.seeds_anew:
            outside_graphs(self._switch)(_SHARDED, _REPLICATED)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if outside_graphs(_is_capturing)(self._me):
            return forward(*args, **kwargs)
        before = outside_graphs(self._fork)()
        try:
            return forward(*args, **kwargs)
        finally:
            outside_graphs(self._join)(*before)

    def _fork(self) -> tuple[list[Tensor], list[Tensor]]:
        """Seed the generators for a forward pass.

        Returns the arguments for `_join`. A model's pass and its base model's are one within the other.
        """
        # A failed call, or a draw on one rank alone, may have put the ranks out of step.
        share_generators(self._me)
        self._has_drawn &= _region() == _REPLICATED
        before = self._states(), self._seeded
        first = self._me.peers("tp")[0]  # Replicas that have one seed draw differently.
        self._seed(_REPLICATED, _checksum(before[0]) + first)
        return before

    def _join(self, states: list[Tensor], seeded: list[Tensor]) -> None:
        """Put the generators back after a pass, and move them on if it has drawn."""
        self._note_draws()
        self._seeded = seeded
        for generator, state in zip(default_generators(self._me.device), states, strict=True):
            generator.set_state(state)
        if self._has_drawn:
            draw_seed()  # So that the next pass draws other numbers.

    def _switch(self, old: int, new: int) -> None:
        """Reseed the generators on passing from a replicated region to a sharded one, or back."""
        if _is_capturing(self._me):
            return
        if _region() == old:
            self._note_draws()
            own = self._me.coords.tp
            number = torch.initial_seed() - (own if old == _SHARDED else 0)
            self._seed(new, _mixed(number) + (own if new == _SHARDED else 0))
        elif _region() != new and new == _REPLICATED:
            share_generators(self._me)  # A part of the model was called by itself, and its shards may be uneven.

    def _seed(self, region: int, number: int) -> None:
        for generator in default_generators(self._me.device):
            generator.manual_seed(region << _BITS | number % 2**_BITS)
        self._seeded = self._states()

    def _note_draws(self) -> None:
        self._has_drawn = self._has_drawn or not all(map(torch.equal, self._seeded, self._states()))

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in default_generators(self._me.device)]


def share_generators(me: Rank) -> None:
    """Give the default generators of torch, numpy and Python the state that they have on the first tp rank."""
    if me.size("tp") == 1:
        return
    states = [generator.get_state() for generator in default_generators(me.device)]
    _, keys, position, *_ = np.random.get_state()
    own = hash((_checksum(states), zlib.crc32(keys), position, random.getstate()[1])) >> 2  # type: ignore[arg-type]
    highest, negated = host.highest([own, -own], me, "tp")
    if highest != -negated:
        was_unseeded = me.process.is_unseeded
        defaults = {name: state for name, state in generators.states(me).items() if not name.startswith("raypar/")}
        generators.restore(me, mappings.all_objects(defaults, me.host_group("tp"))[0])
        if was_unseeded:
            me.process.own_seeds.add(torch.initial_seed())


def outside_graphs(function: Callable[..., Any]) -> Any:
    """`function`, which `torch.compile` is to call as it is, between two graphs."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _region() -> int:
    """Read from the current seed whether the pass is in a replicated region or a sharded one."""
    return torch.initial_seed() >> _BITS


def _mixed(number: int) -> int:
    """The next of a sequence that visits all numbers of 32 bits."""
    return (number * 1664525 + 1013904223) % (1 << _BITS)


def _checksum(states: list[Tensor]) -> int:
    return functools.reduce(lambda total, state: zlib.crc32(bytes_of(state), total), states, 0)


def _is_capturing(me: Rank) -> bool:
    """Whether a CUDA graph is being captured. Its replays would not repeat any seeding."""
    return me.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and "drop" in f"{name} {type(module).__name__}".lower()
        for module in model.modules()
        for name, value in vars(module).items()
    )
