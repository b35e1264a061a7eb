"""Making a dry run on the CPU take the kind of attention kernel that a GPU would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


class GpuAttention(TorchFunctionMode):
    """The CPU's fused kernel takes nearly any input. Where a GPU's do not, torch keeps a matrix of all queries and keys."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.scaled_dot_product_attention or has_fused_kernel(*args, **kwargs):
            return func(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return func(*args, **kwargs)


def has_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> bool:
    """By the rules of torch's sdp_utils.cpp for an A100 or a later GPU. `raypar.nn` turns cuDNN's kernel off."""
    sizes = query.size(-1), value.size(-1)
    takes_flash = query.itemsize == 2 and attn_mask is None and sizes[0] == sizes[1] <= 256
    is_aligned = all(size * query.itemsize % 16 == 0 for size in sizes)
    takes_heads = query.size(-3) == key.size(-3) or torch.__version__ >= "2.14"
    return takes_flash or (query.itemsize <= 4 and is_aligned and takes_heads)
