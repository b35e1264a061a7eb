"""What any call may change in passing, and a replay needs too: generators, torch's modes, and `train()` or `eval()`."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from raypar.nn.core import generators
from raypar.rank.context import Rank
from raypar.rank.modes import Modes, read_modes, restore_modes
from raypar.worker.contexts import Contexts
from raypar.worker.state.attributes import Attributes


class _Ambient(NamedTuple):
    generators: dict[str, bytes]
    of_views: dict[str, dict[tuple[str, ...], bytes]]  # By layout and axes: those of `Rank.generator`.
    size: int  # Of the world.
    modes: Modes
    training: dict[str, bytes]  # By object: a flag for each module.


def read(contexts: Contexts, objects: Mapping[str, Attributes]) -> bytes:
    """Equal states give equal bytes."""
    root = contexts.root
    of_views = {
        layout: {axes: each.get_state().numpy().tobytes() for axes, each in me._generators.items()}
        for layout, me in contexts.items()
        if me._generators and me is not root
    }
    training = {key: bytes(module.training for module in _modules(each)) for key, each in objects.items()}
    modes = read_modes()
    return pickle.dumps(_Ambient(_plain(generators.states(root)), of_views, root.world_size, modes, training))


def write(ambient: bytes, contexts: Contexts, objects: Mapping[str, Attributes]) -> None:
    saved: _Ambient = pickle.loads(ambient)
    root = contexts.root
    for me in contexts.values():
        for axes, each in me._generators.items():  # It may have been made since.
            each.manual_seed(me._seed(axes))
    _restore_generators(root, saved.generators)
    for layout, states in saved.of_views.items() if saved.size == root.world_size else ():
        for axes, state in states.items():
            contexts[layout].generator(*axes).set_state(_tensor(state))
    restore_modes(saved.modes)
    for key in saved.training.keys() & objects.keys():
        for module, flag in zip(_modules(objects[key]), saved.training[key], strict=False):
            module.training = bool(flag)


def write_common(ambients: Sequence[bytes], me: Rank) -> None:
    """Under another layout, as with a checkpoint, only the generators that all ranks had in one state hold."""
    first, *others = (pickle.loads(each).generators for each in ambients)
    _restore_generators(me, {name: own for name, own in first.items() if all(own == each.get(name) for each in others)})


def _restore_generators(me: Rank, saved: Mapping[str, Any]) -> None:
    states = {
        name: pickle.loads(each) if name in ("python", "numpy") else _tensor(each) for name, each in saved.items()
    }
    generators.restore(me, states)


def _plain(states: Mapping[str, Any]) -> dict[str, bytes]:
    return {
        name: each.numpy().tobytes() if isinstance(each, torch.Tensor) else pickle.dumps(each)
        for name, each in states.items()
    }


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _modules(attributes: Attributes) -> Iterator[nn.Module]:
    return (each for model in attributes.modules.values() for each in model.modules())
