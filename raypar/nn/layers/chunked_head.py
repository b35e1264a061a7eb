"""An output head and its cross-entropy together, on a chunk of the vocabulary at a time.

torch's `linear_cross_entropy` has no sharded vocabulary and no soft cap. Chunks of the vocabulary, unlike chunks of the
tokens, give each row of the head's gradient in one product, so nothing that large is added up in 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raypar.nn.collectives import mappings
from raypar.nn.layers.linear import ColumnLinear
from raypar.nn.layers.loss import losses_over_tp
from raypar.nn.shards.info import shards_of
from raypar.rank.modes import as_autocast_would

CHUNK_LOGITS = 1 << 25
LEAST_CLASSES = (
    1024  # In a chunk. With fewer, adding up the hidden states' gradient would take longer than the product.
)


class Squash(NamedTuple):
    """What a model does to its head's outputs: it scales them, and then perhaps caps them softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is None:
            return logits if self.scale == 1 else logits * self.scale
        return (logits * (self.scale / self.cap)).tanh() * self.cap

    def at(self, temperature: float) -> Squash:
        """Return the same, followed by a division by the temperature."""
        return Squash(self.scale / temperature, self.cap and self.cap / temperature)


UNCHANGED = Squash()


def head_losses(
    head: Any, hidden: Tensor, targets: Tensor, squash: Squash, chunk_logits: int, is_compiled: bool = False
) -> Tensor:
    """Return the cross-entropy of each of `[tokens, size]` hidden states, holding about `chunk_logits` at a time.

    `head` is a linear layer, whole or sharded, or PEFT's wrapper of one.
    """
    is_sharded = type(head) is ColumnLinear
    if not is_sharded and type(head) is not nn.Linear:
        return by_tokens(cross_entropy, head, hidden, targets, squash, chunk_logits)
    if is_sharded:
        shard = shards_of(head)["weight"]
        hidden = mappings.copy_to_tp_region(hidden, head.me.group("tp"))
        targets = targets - shard.spans[shard.index][0][0]
    classes = max(LEAST_CLASSES, chunk_logits // max(1, len(hidden)) // 128 * 128)
    hidden, weight, *bias = as_autocast_would(hidden, head.weight, *([] if head.bias is None else [head.bias]))
    statistics: Any = _Statistics
    log_sums, picked = statistics.apply(hidden, weight, next(iter(bias), None), targets, squash, classes, is_compiled)
    losses: Tensor = losses_over_tp(log_sums, picked, head.me) if is_sharded else log_sums - picked
    return losses


def cross_entropy(outputs: Tensor, targets: Tensor, squash: Squash = UNCHANGED) -> Tensor:
    """Return each row's loss, computed in float32 at least."""
    return functional.cross_entropy(squash(_wide(outputs)), targets, reduction="none")


def with_entropy(outputs: Tensor, targets: Tensor, squash: Squash) -> Tensor:
    """Return each row's loss, stacked on its entropy with the sign turned."""
    scores = squash(_wide(outputs)).log_softmax(1)
    terms = scores.exp() * scores.clamp(min=torch.finfo(scores.dtype).min)  # A model may ban a token outright.
    return torch.stack([-scores.gather(1, targets[:, None])[:, 0], terms.sum(1)])


class _Chunk(NamedTuple):
    """Some classes' logits, as their gradient needs them."""

    weights: Tensor  # Each logit's exponential, divided by that of its token's `peak`.
    peak: Tensor
    log_sums: Tensor
    picked: Tensor  # The target's logit, or 0 if that is in another chunk.
    slopes: Tensor | None  # Of a soft cap.


class _Statistics(torch.autograd.Function):
    """For each token, the log-sum-exp of its logits and its target's logit. The backward pass makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        squash: Squash,
        classes: int,
        is_compiled: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.squash, ctx.is_compiled = squash, is_compiled
        ctx.spans = [slice(start, start + classes) for start in range(0, len(weight), classes)]
        found = []
        for span in ctx.spans:
            ctx.last = None  # So that two chunks are never held at once.
            ctx.last = _chunk_of(ctx, hidden, weight, bias, targets, span)
            found.append((ctx.last.log_sums, ctx.last.picked))
        log_sums, picked = zip(*found, strict=True)
        total = functools.reduce(torch.logaddexp, log_sums)
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        ctx.last = ctx.last._replace(log_sums=None, picked=None)  # These may be the results, which refer to `ctx`.
        return total, functools.reduce(torch.add, picked)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_total: Tensor, of_picked: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors
        gradient = _compiled(_logits_gradient) if ctx.is_compiled else _logits_gradient
        of_hidden = None
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for span in reversed(ctx.spans):
            chunk, ctx.last = ctx.last or _chunk_of(ctx, hidden, weight, bias, targets, span), None
            factors = (chunk.peak - total).exp_().mul_(of_total)
            of_logits = gradient(
                chunk.weights, chunk.slopes, factors, targets - span.start, of_picked, ctx.squash.scale
            )
            if of_bias is not None:
                of_bias[span] = of_logits.sum(0)
            of_logits = of_logits.to(hidden.dtype)
            del chunk
            with torch.autocast(hidden.device.type, enabled=False):
                if of_weight is not None:
                    torch.mm(of_logits.T, hidden, out=of_weight[span])
                if ctx.needs_input_grad[0]:
                    term = of_logits @ weight[span]
                    of_hidden = term if of_hidden is None else _wide(of_hidden).add_(term)
            del of_logits
        return of_hidden, of_weight, of_bias, None, None, None, None


def _chunk_of(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, span: slice) -> _Chunk:
    with torch.autocast(hidden.device.type, enabled=False):
        outputs = _wide(functional.linear(hidden, weight[span], None if bias is None else bias[span]))
    softmax = _compiled(_softmax) if ctx.is_compiled else _softmax
    return _Chunk(*softmax(outputs, targets - span.start, ctx.squash.scale, ctx.squash.cap))


def _softmax(outputs: Tensor, columns: Tensor, scale: float, cap: float | None) -> tuple[Any, ...]:
    """Return the fields of a `_Chunk`. It overwrites `outputs`."""
    slopes = None
    if cap is not None:
        slopes = 1 - outputs.mul_(scale / cap).tanh_().square()
        outputs.mul_(cap)
    elif scale != 1:
        outputs.mul_(scale)
    nearest = columns.clamp(0, outputs.size(1) - 1)
    picked = outputs.gather(1, nearest[:, None])[:, 0].masked_fill(nearest != columns, 0)
    peak = outputs.amax(1)
    weights = outputs.sub_(peak[:, None]).exp_()
    return weights, peak, weights.sum(1).log_().add_(peak), picked, slopes


def _logits_gradient(
    weights: Tensor, slopes: Tensor | None, factors: Tensor, columns: Tensor, of_picked: Tensor, scale: float
) -> Tensor:
    """Return the gradient of a chunk of the head's outputs. It overwrites `weights`."""
    if scale != 1:
        factors, of_picked = factors * scale, of_picked * scale
    nearest = columns.clamp(0, weights.size(1) - 1)
    weights.mul_(factors[:, None]).scatter_add_(
        1, nearest[:, None], of_picked.masked_fill(nearest != columns, 0)[:, None]
    )
    return weights if slopes is None else weights.mul_(slopes)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def by_tokens(
    score: Callable[..., Tensor], head: Any, hidden: Tensor, targets: Tensor, squash: Squash, chunk_logits: int
) -> Tensor:
    """Score a head's outputs for a few tokens at a time, which run again in the backward pass."""

    def losses(rows: Tensor, own: Tensor) -> Tensor:
        return score(head(rows), own, squash)

    shard = shards_of(head.get_base_layer() if hasattr(head, "base_layer") else head).get("weight")
    tokens = max(1, chunk_logits // (shard.shape if shard else head.weight.shape)[0])
    pairs = zip(hidden.split(tokens), targets.split(tokens), strict=True)
    return torch.cat([checkpoint(losses, *pair, use_reentrant=False) for pair in pairs], -1)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
