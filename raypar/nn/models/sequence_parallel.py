"""Sequence parallelism: between a layer's blocks, each tp rank holds a share of the tokens.

The layer's own code is unchanged. Its attention and its MLP gather the tokens as they start, and keep this rank's share
of their outputs. A pipeline stage starts and ends with whole sequences.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.layout.shares import partition_layers, share_sizes
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.summed_gradients import with_gradients_summed
from raypar.nn.models.families import is_transformers
from raypar.nn.models.outline import outline_of
from raypar.nn.rng.tp_rng import TensorParallelRNG
from raypar.rank.context import Rank

Change = Callable[[Tensor], Tensor]
# What transformers calls a layer's blocks. Any other part may mix their outputs with tensors of whole sequences.
_MIXERS = {"self_attn", "attn", "attention", "linear_attn", "mamba", "mixer", "conv"}
_BLOCKS = _MIXERS | {"mlp", "feed_forward", "block_sparse_moe", "shared_mlp"}


def share_tokens(model: Any, me: Rank, rng: TensorParallelRNG) -> None:
    """Hook a sharded model's layers for sequence parallelism, or refuse one whose layers do not allow it."""
    outline = outline_of(model) if is_transformers(model) else None
    if outline is None:
        raise _refused(model, "it is no stack of transformers' layers")
    layers = list(model.get_submodule(outline.layers))
    for layer in layers:
        _require_closed_blocks(model, layer)
    split, gather = partial(_split, me, rng), partial(_gather, me, rng)
    for layer in layers:
        for child in layer.children():
            if _is_by_token(child):
                with_gradients_summed(child)
            else:
                child.register_forward_pre_hook(partial(_before, gather), with_kwargs=True)
                child.register_forward_hook(partial(_after, split))
    for stage in partition_layers(len(layers), me.size("pp"), me.layout.vpp):
        for chunk in stage:
            layers[chunk[0]].register_forward_pre_hook(partial(_before, split), with_kwargs=True)
            layers[chunk[-1]].register_forward_hook(partial(_after, gather))
    model.base_model.register_forward_pre_hook(_refuse_hidden_states, with_kwargs=True)


def remove_hooks(block: nn.Module) -> None:
    """Have a copy of a block return all the tokens."""
    for key in [key for key, hook in block._forward_hooks.items() if getattr(hook, "func", None) is _after]:
        del block._forward_hooks[key]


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


def _split(me: Rank, rng: TensorParallelRNG, hidden: Tensor) -> Tensor:
    rng.enter_sharded()
    return mappings.split(_checked(hidden), 1, share_sizes(hidden.size(1), me.size("tp")), me.group("tp"))


def _gather(me: Rank, rng: TensorParallelRNG, hidden: Tensor) -> Tensor:
    rng.leave_sharded()
    return mappings.gather(_checked(hidden), 1, host.all_sizes(hidden.size(1), me, "tp"), me.group("tp"))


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
