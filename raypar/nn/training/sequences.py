"""A causal language model's attention in training: what each token sees, without a mask, and over cp."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.errors import UsageError
from raypar.layout.shares import share_sizes
from raypar.nn.layers.causal_attention import AttentionOptions, causal_attention
from raypar.nn.layers.context_parallel import attend_across
from raypar.patches.torch_internals import pytree
from raypar.rank.context import Rank
from raypar.util.attributes import replaced

_HARMLESS = ("position_ids", "cache_position", "seq_idx")  # Tensors that reach an attention, which does not read them.


class Sequences:
    """One microbatch's rows, as their attention needs them. The model hands it down as `raypar_sequences=`.

    It is no tuple, since FSDP would move the tensors in that to the device.
    """

    def __init__(self, length: int, reach: Tensor | None, windows: Mapping[int, int], me: Rank) -> None:
        self.length = length  # Over all cp ranks.
        self.reach = reach  # As `causal_attention` takes it.
        self.windows = windows
        self.me = me

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, dropout: float) -> Tensor:
        if self.me.size("cp") == 1:
            return causal_attention(query, key, value, self.reach, 0, options, dropout)

        def attend(query: Tensor, key: Tensor, value: Tensor, heads: range, start: int) -> Tensor:
            scale, window, softcap, sinks = options
            own = AttentionOptions(scale, window, softcap, None if sinks is None else sinks[heads.start : heads.stop])
            return causal_attention(query, key, value, self.reach, start, own, dropout)

        return attend_across(query, key, value, attend, share_sizes(self.length, self.me.size("cp")), self.me)


def reach_of(mask: Tensor | None, positions: Tensor | None, rows: int, length: int) -> Tensor | None:
    """Say what each token sees, as transformers would: by the mask, or with none by its document. None if all before it."""
    if mask is not None:
        if mask.all():
            return None
        seen = functional.pad(mask.ne(0).int(), (0, length - mask.size(1)))
        return torch.stack([torch.zeros_like(seen), seen])
    if positions is None or not (starts := positions.diff() != 1).any():
        return None
    places = torch.arange(length, dtype=torch.int32, device="cpu")
    first = (functional.pad(starts, (1, length - positions.size(1))) * places).cummax(1).values.expand(rows, length)
    return torch.stack([first, torch.ones_like(first)])


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    raypar_sequences: Sequences | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls."""
    if raypar_sequences is None:
        raise no_context_parallel(f"its {type(module).__name__} does not hand its arguments on to the attention")
    is_causal = others.get("is_causal") is not False and getattr(module, "is_causal", True)
    unknown = [name for name, given in others.items() if isinstance(given, Tensor) and name not in _HARMLESS]
    if raypar_sequences.me.size("cp") > 1 and (unknown or not is_causal or attention_mask is not None):
        raise no_context_parallel(f"its {type(module).__name__} has a mask or a bias of its own")
    if attention_mask is not None:  # The batch has brought one for all queries and keys.
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling)[0], None
    window = others.get("sliding_window")
    if "sliding_window" not in others and raypar_sequences.windows:
        window = raypar_sequences.windows.get(getattr(module, "layer_idx", None) or 0)
    # Under autocast, the rotary embedding leaves the queries and the keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = raypar_sequences.attend(query, key, value, AttentionOptions(scaling, window, softcap, s_aux), dropout)
    return output.transpose(1, 2).contiguous(), None


def no_context_parallel(why: str) -> UsageError:
    return UsageError(f"This model's sequences cannot be shared over cp: {why}. Use a layout with cp=1.")


@contextlib.contextmanager
def rotating_as_far_as(model: nn.Module, highest: int) -> Iterator[None]:
    """In this block, a rotary embedding whose rates depend on the highest position takes that of all cp ranks."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
                stack.enter_context(replaced(module, "forward", functools.partial(_rotary, module.forward, highest)))
        yield


def _rotary(
    forward: Callable[..., Any], highest: int, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    rotations = forward(x, functional.pad(position_ids, (0, 1), value=highest), *args, **kwargs)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor[..., :-1, :], rotations)
