"""How far a model's positions reach, and LongRoPE for packed tokens.

A model with LongRoPE turns all positions of a sequence at other rates once the sequence is longer than those that it was
first trained on. transformers decides that by the highest position in a batch, and here each request decides for itself.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

UNLIMITED_CONTEXT = 1 << 30


def context_of(config: Any) -> int:
    """Return the most tokens that a sequence can have. YaRN is often turned on without raising the config's own limit."""
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    context: int = next(filter(None, limits), UNLIMITED_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return context
    return max(context, int(rope.get("original_max_position_embeddings", context) * (rope.get("factor") or 1)))


class LongRope:
    """Gives each request the rotary embedding for its own length."""

    def __init__(self, model: Any) -> None:
        self._modules = [module for module in model.modules() if "longrope" in str(vars(module).get("rope_type"))]
        self.longest_short: float = min(map(_original_length, self._modules), default=math.inf)

    @contextlib.contextmanager
    def applied(self, positions: Tensor, is_long: Tensor) -> Iterator[None]:
        """In this block, tokens get the long rates where `is_long`. Both tensors are [1, tokens]."""

        def by_request(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> tuple[Tensor, ...]:
            def under(changed: Tensor) -> Any:
                others = {name: arg for name, arg in kwargs.items() if name != "position_ids"}
                return module.forward(*args[:1], changed, *args[2:], **others)

            short = under(positions.clamp(max=self.longest_short - 1))
            long = under(functional.pad(positions, (0, 1), value=self.longest_short))
            return tuple(
                torch.where(is_long[..., None], one[:, :-1], two) for one, two in zip(long, short, strict=True)
            )

        with contextlib.ExitStack() as stack:
            for rotary in self._modules:
                stack.enter_context(rotary.register_forward_hook(by_request, with_kwargs=True))
            yield


def _original_length(module: Any) -> int:
    settings = module.config.rope_parameters
    by_layer_type = [settings] if "rope_type" in settings else filter(None, settings.values())
    return int(
        min(
            settings["original_max_position_embeddings"]
            for settings in by_layer_type
            if settings["rope_type"] == "longrope"
        )
    )
