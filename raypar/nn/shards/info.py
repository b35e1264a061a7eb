"""The one record in which raypar keeps what it knows of a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from raypar.nn.shards.spans import Shard
from raypar.rank.context import Rank
from raypar.rank.state import current

_ATTRIBUTE = "_parallel_info"


class ParallelInfo(NamedTuple):
    """How a module is spread over ranks. It is kept on the module, so copies and snapshots of that have it too."""

    rank: Rank | None = None  # The context that it was sharded in.
    shards: dict[str, Shard] | None = None  # By the name of each of its own parameters that is one.
    holds_experts: bool = False  # Then all parameters in it are replicated over edp, and not over dp.
    sums_gradients: bool = False  # Its parameters are whole, and each tp rank has a term of their gradients.
    checks_plan: bool = False  # On a model whose blocks are compared with the whole ones as they first run.
    shares_tokens: bool = False  # On a model with sequence parallelism.
    outline: Any = None  # On a model that was sharded for a layout with stages: its `Outline`, from when it was whole.
    stages: Any = None  # On a model that has been cut for a pipeline: its `Stages`.
    whole_counts: Mapping[str, Mapping[str, int]] | None = None  # Such as its number of heads, before it was sharded.
    random_weights: Sequence[str] = ()  # On a pretrained model: those that its files did not have.


_NOTHING = ParallelInfo()


def info_of(module: nn.Module) -> ParallelInfo:
    """Return a module's own record, which is empty if raypar has done nothing to it."""
    info: ParallelInfo = module.__dict__.get(_ATTRIBUTE, _NOTHING)
    return info


def update_info(module: nn.Module, **fields: Any) -> None:
    """Change some fields of a module's record."""
    vars(module)[_ATTRIBUTE] = info_of(module)._replace(**fields)


def rank_of(model: nn.Module) -> Rank:
    """Return the context that a model was sharded in, which a call through another layout does not change."""
    if (own := info_of(model).rank) is not None:
        return own
    return next(filter(None, (info_of(module).rank for module in model.modules())), None) or current()


def shards_of(module: nn.Module) -> dict[str, Shard]:
    """Return the shards among a module's own parameters, by name."""
    return info_of(module).shards or {}


def mark_shard(module: nn.Module, name: str, shard: Shard) -> None:
    """Record that a parameter is a shard. The module keeps that, since torch replaces parameters in many places."""
    if not shards_of(module):
        module.register_load_state_dict_pre_hook(_cut_whole_tensors)
    update_info(module, shards={**shards_of(module), name: shard})


def _cut_whole_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook that lets `load_state_dict` take the whole model's tensors, as well as this rank's."""
    for name, shard in shards_of(module).items():
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given.shape == shard.shape != getattr(module, name).shape:
            state[prefix + name] = shard.part_of(given.detach())
