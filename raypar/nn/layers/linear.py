"""Linear and embedding layers that are sharded over tp. Each is made from the whole layer, and keeps its names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.errors import UsageError
from raypar.layout.shares import share_sizes
from raypar.nn.checks import token_ids
from raypar.nn.collectives import mappings
from raypar.nn.layers.sharded import ShardedLayer, require_plain_weight
from raypar.nn.rng.tp_rng import outside_graphs, share_generators
from raypar.nn.shards.info import shards_of
from raypar.nn.shards.spans import even_groups, spans_for, unit_columns, units_needed
from raypar.rank.state import acting_as


class SharedInput:
    """Lets sibling column layers with the same input share one all-reduce in the backward pass."""

    def __init__(self, siblings: int = 1) -> None:
        self._siblings = siblings
        self._left = 0
        self._last: tuple[Tensor, int, Tensor] | None = None

    def __call__(self, tensor: Tensor, group: Any) -> Tensor:
        """Return `copy_to_tp_region(tensor)`, which is the same object for all the siblings."""
        version = 0 if torch.compiler.is_compiling() else tensor._version  # A traced tensor has no version to compare.
        if self._last is None or self._last[0] is not tensor or self._last[1] != version:
            self._last = (tensor, version, mappings.copy_to_tp_region(tensor, group))
            self._left = self._siblings
        entered = self._last[2]
        self._left = self._left - 1
        if not self._left:
            self._last = None
        return entered

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, (self._siblings,)  # So that copying the model does not copy the cached activation.


class _ShardedLinear(ShardedLayer):
    """What column and row layers have in common."""

    bias: nn.Parameter | None

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """This rank's own product, before any collective. The engine adds its requests' adapters here."""
        return functional.linear(input, weight, bias)


class ColumnLinear(_ShardedLinear):
    """A linear layer whose outputs are shared over tp. Its input is the same on every rank.

    Args:
        linear: The whole `torch.nn.Linear`, or GPT-2's `Conv1D`.
        unit: Outputs are shared in whole units of this size, such as an attention head's.
        parts: For fused projections: their number, or each one's units, as in `(9, 3, 3)`. A rank's output has its
            share of each, end to end.
        heads: The number of query heads, if this layer has fewer. Each rank gets the heads that its queries need,
            some of them repeated in the output so that each serves as many queries.
        gather: Return all outputs, on every rank.
    """

    def __init__(
        self,
        linear: nn.Module,
        *,
        unit: int = 1,
        parts: int | Sequence[int] = 1,
        heads: int | None = None,
        gather: bool = False,
    ) -> None:
        super().__init__(linear)
        weight, bias, self._transposed = _parts_of(linear)
        width = weight.size(int(self._transposed))
        me = self.me
        counts = _counts(width, unit, parts)
        heads = heads or max(counts)
        if gather and counts != [heads]:
            raise UsageError("gather=True cannot be combined with parts or heads.")
        spans = spans_for(counts, heads, unit, me.size("tp"))
        self.register_shard("weight", weight, int(self._transposed), spans)
        self.register_shard("bias", bias, 0, spans)
        self._copies = shards_of(self)["weight"].copies()
        self._sizes = shards_of(self)["weight"].sizes
        self.gather = gather
        self._options: dict[str, Any] = {"unit": unit, "parts": parts, "heads": heads, "gather": gather}
        self.entrance = SharedInput()
        self.units: list[int] = []  # Of each part, in this rank's output.
        self._whole_units = counts
        order: list[int] = []
        for count in counts:
            own = even_groups(units_needed(count, heads, me.size("tp"))[me.coords.tp])
            first = order[-1] + 1 if order else 0
            order += [first + index for index in own] if first else own
            self.units.append(len(own))
        self._repeats = unit_columns(order, unit).to(me.device) if len(order) > order[-1] + 1 else None

    def forward(self, input: Tensor) -> Tensor:
        self._check_input(input)
        output = self.local(input)
        if self.gather:
            return self.gathered(output)
        if self.rng is not None:
            self.rng.enter_sharded()
        return output

    def gathered(self, output: Tensor) -> Tensor:
        """All outputs, from each rank's `local` ones."""
        return mappings.gather(output, -1, self._sizes, self.me.group("tp"))

    def _alike(self, linear: nn.Module) -> ColumnLinear:
        """Shard another layer that has as many outputs, in the same way."""
        with acting_as(self.me):
            alike = ColumnLinear(linear, **self._options)
        alike.rng, alike.sequence_parallel = self.rng, self.sequence_parallel
        return alike

    def local(self, input: Tensor) -> Tensor:
        """This rank's outputs, even if `gather` is set."""
        require_plain_weight(self)
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if torch.is_grad_enabled():
            group = self.me.group("tp")
            input = self.entrance(input, group) if input.requires_grad and not self.sequence_parallel else input
            if self._copies.length:
                weight = mappings.with_copies_summed(weight, self._copies, group)
                bias = None if bias is None else mappings.with_copies_summed(bias, self._copies._replace(dim=0), group)
        output = self._product(input, weight.t() if self._transposed else weight, bias)
        return output if self._repeats is None else output.index_select(-1, self._repeats.to(output.device))


class RowLinear(_ShardedLinear):
    """A linear layer whose inputs are shared over tp, as a `ColumnLinear` with the same `unit` leaves them.

    Its output is whole, and the same on every rank.
    """

    def __init__(self, linear: nn.Module, *, unit: int = 1) -> None:
        super().__init__(linear)
        weight, bias, self._transposed = _parts_of(linear)
        dim = int(not self._transposed)
        counts = _counts(weight.size(dim), unit, 1)
        self.register_shard("weight", weight, dim, spans_for(counts, counts[0], unit, self.me.size("tp")))
        self.register_parameter("bias", bias)
        self._unit = unit

    def _alike(self, linear: nn.Module) -> RowLinear:
        """Shard another layer that has as many inputs, in the same way."""
        with acting_as(self.me):
            alike = RowLinear(linear, unit=self._unit)
        alike.rng, alike.sequence_parallel = self.rng, self.sequence_parallel
        return alike

    def forward(self, input: Tensor) -> Tensor:
        if self.rng is None:  # The program has put this layer in by hand.
            outside_graphs(share_generators)(self.me)
        elif self.sequence_parallel:
            self.rng.enter_sharded()
        else:
            self.rng.leave_sharded()
        require_plain_weight(self)
        weight = self.weight.t() if self._transposed else self.weight
        bias: Tensor | None = self.bias
        if input.size(-1) != weight.size(1):
            raise UsageError(
                f"This row layer takes {weight.size(1)} features on this rank, but got {input.size(-1)}. "
                "Feed it from a column layer with the same unit."
            )
        output, group = self._product(input, weight), self.me.group("tp")
        if self.sequence_parallel:
            output = mappings.reduce_scatter(output, 1, share_sizes(output.size(1), group.size()), group)
            bias = None if bias is None else mappings.copy_to_tp_region(bias, group)
        else:
            output = mappings.reduce_from_tp_region(output, group)
        return output if bias is None else output + bias.to(output.dtype)


class VocabEmbedding(ShardedLayer):
    """An embedding whose rows are shared over tp. Its output is whole, and the same on every rank."""

    # PEFT reads these.
    max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__(embedding)
        if type(embedding).forward is not nn.Embedding.forward:
            raise UsageError(f"Only a plain Embedding can be sharded by vocabulary, not a {type(embedding).__name__}.")
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise UsageError("An embedding with max_norm, scale_grad_by_freq or sparse cannot be sharded.")
        self.num_embeddings, self.embedding_dim = embedding.weight.shape
        self.padding_idx = embedding.padding_idx
        me = self.me
        spans = spans_for([self.num_embeddings], self.num_embeddings, 1, me.size("tp"))
        self.register_shard("weight", embedding.weight, 0, spans)  # type: ignore[arg-type]
        self._own = range(*spans[me.coords.tp][0])

    def forward(self, input: Tensor) -> Tensor:
        self._check_input(input)
        require_plain_weight(self)
        own = self._own
        padding = self.padding_idx
        rows = input - own.start
        nearest = rows.clamp(0, len(own) - 1)
        padding = padding - own.start if padding is not None and padding in own else None
        found = functional.embedding(nearest, self.weight, padding).masked_fill((rows != nearest).unsqueeze(-1), 0)
        found = token_ids.guard_ids(input, self.num_embeddings, found, self.me)
        return mappings.reduce_from_tp_region(found, self.me.group("tp"))


def _parts_of(linear: Any) -> tuple[nn.Parameter, nn.Parameter | None, bool]:
    """Return a layer's weight and bias, and whether the weight is transposed, as in GPT-2's `Conv1D`."""
    transposed = type(linear).__name__ == "Conv1D"
    if type(linear).forward is not nn.Linear.forward and not transposed:
        raise UsageError(f"Only a plain Linear can be sharded by columns or rows, not a {type(linear).__name__}.")
    return linear.weight, linear.bias, transposed


def _counts(width: int, unit: int, parts: int | Sequence[int]) -> list[int]:
    """Return the number of units in each of a layer's fused parts."""
    counts = [width // max(1, unit * parts)] * parts if isinstance(parts, int) else list(parts)
    if unit < 1 or sum(counts) * unit != width:
        raise UsageError(f"A layer of {width} features is not made of parts={parts} in units of {unit}.")
    return counts
