"""Sequence parallelism: between a layer's blocks, each tp rank holds a share of the tokens.

The layer's own code is unchanged. Its attention and its MLP all-gather the tokens as they start, and their row layers
reduce-scatter them. A block that is more than column layers and a row layer computes its whole output, and keeps a share.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import share_sizes
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.layers.summed_gradients import has_gradients_summed, with_gradients_summed
from raypar.nn.models.families import is_transformers
from raypar.nn.models.outline import outline_of
from raypar.nn.rng.tp_rng import TensorParallelRNG, outside_graphs
from raypar.nn.shards.info import update_info
from raypar.rank.context import Rank

Change = Callable[[Tensor], Tensor]
# What transformers calls a layer's blocks. Any other part may mix their outputs with tensors of whole sequences.
_MIXERS = {"self_attn", "attn", "attention", "linear_attn", "mamba", "mixer", "conv"}
_BLOCKS = _MIXERS | {"mlp", "feed_forward", "block_sparse_moe", "shared_mlp"}


def share_tokens(model: Any, me: Rank, rng: TensorParallelRNG, is_tried: bool) -> None:
    """Hook a sharded model's layers for sequence parallelism, or refuse one whose layers do not allow it.

    Only if the model `is_tried` with its plan are its blocks known to end with their row layers.
    """
    outline = outline_of(model) if is_transformers(model) else None
    if outline is None or len(outline.lists) > 1:
        raise _refused(model, "it is no stack of transformers' layers")
    layers = list(model.get_submodule(outline.lists[0]))
    for layer in layers:
        _require_closed_blocks(model, layer)
    update_info(model, shares_tokens=True)
    shares = _TokenShares(me, rng)
    for layer in layers:
        for child in layer.children():
            if _is_by_token(child):
                with_gradients_summed(child)
                continue
            is_plain = is_tried and _is_plain(child)
            child.register_forward_pre_hook(partial(_before, partial(shares.gather, is_plain)), with_kwargs=True)
            if not is_plain:
                child.register_forward_hook(partial(_after, shares.split))
            for linear in child.children() if is_plain else ():
                if isinstance(linear, ShardedLayer):
                    linear.sequence_parallel = True
    layers[0].register_forward_pre_hook(partial(_before, shares.begin), with_kwargs=True)
    for layer in layers[1:]:
        layer.register_forward_pre_hook(shares.note_length, with_kwargs=True)
    layers[-1].register_forward_hook(partial(_after, partial(shares.gather, False)))
    model.base_model.register_forward_pre_hook(_refuse_hidden_states, with_kwargs=True)


def on_whole_sequences(block: nn.Module) -> None:
    """Have a copy of a block return all the tokens, and sum its input's gradient over tp."""
    for key in [key for key, hook in block._forward_hooks.items() if getattr(hook, "func", None) is _after]:
        del block._forward_hooks[key]
    for module in block.modules():
        if getattr(module._modules.get("base_layer"), "sequence_parallel", False):
            for adapter in module.modules():
                update_info(adapter, sums_gradients=False)
        if isinstance(module, ShardedLayer):
            module.sequence_parallel = False


class _TokenShares:
    """Moves the running layer's tokens between whole sequences and the tp ranks' shares."""

    def __init__(self, me: Rank, rng: TensorParallelRNG) -> None:
        self._me = me
        self._rng = rng
        self._length = 0  # Each layer sets it anew, since checkpointing runs it again after other microbatches.

    def note_length(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        """A layer's hook. It has only a share of the tokens, but most models give it the positions of all."""
        self._rng.enter_sharded()
        if isinstance(positions := kwargs.get("position_ids"), Tensor):
            self._length = positions.size(-1)
        else:
            own = _checked(args[0] if args else kwargs.get("hidden_states")).size(1)
            self._length = sum(outside_graphs(host.all_sizes)(own, self._me, "tp"))

    def begin(self, hidden: Tensor) -> Tensor:
        self._length = _checked(hidden).size(1)
        return self.split(hidden)

    def split(self, hidden: Tensor) -> Tensor:
        self._rng.enter_sharded()
        group = self._me.group("tp")
        return mappings.split(hidden, 1, share_sizes(_checked(hidden).size(1), group.size()), group)

    def gather(self, sums_gradient: bool, hidden: Tensor) -> Tensor:
        self._rng.leave_sharded()
        group = self._me.group("tp")
        sizes = share_sizes(self._length, group.size())
        if _checked(hidden).size(1) != sizes[group.rank()]:
            raise UsageError("sequence_parallel needs layers that keep the number of tokens. Leave it out.")
        return mappings.gather(hidden, 1, sizes, group, losses_add=sums_gradient)


def _is_plain(block: nn.Module) -> bool:
    """Whether a block's weights are column layers, one row layer, and norms between them."""
    weighted = [child for child in block.children() if next(child.parameters(), None) is not None]
    rows = [child for child in weighted if isinstance(child, RowLinear)]
    between = [
        child
        for child in weighted
        if has_gradients_summed(child) or (isinstance(child, ColumnLinear) and not child.gather)
    ]
    return len(rows) == 1 and len(between) == len(weighted) - 1 and not any(block._parameters)


def _require_closed_blocks(model: nn.Module, layer: nn.Module) -> None:
    """Raise unless each child of a layer takes whole tokens and returns them, or works token by token."""
    if next(layer.parameters(recurse=False), None) is not None:
        raise _refused(model, "its layers have parameters outside their blocks")
    for name, child in layer.named_children():
        has_columns = any(isinstance(module, ColumnLinear) and not module.gather for module in child.modules())
        has_rows = any(isinstance(module, RowLinear) for module in child.modules())
        if has_columns != has_rows or isinstance(child, nn.ModuleList) or not (name in _BLOCKS or _is_by_token(child)):
            raise _refused(model, f"its layers' {name} is no block that takes and returns whole tokens")


def _is_by_token(module: nn.Module) -> bool:
    """Whether a module treats each token by itself, as a norm does."""
    name = type(module).__name__
    return name.endswith(("RMSNorm", "LayerNorm", "LayerNorm1P")) or isinstance(module, nn.Dropout | nn.Identity)


def _checked(hidden: Any) -> Tensor:
    if not isinstance(hidden, Tensor) or hidden.ndim != 3:
        raise UsageError("sequence_parallel needs layers that pass one tensor of [rows, tokens, size]. Leave it out.")
    return hidden


def _before(change: Change, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs.get("hidden_states"))}


def _after(change: Change, module: nn.Module, args: Any, output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def _refuse_hidden_states(model: Any, args: Any, kwargs: Any) -> None:
    if kwargs.get("output_hidden_states", model.config.output_hidden_states):
        raise UsageError("With sequence_parallel, a rank has only a share of the hidden states. Load without it.")


def _refused(model: nn.Module, why: str) -> UsageError:
    return UsageError(f"A {type(model).__name__} cannot have sequence_parallel: {why}. Leave it out.")
