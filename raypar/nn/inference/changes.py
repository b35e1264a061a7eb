"""Noticing that a model computes something else than before, without waiting for the device."""

from __future__ import annotations

import functools

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from raypar.rank.modes import read_autocast

_ADAPTER_SETTINGS = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # PEFT's, in each layer.


class Changes:
    """A write through a tensor's `.data` is the one kind that it misses."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure = self._read_structure()
        self._values = self._read_values()

    def found(self, thorough: bool) -> bool:
        """Whether there have been any since the last time. Only a `thorough` look finds new modules and hooks."""
        structure = self._read_structure() if thorough else self._structure
        values = self._read_values()
        is_changed = (structure, values) != (self._structure, self._values)
        self._structure, self._values = structure, values
        return is_changed

    def _read_structure(self) -> list[object]:
        self.modules = list(self._model.modules())
        self._adapted = [vars(each) for each in self.modules if "_disable_adapters" in vars(each)]
        self._parameters = [each for module in self.modules for each in module._parameters.values() if each is not None]
        self._counted = [each for each in self._parameters if not each.is_inference()]
        return [
            (each, *each._forward_hooks, *each._forward_pre_hooks, vars(each).get("forward")) for each in self.modules
        ]

    def _read_values(self) -> list[object]:
        return [
            _optimizer_steps().count,
            read_autocast(),
            [each.data_ptr() for each in self._parameters],
            [each._version for each in self._counted],
            [repr([each.get(name) for name in _ADAPTER_SETTINGS]) for each in self._adapted],
        ]


class _Steps:
    """Counts all optimizers' steps, since fused kernels and collectives write to a tensor and leave its version."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_Steps)
