"""How causal language models take a microbatch: their targets, packed documents, and sequences shared over cp."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raypar.errors import UsageError
from raypar.nn.checks import token_ids
from raypar.nn.collectives import host
from raypar.nn.layers.attention_interface import own_attention, window_mask
from raypar.nn.layers.context_parallel import attend_across, gather_shares, own_share
from raypar.nn.layers.linear import ColumnLinear
from raypar.nn.layers.loss import token_losses
from raypar.nn.models.families import family_of, is_causal, is_transformers
from raypar.nn.models.transformers_plans import keeps_documents_apart, logits_are_elementwise
from raypar.nn.training.microbatches import Microbatch, map_tensors
from raypar.nn.training.objectives import (
    IGNORED,
    EncoderDecoderObjective,
    Objective,
    TransformersObjective,
    cross_entropy,
    first_output,
)
from raypar.rank.context import Rank


def objective_for(model: Any, me: Rank) -> Objective:
    """Choose the objective for a model's kind."""
    if is_causal(model):
        return KnownCausalLMObjective(model, me)
    if not is_transformers(model):
        return Objective(model, me)
    if me.size("cp") > 1:
        raise UsageError(
            f"Only a causal language model's sequences are shared over cp, and only in the Llama family and GPT-2, "
            f"not a {type(model).__name__}'s."
        )
    if family_of(model) or not model.can_generate():
        return TransformersObjective(model, me)
    return EncoderDecoderObjective(model, me) if model.config.is_encoder_decoder else CausalLMObjective(model, me)


class CausalLMObjective(TransformersObjective):
    """The objective of any causal language model. Its own forward pass makes the logits, which it may scale or cap."""

    @staticmethod
    def required(objective: Objective) -> CausalLMObjective:
        """Return the objective if it is a causal language model's, and otherwise raise."""
        if not isinstance(objective, CausalLMObjective):
            raise UsageError(f"logprobs needs a causal language model, not a {type(objective.model).__name__}.")
        return objective

    def place(self, batch: Any) -> Microbatch:
        on_host = map_tensors(batch, Tensor.cpu)
        # On a GPU a wrong id would fail an assertion in a kernel, which no process survives.
        token_ids.require_ids(self._arguments(on_host)["input_ids"], self._vocabulary)
        if _first_tokens(on_host).any() and not (is_causal(self.model) or keeps_documents_apart(self.model)):
            raise UsageError(
                f"These position_ids start again within a row, but a {type(self.model).__name__} may carry one "
                "document into the next. Give each its own row."
            )
        return super().place(batch)._replace(on_host=on_host)

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        arguments = self._unmasked_if_packed(microbatch)
        # `make test-models` has compared the losses of the models whose logits may stay sharded.
        if not logits_are_elementwise(self.model) and _has_plain_labels(microbatch.on_host):
            arguments |= self._labels_to_check(microbatch)
        with self._ungathered():
            return self.model(**arguments, use_cache=False, **self._without_routers)

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        if (head := self._sharded_head) is None:
            return first_output(result)
        return head.gathered(first_output(result))

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        if getattr(self.model.config, "z_loss_coefficient", 0):
            raise UsageError("The default loss has no z-loss. Pass loss=, or load with z_loss_coefficient=0.")
        losses, _ = self._losses(result, microbatch)
        return self._compared((losses.sum(), len(losses)), result, microbatch)

    def logprobs(self, result: Any, microbatch: Microbatch) -> Tensor:
        """Return each token's log-probability, in the shape of `input_ids`."""
        if "shift_labels" in microbatch.on_host and microbatch.on_host["shift_labels"][:, -1].ne(IGNORED).any():
            raise UsageError(
                "Log-probabilities have no place for a target after a row's end. End shift_labels in -100."
            )
        losses, places = self._losses(result, microbatch)
        shape = first_output(result).shape[:2]
        own = losses.new_zeros(shape.numel()).index_copy(0, places, -losses).view(shape)
        whole = gather_shares(own, 1, self.me) if self.me.size("cp") > 1 else own
        # Each position has scored the token after it.
        return functional.pad(whole[:, : microbatch.on_host["input_ids"].size(1) - 1], (1, 0))

    def _losses(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return the loss at each of this rank's positions that has a target; and which those are, counted through all
        rows.
        """
        targets = self._share(_next_tokens(microbatch.on_host), IGNORED).flatten()
        places = targets.ne(IGNORED).nonzero().flatten()
        targets = targets[places].long()
        token_ids.require_ids(targets, self._vocabulary)
        places, targets = host.upload(torch.stack([places, targets]), self.me.device)
        logits = self._logits(first_output(result).flatten(0, 1).index_select(0, places))
        if self._sharded_head is None:
            return cross_entropy(logits, targets), places
        return token_losses(logits, targets, IGNORED, self.me), places

    def _logits(self, outputs: Tensor) -> Tensor:
        """Turn the model's outputs into logits: those of this rank's classes, if the head is sharded."""
        return outputs

    @property
    def _sharded_head(self) -> ColumnLinear | None:
        """The head, unless the whole vocabulary has to be gathered."""
        head = self.model.get_output_embeddings()
        return head if isinstance(head, ColumnLinear) and head.gather and logits_are_elementwise(self.model) else None

    @contextlib.contextmanager
    def _ungathered(self) -> Iterator[None]:
        """In this block a sharded head returns only this rank's classes."""
        if (head := self._sharded_head) is None:
            yield
            return
        try:
            head.gather = False
            yield
        finally:
            head.gather = True

    @property
    def _vocabulary(self) -> int:
        return self.model.config.get_text_config().vocab_size  # type: ignore[no-any-return]

    @property
    def _without_routers(self) -> dict[str, bool]:
        """The option that keeps the model from adding its own load-balancing loss.

        The model would work out a load-balancing loss from this stage's routers alone, and may have none.
        """
        return {"output_router_logits": False} if getattr(self.model.config, "output_router_logits", False) else {}

    def _unmasked_if_packed(self, microbatch: Microbatch) -> dict[str, Any]:
        """Return the model's arguments, without `attention_mask` if rows hold several documents.

        transformers keeps documents apart only if there is no mask. Padding at a row's ends needs none then.
        """
        arguments = self._arguments(microbatch.on_device)
        mask = microbatch.on_host.get("attention_mask")
        if mask is not None and _first_tokens(microbatch.on_host).any():
            resumes = (mask[:, 1:] != 0) & (mask[:, :-1] == 0)
            if microbatch.on_host["position_ids"][:, 1:][resumes].any():
                raise UsageError("In packed rows, the position_ids must start at 0 after any padding.")
            del arguments["attention_mask"]
        return arguments

    def _share(self, tensor: Tensor, filler: int) -> Tensor:
        """Return this cp rank's share of the tokens."""
        return own_share(self._padded(tensor, filler), 1, self.me).contiguous()

    def _padded(self, tensor: Tensor, filler: int) -> Tensor:
        """Pad a sequence so that every cp rank gets a token, since transformers cannot run on none."""
        return functional.pad(tensor, (0, max(0, self.me.size("cp") - tensor.size(1))), value=filler)


class KnownCausalLMObjective(CausalLMObjective):
    """The objective of a family that raypar knows.

    Its sequences are shared over cp, and its head runs only on the positions that count.
    """

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        return own_attention(self.model) if self.me.size("cp") > 1 else contextlib.nullcontext()

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        arguments = self._unmasked_if_packed(microbatch)
        if self.me.size("cp") > 1:
            arguments = self._own(arguments, microbatch.on_host)
        return self.model.base_model(**arguments, use_cache=False)

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        logits = self.model.lm_head(first_output(result))
        if self.me.size("cp") == 1:
            return logits
        return gather_shares(logits, 1, self.me)[:, : microbatch.on_host["input_ids"].size(1)]

    def _logits(self, outputs: Tensor) -> Tensor:
        head = self._sharded_head
        return head.local(outputs) if head else self.model.lm_head(outputs)

    @property
    def _sharded_head(self) -> ColumnLinear | None:
        return self.model.lm_head if isinstance(self.model.lm_head, ColumnLinear) else None

    def _own(self, arguments: dict[str, Any], on_host: Any) -> dict[str, Any]:
        """Cut the arguments down to this cp rank's tokens, and add the attention that reaches the others'."""
        ids = arguments["input_ids"]
        seen = arguments.pop("attention_mask", None)
        positions = arguments.setdefault("position_ids", torch.arange(ids.size(1), device=ids.device)[None])
        length = max(ids.size(1), self.me.size("cp"))
        allowed = None
        if seen is not None and seen.ndim != 2:
            raise UsageError("Over cp, attention_mask has one number for each token. Pack documents by position_ids.")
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


def _first_tokens(batch: Any) -> Tensor:
    """Where a packed document starts after another one in its row."""
    real = torch.ones_like(batch["input_ids"], dtype=torch.bool)
    if "position_ids" not in batch or batch["position_ids"].shape != real.shape:
        return ~real
    if (mask := batch.get("attention_mask")) is not None:
        if mask.shape != real.shape:  # The caller's own mask says what attends to what.
            return ~real
        real = mask != 0
    positions = batch["position_ids"]
    starts_again = functional.pad((positions.diff() < 0) & real[:, :-1], (1, 0))
    first: Tensor = ((positions == 0) | starts_again) & real & (real.cumsum(1) > 1)
    return first


def _has_plain_labels(batch: Any) -> bool:
    """Whether transformers' own loss would read this batch's labels as raypar does."""
    return "shift_labels" not in batch and not _first_tokens(batch).any()


def _next_tokens(batch: Any) -> Tensor:
    """Each position's target. `shift_labels` are those already, and take the place of `labels`, as in transformers."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    labels: Tensor | None = batch.get(name)
    if labels is None:
        labels = batch["input_ids"]
        if (positions := batch.get("position_ids")) is not None and positions.shape == labels.shape:
            labels = labels.masked_fill(positions == 0, IGNORED)  # Nothing predicts a document's first token.
        mask = batch.get("attention_mask")
        labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
    if labels.shape != batch["input_ids"].shape:
        raise UsageError(
            f"{name} must have input_ids' shape, {list(batch['input_ids'].shape)}, not {list(labels.shape)}."
        )
    if name == "shift_labels":
        return labels
    labels = labels.masked_fill(_first_tokens(batch), IGNORED)  # No document predicts the next one.
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
