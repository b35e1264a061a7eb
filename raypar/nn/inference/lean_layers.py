"""The arithmetic of the Llama layer, as functions of tensors alone, which `kernels` can compile.

A linear layer is five arguments: its weight, its bias, and the adapters' two factors and mask. Any but the first may be None.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

FEW_TOKENS = 14
BLOCK_ROWS = 32


def form_for(x: Tensor) -> str:
    """Choose how to multiply these tokens by a weight.

    With few tokens MKL is fastest if it is given small blocks of the weight's rows, which it neither packs nor splits
    over threads. With more, it is fastest with the weight on the left.
    """
    return "plain" if not x.is_cpu else "blocks" if len(x) <= FEW_TOKENS else "left"


def product(form: str, x: Tensor, *layer: Any) -> Tensor:
    """Apply a linear layer to [tokens, inputs]."""
    weight, bias, down, up, banned = layer
    if form == "blocks" and not len(weight) % BLOCK_ROWS:
        blocks = weight.view(-1, BLOCK_ROWS, weight.size(1))
        y = torch.bmm(x.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    else:
        y = (weight @ x.T).T if form == "left" else functional.linear(x, weight)
    if down is not None:
        y = adapted(x, y, down, up, banned)
    return y if bias is None else y + bias


def adapted(x: Tensor, y: Tensor, down: Tensor, up: Tensor, banned: Tensor) -> Tensor:
    """Return a layer's outputs `y`, with what each token's adapter makes of its inputs `x`."""
    return y + functional.linear(x, down).masked_fill(banned, 0) @ up


def before_attention(
    constants: tuple[Any, ...], x: Tensor, added: Tensor, cos: Tensor, sin: Tensor, *weights: Any
) -> tuple[Tensor, ...]:
    """Add the last block's output to the stream. Returns that, the queries, and the keys with their values.

    The first half of `sin` has its sign turned, so that rotating half of a head is one roll.
    """
    form, eps, size = constants
    norm, query_norm, key_norm, *layers = weights
    h = _normed(x := x + added, norm, eps)
    query, key, value = (product(form, h, *layers[at : at + 5]).unflatten(1, (-1, size)) for at in (0, 5, 10))
    if query_norm is not None:
        query, key = _normed(query, query_norm, eps), _normed(key, key_norm, eps)
    query, key = (heads * cos + heads.roll(size // 2, 2) * sin for heads in (query, key))
    return x, query, torch.cat((key, value), 2)


def after_attention(
    constants: tuple[Any, ...], x: Tensor, added: Tensor, norm: Tensor, *layers: Any
) -> tuple[Tensor, ...]:
    """Add the attention's output to the stream. Returns that, and this rank's share of the MLP's output.

    The first layer is the attention's last. Over tp it has been applied already, and is None.
    """
    form, eps = constants
    h = _normed(x := x + (added if layers[0] is None else product(form, added, *layers[:5])), norm, eps)
    gated = functional.silu(product(form, h, *layers[5:10])) * product(form, h, *layers[10:15])
    return x, product(form, gated, *layers[15:])


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """transformers' RMSNorm, which computes in float32, and rounds before it scales."""
    if x.dtype == weight.dtype == torch.float32:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return weight * torch.rms_norm(x.float(), weight.shape, None, eps).to(x.dtype)
