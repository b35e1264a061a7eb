"""Causal attention whose memory is linear in the length, with padding, packed documents, windows, soft caps and sinks.

A fused kernel takes such things only as a mask of all queries and keys, which it keeps for the backward pass. So the
queries go in blocks here, each with a mask of its own over the keys that it can reach, and the backward pass runs each
block again. The loops are operators of torch's, so that `torch.compile` takes them as they are, for any length.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raypar.nn.collectives import host
from raypar.nn.rng.seeds import draw_seed, seeded
from raypar.patches import torch_internals

FUSED_QUERIES = 512  # In a block.
UNFUSED_QUERIES = 128  # With a soft cap or sinks, a block holds a score for each head, query and key.


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention, beside the tensors."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # One logit for each head, which takes a share of the attention and has no value.


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    reach: Tensor | None,
    start: int,
    options: AttentionOptions,
    dropout: float,
) -> Tensor:
    """Attend with the queries from position `start` on. The tensors are `[batch, heads, tokens, size]`.

    `reach` is `[2, batch, keys]`, on the host: the first key that each query sees, and whether each key can be seen.
    """
    scale, window, softcap, sinks = options
    window = None if window is None or window >= key.size(2) else window
    if reach is None and not start and window is None and softcap is None and sinks is None:
        key, value = key[:, :, : query.size(2)], value[:, :, : query.size(2)]
        has_groups = query.size(1) != key.size(1)
        return functional.scaled_dot_product_attention(
            query, key, value, None, dropout, True, scale=scale, enable_gqa=has_groups
        )
    in_blocks: Any = _InBlocks
    output: Tensor = in_blocks.apply(query, key, value, sinks, reach, start, window, scale, softcap, dropout)
    return output


class _InBlocks(torch.autograd.Function):
    """Pairs the two operators."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        reach: Tensor | None,
        start: int,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        dropout: float,
    ) -> Tensor:
        ctx.settings = start, window, scale, softcap, dropout
        output, seed = torch.ops.raypar.attend(query, key, value, sinks, reach, *ctx.settings)
        ctx.save_for_backward(seed, query, key, value, sinks, reach)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, query, key, value, sinks, reach = ctx.saved_tensors
        grads = torch.ops.raypar.attend_backward(grad, seed, query, key, value, sinks, reach, *ctx.settings)
        return grads[0], grads[1], grads[2], None if sinks is None else grads[3], None, None, None, None, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    reach, start, window, scale, softcap, dropout = settings
    output, seed = _empty_output(query, key, value)
    seed.fill_(draw_seed() if dropout else 0)
    with _drawing(int(seed), dropout, query.device):
        for queries, keys, mask in _blocks(query, reach, start, window, softcap is None and sinks is None):
            output[:, :, queries] = _block(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], sinks, mask, scale, softcap, dropout
            )
    return output, seed


def _attend_backward(
    grad: Tensor, seed: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any
) -> list[Tensor]:
    reach, start, window, scale, softcap, dropout = settings
    given = [query, key, value] + ([] if sinks is None else [sinks])
    sums = [tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in given]
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)  # By checkpointing.
    with _drawing(int(seed), dropout, query.device), torch_internals.with_autograd(), unseen:
        for queries, keys, mask in _blocks(query, reach, start, window, softcap is None and sinks is None):
            places: list[Any] = [(..., queries, slice(None)), (..., keys, slice(None)), (..., keys, slice(None)), ...]
            parts = [tensor.detach()[place].requires_grad_() for tensor, place in zip(given, places, strict=False)]
            output = _block(
                parts[0], parts[1], parts[2], None if sinks is None else parts[3], mask, scale, softcap, dropout
            )
            for total, place, term in zip(
                sums, places, torch.autograd.grad(output, parts, grad[:, :, queries]), strict=False
            ):
                total[place].add_(term)
    return [total.to(tensor.dtype) for total, tensor in zip(sums, given, strict=True)]


@contextlib.contextmanager
def _drawing(seed: int, dropout: float, device: torch.device) -> Iterator[None]:
    """Have both passes compute in the same types, and with the same dropout."""
    with seeded(seed, device) if dropout else contextlib.nullcontext(), torch.autocast(device.type, enabled=False):
        yield


def _blocks(
    query: Tensor, reach: Tensor | None, start: int, window: int | None, is_fused: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's queries, the keys that any of them can see, and its mask."""
    on_device = None if reach is None else host.upload(reach, query.device)
    step = FUSED_QUERIES if is_fused else UNFUSED_QUERIES
    for first in range(start, start + query.size(2), step):
        end = min(first + step, start + query.size(2))
        earliest = max(
            0 if reach is None else int(reach[0, :, first].min()), 0 if window is None else first - window + 1
        )
        keys = torch.arange(earliest, end, device=query.device)
        queries = keys[first - earliest :, None]
        mask = (keys <= queries)[None] if window is None else ((keys <= queries) & (keys > queries - window))[None]
        if on_device is not None:
            mask = mask & (keys >= on_device[0, :, first:end, None]) & on_device[1, :, None, earliest:end].bool()
        yield slice(first - start, end - start), slice(earliest, end), mask[:, None]


def _block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """Attend with one block of queries. One that sees no key gets zeros."""
    if (groups := query.size(1) // key.size(1)) > 1:  # With a mask, a GPU's fused kernels take no shared heads.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if softcap is None and sinks is None:
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.size(3) ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., : key.size(2)] * mask
    return functional.dropout(weights, dropout).to(value.dtype) @ value


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output has its tokens before its heads in memory, as the layer after it wants. The other is dropout's seed."""
    batch, heads, tokens, _size = query.shape
    return query.new_empty(batch, tokens, heads, value.size(3)).transpose(1, 2), torch.empty(
        (), dtype=torch.int64, device="cpu"
    )


def _empty_gradients(grad: Tensor, seed: Tensor, *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:4] if tensor is not None]


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? reach, SymInt start, int? window, float? scale, "
    "float? softcap, float dropout"
)
_library = torch.library.Library("raypar", "DEF")
for _schema, _kernel, _fake in (
    (f"attend({_ARGUMENTS}) -> (Tensor, Tensor)", _attend, _empty_output),
    (f"attend_backward(Tensor grad, Tensor seed, {_ARGUMENTS}) -> Tensor[]", _attend_backward, _empty_gradients),
):
    _name = _library.define(_schema)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"raypar::{_name}", _fake, lib=_library)
