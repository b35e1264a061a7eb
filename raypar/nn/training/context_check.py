"""Trying whether a model's tokens meet only in transformers' attention interface, as sharing them over cp needs."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.nn.collectives import host
from raypar.nn.layers.attention_interface import own_attention
from raypar.nn.layers.causal_attention import AttentionOptions
from raypar.nn.models.stages import stages_of
from raypar.nn.training import sequences
from raypar.nn.training.objectives import first_output
from raypar.nn.training.passes import Passes
from raypar.nn.training.wide_gradients import set_aside
from raypar.rank.context import Rank

_ORDER = [3, 7, 0, 5, 1, 6, 4, 2]
_PADDING = 3


class ContextParallelFindings(NamedTuple):
    """What a model that can be shared over cp does by itself, and would not do there."""

    positions_follow_mask: bool  # Without position_ids, it does not count padding.
    has_own_loss: bool


# By model, its findings, after the epoch and the loss that they hold for. A failure may leave only some ranks with them.
_found: weakref.WeakKeyDictionary[nn.Module, tuple[object, ContextParallelFindings]] = weakref.WeakKeyDictionary()


class _ByToken(sequences.Sequences):
    """An attention in which each token's output depends on its own query, key and value alone."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, dropout: float) -> Tensor:
        key, value = (tensor.repeat_interleave(query.size(1) // tensor.size(1), 1) for tensor in (key, value))
        return value + (query.sum(3, keepdim=True) + key.sum(3, keepdim=True)).sin()


def require_tokens_apart(model: Any, outermost: nn.Module, me: Rank, **options: Any) -> ContextParallelFindings:
    """Raise unless, with such an attention, a token's logits depend on its id and its `position_ids` alone.

    A convolution, a recurrent state, an attention of the model's own, or a position that is not read from `position_ids`
    all fail that. Call it on every rank; a model is tried once. `options` are for its forward pass.
    """
    config = model.config.get_text_config()
    if odd := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise sequences.no_context_parallel(f"it has layers of the type {min(odd)}")
    stamp = me.process.epoch, id(vars(model).get("_loss_function"))
    if model in _found and _found[model][0] == stamp:
        return _found[model][1]
    places = torch.arange(len(_ORDER), device=me.device)
    # The second row is the first one shuffled. The third has other tokens in every second place.
    positions = torch.stack([places, places[_ORDER], places])
    ids = (3 + torch.stack([places, places[_ORDER], places + len(_ORDER) * (places % 2)])) % config.vocab_size
    placed = _run(model, outermost, me, input_ids=ids, position_ids=positions, **options)
    # The model now works the positions out by itself, with padding before the second row.
    ids, mask = ids[:1].repeat(2, 1), torch.stack([places >= 0, places >= _PADDING]).long()
    plain = _run(model, outermost, me, input_ids=ids, attention_mask=mask, labels=ids, **options)
    answers = [0] * 4
    if placed is not None:
        (first, shuffled, changed), logits = first_output(placed), first_output(plain)
        tolerance = 2e-2 if any(tensor.itemsize < 4 for tensor in (logits, *model.parameters())) else 1e-3

        def differ(one: Tensor, other: Tensor) -> bool:
            return bool((one.float() - other.float()).norm() > tolerance * other.float().norm())

        loss = functional.cross_entropy(logits[:, :-1].float().mT, ids[:, 1:])
        answers = [
            differ(first[_ORDER], shuffled) or differ(first[::2], changed[::2]),
            differ(first, logits[0]),
            differ(first[_PADDING:], logits[1, _PADDING:]),
            isinstance(plain, Mapping) and "loss" in plain and differ(plain["loss"], loss),
        ]
    is_mixed, has_own_positions, *others = map(bool, host.highest(answers, me, "tp", "cp", "pp"))
    if is_mixed:
        raise sequences.no_context_parallel("its tokens meet outside transformers' attention interface")
    if has_own_positions:
        raise sequences.no_context_parallel("it does not number its tokens from 0")
    _found[model] = stamp, ContextParallelFindings(*others)
    return _found[model][1]


def _run(model: nn.Module, outermost: nn.Module, me: Rank, **arguments: Any) -> Any:
    """Return the model's result with `_ByToken` for its attention, or None before the last stage."""
    arguments |= {"use_cache": False, "raypar_sequences": _ByToken(len(_ORDER), None, {}, me)}
    stages = stages_of(model)
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with (
            torch.no_grad(),
            own_attention(model, sequences.attention),
            set_aside(outermost),
            torch.compiler.set_stance("force_eager"),
        ):
            passes = Passes(
                stages, 1, lambda chunk, _, hidden: stages.run(chunk, hidden, lambda: outermost(**arguments))
            )
            passes.run(passes.plan)
            passes.finish()
    finally:
        for module, mode in modes.items():
            module.training = mode
    return next(iter(passes.outputs.values()), None)
