"""How each kind of model takes a microbatch, and what its loss is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.nn import ops
from raypar.nn.attention import own_attention, window_mask
from raypar.nn.context import attend_across, own_share
from raypar.nn.families import family_of, is_causal
from raypar.nn.loss import token_losses
from raypar.rank.context import Rank

Loss = Callable[[Any, Any], tuple[Tensor, int | Tensor]]
IGNORED = -100


class Plain:
    """A `Sequential`. A microbatch is its input, or a tuple of the input and the targets."""

    runs_on_nothing = True  # An empty share still takes part in its layers' collectives.

    def __init__(self, model: Any, me: Rank) -> None:
        self.model, self.me = model, me

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def forward(self, batch: Any, hidden: Tensor | None) -> Any:
        if isinstance(batch, Mapping):
            raise UsageError("A Sequential's batch is a tensor, or a tuple that starts with its input; not a dict.")
        return self.model(hidden if hidden is not None else batch[0] if isinstance(batch, tuple) else batch)

    def output(self, result: Any, batch: Any) -> Any:
        return result

    def loss(self, result: Any, batch: Any) -> tuple[Tensor, int | Tensor]:
        targets = self._targets(batch)
        if targets is None or targets.is_floating_point():
            raise UsageError(
                "The default loss needs class numbers: labels in a dict, or (inputs, targets) for a Sequential. "
                "For any other, pass loss=, a function of (output, microbatch) that returns (sum, count)."
            )
        return _summed_loss(self.output(result, batch).flatten(0, -2), targets.flatten()), (targets != IGNORED).sum()

    def _targets(self, batch: Any) -> Tensor | None:
        return batch[1] if isinstance(batch, tuple) and len(batch) == 2 else None


class Transformer(Plain):
    """A Hugging Face model. A microbatch is a dict of its arguments, with `labels`."""

    runs_on_nothing = False

    def forward(self, batch: Any, hidden: Tensor | None) -> Any:
        return self.model(**self._arguments(batch))

    def output(self, result: Any, batch: Any) -> Any:
        return result[0]

    def _targets(self, batch: Any) -> Tensor | None:
        return batch.get("labels")  # type: ignore[no-any-return]

    def _arguments(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UsageError("This model's batch is a dict with input_ids, and perhaps attention_mask and labels.")
        return {name: value for name, value in batch.items() if name != "labels"}


class Language(Transformer):
    """A causal language model. Its sequences are shared over cp, and its loss never gathers the logits."""

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        return own_attention(self.model) if self.me._geometry.cp > 1 else contextlib.nullcontext()

    def forward(self, batch: Any, hidden: Tensor | None) -> Any:
        arguments = self._arguments(batch)
        return self.model.base_model(
            **(self._own(arguments) if self.me._geometry.cp > 1 else arguments), use_cache=False
        )

    def output(self, result: Any, batch: Any) -> Any:
        logits = self.model.lm_head(result[0])
        if self.me._geometry.cp == 1:
            return logits
        group = self.me.group("cp")
        whole = ops.gather(logits, 1, ops.all_sizes(logits.size(1), group, logits.device), group, losses_add=True)
        return whole[:, : batch["input_ids"].size(1)]

    def loss(self, result: Any, batch: Any) -> tuple[Tensor, int | Tensor]:
        labels, head = batch.get("labels"), self.model.lm_head
        if labels is None:
            labels, mask = batch["input_ids"], batch.get("attention_mask")
            labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
        targets = self._share(functional.pad(labels[:, 1:], (0, 1), value=IGNORED), IGNORED)
        counted = targets != IGNORED
        if hasattr(head, "local"):
            return token_losses(head.local(result[0][counted]), targets[counted], IGNORED, self.me).sum(), counted.sum()
        return _summed_loss(head(result[0][counted]), targets[counted]), counted.sum()

    def _own(self, arguments: dict[str, Any]) -> dict[str, Any]:
        ids, seen = arguments["input_ids"], arguments.pop("attention_mask", None)
        positions = arguments.setdefault("position_ids", torch.arange(ids.size(1), device=ids.device)[None])
        length, allowed = max(ids.size(1), self.me._geometry.cp), None
        if seen is not None:
            allowed = None if seen.all() else self._padded(seen, 0).bool()[:, None, None, :]
        elif (restarts := positions.diff() != 1).any():  # Packed sequences, as transformers reads them.
            document = self._padded(functional.pad(restarts.cumsum(1), (1, 0)), 0)
            allowed = (document[:, :, None] == document[:, None, :])[:, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: Any, dropout: float, window: Any) -> Tensor:
            mask = window_mask(length, window, q.device)
            mask = allowed if mask is None else mask if allowed is None else mask & allowed
            return attend_across(q, k, v, True, mask, scale, dropout, self.me).transpose(1, 2)

        return {**{name: self._share(value, 0) for name, value in arguments.items()}, "raypar_attend": attend}

    def _share(self, tensor: Tensor, filler: int) -> Tensor:
        return own_share(self._padded(tensor, filler), 1, self.me).contiguous()

    def _padded(self, tensor: Tensor, filler: int) -> Tensor:
        """transformers cannot run on no tokens, so every cp rank gets at least one."""
        return functional.pad(tensor, (0, max(0, self.me._geometry.cp - tensor.size(1))), value=filler)


def objective_for(model: Any, me: Rank) -> Plain:
    if is_causal(model):
        return Language(model, me)
    if family_of(model) and me._geometry.cp > 1:
        raise UsageError(
            f"Only a causal language model's sequences are shared over cp, not a {type(model).__name__}'s."
        )
    return Transformer(model, me) if family_of(model) else Plain(model, me)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide, targets, reduction="sum")
