"""What any call may change in passing, and a replay needs too: generators, torch's modes, and `train()` or `eval()`."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raypar.nn.weights import generators
from raypar.rank.context import Rank
from raypar.rank.modes import read_modes, restore_modes
from raypar.worker.state.attributes import Attributes


def read(contexts: Mapping[str, Rank], objects: Mapping[str, Attributes]) -> bytes:
    """Equal states give equal bytes. `contexts` are by layout, and the first is the world's own."""
    states = [(layout, _plain(generators.states(me))) for layout, me in contexts.items()]
    flags = {key: bytes(module.training for module in _modules(each)) for key, each in objects.items()}
    return pickle.dumps((states, read_modes(next(iter(contexts.values())).device.type), flags))


def write(ambient: bytes, contexts: Mapping[str, Rank], objects: Mapping[str, Attributes]) -> None:
    states, modes, flags = pickle.loads(ambient)
    root = next(iter(contexts.values()))
    for me in contexts.values():
        for axes, each in me._generators.items():  # It may have been made since.
            each.manual_seed(me._seed(axes))
    for index, (layout, saved) in enumerate(states):
        restore_generators(contexts[layout] if index else root, saved)
    restore_modes(modes, root.device.type)
    for key in flags.keys() & objects.keys():
        for module, flag in zip(_modules(objects[key]), flags[key], strict=False):
            module.training = bool(flag)


def generators_in(ambient: bytes) -> dict[str, Any]:
    """The states of those of the world's own layout."""
    states: dict[str, Any] = pickle.loads(ambient)[0][0][1]
    return states


def restore_generators(me: Rank, saved: Mapping[str, Any]) -> None:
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
