"""How each kind of model takes a microbatch, and what its loss is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.nn.core import host
from raypar.nn.core.attention import own_attention, window_mask
from raypar.nn.layers.context import attend_across, gather_shares, own_share
from raypar.nn.layers.loss import token_losses
from raypar.nn.models.families import family_of, is_causal, is_transformers
from raypar.rank.context import Rank

Loss = Callable[[Any, Any], tuple[Tensor, int | Tensor]]
IGNORED = -100


class Microbatch(NamedTuple):
    on_device: Any
    on_host: Any = None  # For a language model: the same, for decisions that would else wait for the device.


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, Mapping):
        return {name: change(each) for name, each in batch.items()}
    return tuple(map(change, batch)) if isinstance(batch, tuple) else change(batch)


class Plain:
    """A `Sequential`. A microbatch is its input, or a tuple of the input and the targets."""

    runs_on_nothing = True  # An empty share still takes part in its layers' collectives.

    def __init__(self, model: Any, me: Rank) -> None:
        self.model = model
        self.me = me

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def place(self, batch: Any) -> Microbatch:
        return Microbatch(map_tensors(batch, lambda tensor: host.upload(tensor, self.me.device)))

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        batch = microbatch.on_device
        if isinstance(batch, Mapping):
            raise UsageError("A Sequential's batch is a tensor, or a tuple that starts with its input; not a dict.")
        return self.model(hidden if hidden is not None else batch[0] if isinstance(batch, tuple) else batch)

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        return result

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        targets = self._targets(microbatch.on_device)
        if targets is None or targets.is_floating_point():
            raise UsageError(
                "The default loss needs class numbers: labels in a dict, or (inputs, targets) for a Sequential. "
                "For any other, pass loss=, a function of (output, microbatch) that returns (sum, count)."
            )
        logits = self.output(result, microbatch).flatten(0, -2)
        return _summed_loss(logits, targets.flatten()), (targets != IGNORED).sum()

    def _targets(self, batch: Any) -> Tensor | None:
        return batch[1] if isinstance(batch, tuple) and len(batch) == 2 else None


class Transformer(Plain):
    """A Hugging Face model. A microbatch is a dict of its arguments, with `labels`."""

    runs_on_nothing = False

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        return self.model(**self._arguments(microbatch.on_device))

    def output(self, result: Any, microbatch: Microbatch) -> Any:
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

    def place(self, batch: Any) -> Microbatch:
        on_host = map_tensors(batch, Tensor.cpu)
        # On a GPU a wrong id would fail an assertion in a kernel, which no process survives.
        host.require_ids(self._arguments(on_host)["input_ids"], self.model.config.vocab_size)
        return super().place(batch)._replace(on_host=on_host)

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        arguments = self._own(microbatch) if self.me._geometry.cp > 1 else self._arguments(microbatch.on_device)
        return self.model.base_model(**arguments, use_cache=False)

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        logits = self.model.lm_head(result[0])
        if self.me._geometry.cp == 1:
            return logits
        return gather_shares(logits, 1, self.me)[:, : microbatch.on_host["input_ids"].size(1)]

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        head = self.model.lm_head
        targets = self._share(_next_tokens(microbatch.on_host), IGNORED)
        counted = targets.flatten().ne(IGNORED).nonzero().flatten()
        targets = targets.flatten()[counted].long()
        host.require_ids(targets, self.model.config.vocab_size)
        counted, targets = host.upload(torch.stack([counted, targets]), self.me.device)
        hidden = result[0].flatten(0, 1).index_select(0, counted)
        if hasattr(head, "local"):
            return token_losses(head.local(hidden), targets, IGNORED, self.me).sum(), len(targets)
        return _summed_loss(head(hidden), targets), len(targets)

    def _own(self, microbatch: Microbatch) -> dict[str, Any]:
        arguments = self._arguments(microbatch.on_device)
        on_host = microbatch.on_host
        ids = arguments["input_ids"]
        seen = arguments.pop("attention_mask", None)
        positions = arguments.setdefault("position_ids", torch.arange(ids.size(1), device=ids.device)[None])
        length = max(ids.size(1), self.me._geometry.cp)
        allowed = None
        if seen is not None:
            allowed = None if on_host["attention_mask"].all() else self._padded(seen, 0).bool()[:, None, None, :]
        elif "position_ids" in on_host and (on_host["position_ids"].diff() != 1).any():
            # Packed sequences, as transformers reads them.
            document = self._padded(functional.pad((positions.diff() != 1).cumsum(1), (1, 0)), 0)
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


class OtherLanguage(Transformer):
    """A causal language model of no known family. Its own forward pass makes the logits, which it may scale or cap."""

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        return self.model(**self._arguments(microbatch.on_device), use_cache=False)

    def place(self, batch: Any) -> Microbatch:
        host.require_ids(self._arguments(batch)["input_ids"].cpu(), self.model.config.get_text_config().vocab_size)
        return super().place(batch)

    def _targets(self, batch: Any) -> Tensor | None:
        return _next_tokens(batch)


def objective_for(model: Any, me: Rank) -> Plain:
    if is_causal(model):
        return Language(model, me)
    if not is_transformers(model):
        return Plain(model, me)
    if me._geometry.cp > 1:
        raise UsageError(
            f"Only a causal language model's sequences are shared over cp, and only in the Llama family and GPT-2, "
            f"not a {type(model).__name__}'s."
        )
    if getattr(model.config, "output_router_logits", False):
        raise UsageError(
            "A pipeline would leave out the experts' auxiliary loss. Load with output_router_logits=False."
        )
    return OtherLanguage(model, me) if not family_of(model) and model.can_generate() else Transformer(model, me)


def _next_tokens(batch: Any) -> Tensor:
    """Each position's target."""
    labels = batch.get("labels")
    if labels is None:
        labels = batch["input_ids"]
        mask = batch.get("attention_mask")
        labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
    if labels.shape != batch["input_ids"].shape:
        raise UsageError(
            f"labels must have input_ids' shape, {list(batch['input_ids'].shape)}, not {list(labels.shape)}."
        )
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide, targets, reduction="sum")
