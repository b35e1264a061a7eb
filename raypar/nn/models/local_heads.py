"""The styles of a plan that tell an attention block which heads this rank has."""

from __future__ import annotations

from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from raypar.layout.shares import share_bounds
from raypar.nn.layers.summed_gradients import has_gradients_summed, with_gradients_summed
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.spans import even_groups, units_needed


class LocalSizes(NamedTuple):
    """A style for a block whose code reads its own sizes: it scales those attributes to this rank's share of the heads.

    Args:
        heads: The number of query heads in the whole block.
        names: The attributes that grow with them, such as `("n_head", "n_embd")` or `("config.num_attention_heads",)`.
        kv_heads: The number of key-value heads, if there are fewer.
        kv_names: The attributes that grow with those.
        group_names: The attributes that say how many query heads a key-value head serves.
    """

    heads: int
    names: tuple[str, ...] = ()
    kv_heads: int | None = None
    kv_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()

    def apply(self, block: nn.Module, rank: int, ranks: int) -> None:
        """Set a block's attributes for one of so many ranks."""
        kv_heads = self.kv_heads or self.heads
        own, own_kv = (
            len(even_groups(units_needed(count, self.heads, ranks)[rank])) for count in (self.heads, kv_heads)
        )
        shares = (
            dict.fromkeys(self.names, (own, self.heads))
            | dict.fromkeys(self.kv_names, (own_kv, kv_heads))
            | dict.fromkeys(self.group_names, (own // own_kv, self.heads // kv_heads))
        )
        for path, (part, whole) in shares.items():
            *parents, name = path.split(".")
            owner: Any = block
            for parent in parents:
                if not isinstance(inner := getattr(owner, parent), nn.Module | _LocalConfig):  # Other blocks share it.
                    setattr(owner, parent, inner := _LocalConfig(inner))
                owner = inner
            setattr(owner, name, getattr(owner, name) * part // whole)


class _LocalConfig:
    """A config with some values of one rank's own."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # Copying asks for these before it has set anything.
            raise AttributeError(name)
        return getattr(self._config, name)


def by_heads(table: Any) -> nn.Module:
    """The style "heads": a whole module with one output for each head, such as T5's biases, gives only this rank's."""
    table.forward = MethodType(_own_heads, table)
    return with_gradients_summed(table)


def _own_heads(table: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    output: Tensor = type(table).forward(table, *args, **kwargs)
    if not has_gradients_summed(table):  # It is in a copy that has been made whole.
        return output
    me = rank_of(table)
    return output[..., slice(*share_bounds(output.size(-1), me.size("tp"))[me.coords.tp])]
