"""What any call may change in passing, and a replay needs too.

That is the random generators, torch's modes, `train()` or `eval()`, and a save that is being written in the background.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from raypar.layout.geometry import Geometry
from raypar.nn.rng import generators
from raypar.nn.weights import saver
from raypar.rank.context import Rank
from raypar.rank.modes import Modes, read_modes, restore_modes
from raypar.storage.paths import AnyPath
from raypar.worker.contexts import Contexts
from raypar.worker.state.stateful_object import StatefulObject


class _RngAndModes(NamedTuple):
    generators: bytes
    of_views: dict[str, dict[tuple[str, ...], bytes]]  # By layout and axes: those of `Rank.generator`.
    size: int  # Of the world.
    modes: Modes
    training: dict[str, bytes]  # By object: a flag for each module.
    save: tuple[AnyPath, str] | None
    apart: generators.Axes  # Along which the generators have differed under earlier layouts.


def read(contexts: Contexts, objects: Mapping[str, StatefulObject]) -> bytes:
    """Pickle the generators and modes as they are now. Equal states give equal bytes."""
    root = contexts.root
    of_views = {
        layout: {axes: generator.get_state().numpy().tobytes() for axes, generator in me.generators.items()}
        for layout, me in contexts.items()
        if me.generators and me is not root
    }
    training = {key: bytes(module.training for module in _modules(stateful)) for key, stateful in objects.items()}
    rng_state = _RngAndModes(
        read_generators(root), of_views, root.world_size, read_modes(), training, saver.unsettled(), contexts.apart
    )
    return pickle.dumps(rng_state)


def write(rng_state: bytes, contexts: Contexts, objects: Mapping[str, StatefulObject]) -> None:
    """Put back what `read` has returned."""
    saved: _RngAndModes = pickle.loads(rng_state)
    root = contexts.root
    for me in contexts.values():
        for axes, generator in me.generators.items():  # It may have been made since.
            generator.manual_seed(me._seed(axes))
    write_generators(saved.generators, root)
    for layout, states in saved.of_views.items() if saved.size == root.world_size else ():
        for axes, state in states.items():
            contexts[layout].generator(*axes).set_state(_tensor(state))
    contexts.apart = contexts.apart or saved.apart
    restore_modes(saved.modes)
    saver.recall(saved.save)
    for key in saved.training.keys() & objects.keys():
        for module, flag in zip(_modules(objects[key]), saved.training[key], strict=False):
            module.training = bool(flag)


def carry(rng_states: list[bytes], source: int, old: Geometry, contexts: Contexts) -> None:
    """Go on under another layout, from what all the `old` ranks had. Call it on every rank."""
    saved: list[_RngAndModes] = [pickle.loads(rng_state) for rng_state in rng_states]
    contexts.apart = carry_generators(
        [modes.generators for modes in saved], source, old, contexts.root, saved[source].apart
    )
    restore_modes(saved[source].modes)
    saver.recall(saved[source].save)


def read_generators(me: Rank) -> bytes:
    states = generators.states(me)
    return pickle.dumps(
        {
            name: state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
            for name, state in states.items()
        }
    )


def write_generators(saved: bytes, me: Rank) -> None:
    generators.restore(me, _states_in(saved))


def carry_generators(
    saved: list[bytes], source: int, old: Geometry, me: Rank, apart: generators.Axes
) -> generators.Axes:
    """Go on from the generators of the old rank `source`, reseeded where ranks must draw differently.

    Returns the axes along which each is known to differ, including those in `apart`.
    """
    found = generators.differing_axes([pickle.loads(data) for data in saved], old)
    apart = {name: sorted({*found.get(name, ()), *apart.get(name, ())}) for name in sorted({*found, *apart})}
    generators.carry(me, _states_in(saved[source]), old, old.coords(source), apart)
    return apart


def _states_in(saved: bytes) -> dict[str, Any]:
    return {
        name: pickle.loads(state) if name in ("python", "numpy") else _tensor(state)
        for name, state in pickle.loads(saved).items()
    }


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _modules(stateful: StatefulObject) -> Iterator[nn.Module]:
    return (module for model in stateful.roots for module in model.modules())
