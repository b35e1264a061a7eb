"""The base of all layers that are sharded over tp, raypar's own and users'."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.checks import guards
from raypar.nn.checks.inputs import require_same_input
from raypar.nn.collectives import mappings
from raypar.nn.rng.tp_rng import TensorParallelRNG, outside_graphs
from raypar.nn.shards.info import mark_shard, rank_of, shards_of, update_info
from raypar.nn.shards.spans import Shard, Spans, spans_for
from raypar.rank.context import Rank
from raypar.rank.state import current

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "_is_full_backward_hook")


class ShardedLayer(nn.Module):
    """The base of a layer whose weights are shared over tp. It is made from the whole layer, and keeps its names.

    A subclass calls `register_shard` for each such weight, and does its work between `copy_to_tp_region` and
    `reduce_from_tp_region`. Loading, checkpoints, clipping and `optimizer` then know its shards.
    """

    weight: nn.Parameter
    rng: TensorParallelRNG | None = None
    checks_input = False  # Only a model's first layer does.
    # A column layer's input has then been gathered from the ranks' shares of the tokens, and a row layer returns a share.
    sequence_parallel = False

    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        update_info(self, rank=current())
        self.me.group("tp")  # torch.compile finds only a group that has been made.
        self.train(whole.training)
        require_plain_weight(whole)
        # The user's hooks go on running, and their handles go on removing them.
        vars(self).update({name: hooks for name, hooks in vars(whole).items() if name.startswith(_HOOKS) and hooks})
        self._protect()

    @property
    def me(self) -> Rank:
        """The rank, under the layout that this layer was sharded for."""
        return rank_of(self)

    def register_shard(self, name: str, whole: nn.Parameter | None, dim: int, spans: Spans | None = None) -> None:
        """Keep this rank's part of `whole` along `dim`, as the parameter `name`.

        `spans` has, for each tp rank, the `(start, stop)` pairs that it holds. By default the ranks' shares are
        contiguous, and differ by at most one.
        """
        if "." in name:
            raise UsageError(f"{name} is a child's weight. Shard the child, as in self.up = nn.ColumnLinear(whole.up).")
        if whole is not None:
            dim %= whole.ndim
            spans = spans or spans_for([whole.size(dim)], whole.size(dim), 1, self.me.size("tp"))
            mark_shard(self, name, Shard(tuple(whole.shape), dim, spans, self.me.coords.tp))
        self.register_parameter(name, None if whole is None else shards_of(self)[name].cut(whole))

    def copy_to_tp_region(self, tensor: Tensor) -> Tensor:
        """Take a tensor that is equal over tp into this rank's share of the work. Its gradient is summed over tp.

        From here on each rank draws its own random numbers.
        """
        self._check_input(tensor)
        if self.rng is not None:
            self.rng.enter_sharded()
        return mappings.copy_to_tp_region(tensor, self.me.group("tp"))

    def reduce_from_tp_region(self, partial: Tensor) -> Tensor:
        """Sum the ranks' results over tp, which may overwrite `partial`. From here on they draw the same numbers again."""
        if self.rng is not None:
            self.rng.leave_sharded()
        return mappings.reduce_from_tp_region(partial, self.me.group("tp"))

    def extra_repr(self) -> str:
        if (shard := next(iter(shards_of(self).values()), None)) is None:
            return ""
        spans = ", ".join(f"{start}:{stop}" for start, stop in shard.spans[shard.index])
        return f"{spans} along dim {shard.dim} of {list(shard.shape)}"

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._protect()  # A copy is a shard too.

    def _protect(self) -> None:
        if self.me.size("tp") > 1:
            guards.protect(self, "tp")

    def _check_input(self, input: Tensor) -> None:
        if self.checks_input:
            outside_graphs(require_same_input)(input, self.me)


def require_plain_weight(layer: nn.Module) -> None:
    """Refuse a layer whose weight is computed from other parameters."""
    if "weight" not in layer._parameters and any(
        name.startswith(("weight_", "parametrizations.weight.")) for name, _ in layer.named_parameters()
    ):
        raise UsageError(
            "This layer computes its weight from other parameters, as weight_norm and pruning do, which would be wrong "
            "on a shard. Leave the layer out of the plan, or make that permanent before sharding."
        )
