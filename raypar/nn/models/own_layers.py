"""Checks on a sharded layer that a user has written, whose computation raypar does not know."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.checks.fingerprints import are_alike, sketch
from raypar.nn.collectives import mappings
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.layers.summed_gradients import has_gradients_summed
from raypar.nn.models.whole_copy import KNOWN_LAYERS
from raypar.nn.rng.tp_rng import outside_graphs
from raypar.nn.shards.info import rank_of, shards_of
from raypar.nn.shards.inventory import inventory
from raypar.rank.context import Rank


def is_users(module: nn.Module) -> bool:
    """Whether a module is a sharded layer of a class that raypar does not know."""
    return isinstance(module, ShardedLayer) and not isinstance(module, KNOWN_LAYERS)


def require_same_tensors(layer: nn.Module, whole: nn.Module) -> None:
    """Refuse a layer that renames, reshapes or drops a tensor, since checkpoints and exports go by the whole model's."""
    own, wanted = ({name: tuple(held.shape) for name, held in inventory(module).items()} for module in (layer, whole))
    if wrong := sorted(name for name in own.keys() | wanted.keys() if own.get(name) != wanted.get(name)):
        raise UsageError(
            f"{type(layer).__name__} must keep the names and shapes of the whole module's parameters and buffers, but "
            f"differs in {', '.join(wrong)}. Keep what stays whole, as in self.norm = whole.norm, and shard a child as "
            "in self.up = nn.ColumnLinear(whole.up)."
        )


def watch_whole_gradients(layer: nn.Module) -> None:
    """Have the first gradient of each parameter that stays whole compared over tp."""
    layer.register_forward_pre_hook(_before_forward)


def _before_forward(layer: nn.Module, args: Any) -> None:
    outside_graphs(_hook_parameters)(layer)


def _hook_parameters(layer: nn.Module) -> None:
    """Hook each parameter at its first use, since loading replaces them after the plan is applied."""
    for name, parameter in _whole_parameters(layer, type(layer).__name__):
        hooks = (parameter._backward_hooks or {}).values()
        if mappings.is_tracked(parameter) and not any(isinstance(hook, _GradientCheck) for hook in hooks):
            parameter.register_hook(_GradientCheck(name, rank_of(layer)))


def _whole_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    if not has_gradients_summed(module):
        for name, parameter in module.named_parameters(recurse=False):
            if name not in shards_of(module):
                yield f"{path}.{name}", parameter
        for name, child in module.named_children():
            yield from _whole_parameters(child, f"{path}.{name}")


class _GradientCheck:
    """A parameter's hook. It is done once the ranks have agreed on a gradient that is not zero."""

    def __init__(self, name: str, me: Rank) -> None:
        self._name = name
        self._me = me
        self._is_due = True

    def __call__(self, grad: Tensor) -> None:
        if not self._is_due:
            return
        first, *others = mappings.all_objects(sketch(grad.to_dense()).tolist(), self._me.host_group("tp"))
        if not all(are_alike(first, theirs) for theirs in others):
            raise UsageError(
                f"{self._name} is whole, but works on this rank's features alone, so its gradient would be partial. "
                "In the layer's forward pass, take it through self.copy_to_tp_region, as the input is."
            )
        self._is_due = not any(first)
