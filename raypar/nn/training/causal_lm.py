"""How causal language models take a microbatch: their targets, packed documents, and sequences shared over cp."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypar.errors import UsageError
from raypar.nn.checks import token_ids
from raypar.nn.collectives import host
from raypar.nn.layers import chunked_head
from raypar.nn.layers.attention_interface import own_attention, windows_of
from raypar.nn.layers.context_parallel import gather_shares, own_share
from raypar.nn.models.families import generates, has_towers, is_causal, is_transformers, without_traces
from raypar.nn.models.lora import without_peft
from raypar.nn.models.transformers_plans import is_transformers_own, keeps_documents_apart, logits_are_elementwise
from raypar.nn.shards.info import info_of
from raypar.nn.shards.inventory import is_fsdp, unwrapped
from raypar.nn.training import sequences
from raypar.nn.training.context_check import ContextParallelFindings, require_tokens_apart
from raypar.nn.training.head_probe import HeadProbe, can_skip_head
from raypar.nn.training.microbatches import Microbatch, map_tensors
from raypar.nn.training.objectives import (
    IGNORED,
    Objective,
    OwnLossObjective,
    TransformersObjective,
    first_output,
)
from raypar.patches import torch_internals
from raypar.rank.context import Rank
from raypar.util.attributes import replaced


def objective_for(outermost: nn.Module, me: Rank) -> Objective:
    """Choose the objective for the kind of a model, which may be inside PEFT or `torch.compile`."""
    model = without_peft(unwrapped(outermost))
    if generates(model):
        return CausalLMObjective(model, outermost, me)
    if not is_transformers(model):
        return Objective(model, outermost, me)
    if me.size("cp") > 1:
        raise sequences.no_context_parallel(f"a {type(model).__name__} is no causal language model")
    return OwnLossObjective(model, outermost, me)


class CausalLMObjective(TransformersObjective):
    """The objective of any causal language model.

    With `scores_tokens`, the result of its forward pass is the loss at each position that has a target, if the model
    allows. Its head then runs only on those positions, and in chunks.
    """

    chunk_logits = chunked_head.CHUNK_LOGITS
    temperature = 1.0
    score: Callable[..., Tensor] | None = None  # In the cross-entropy's place, such as `chunked_head.with_entropy`.

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        super().__init__(model, outermost, me)
        self._is_tried = is_transformers_own(model) and (is_causal(model) or logits_are_elementwise(model))
        self._is_tried &= not has_towers(model)
        ids = (getattr(model.config, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
        self._placeholders = torch.tensor([id for id in ids if id is not None], dtype=torch.int64, device="cpu")
        self._over_cp = ContextParallelFindings(False, False)
        self._windows = windows_of(model) if me.size("cp") > 1 and not is_causal(model) else {}
        self._has_own_attention = me.size("cp") > 1 or _has_usual_attention(model)
        me.group("cp")  # torch.compile finds only a group that has been made.

    @staticmethod
    def required(objective: Objective) -> CausalLMObjective:
        """Return the objective if it is a causal language model's, and otherwise raise."""
        if not isinstance(objective, CausalLMObjective):
            raise UsageError(f"logprobs needs a causal language model, not a {type(objective.model).__name__}.")
        return objective

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        return own_attention(self.model, sequences.attention) if self._has_own_attention else contextlib.nullcontext()

    def place_all(self, batches: list[Any]) -> list[Microbatch]:
        if self.me.size("cp") == 1:
            self._has_own_attention = _has_usual_attention(self.model)
        else:
            self._over_cp = require_tokens_apart(self.model, self.outermost, self.me, **self._without_routers)
        return super().place_all(batches)

    def place(self, batch: Any) -> Microbatch:
        if "input_ids" not in self._arguments(batch):
            raise UsageError("This model's batch is a dict with input_ids, and perhaps attention_mask and labels.")
        on_host = map_tensors({name: value for name, value in batch.items() if "pixel" not in name}, Tensor.cpu)
        ids = on_host["input_ids"]
        if len(self._placeholders):  # They stand for an image's features, and nothing is to predict them.
            is_placeholder = torch.isin(ids, self._placeholders)
            if on_host.keys().isdisjoint(("labels", "shift_labels")):
                mask = on_host.get("attention_mask", ~is_placeholder)
                on_host["labels"] = ids.masked_fill(is_placeholder | (mask == 0), IGNORED)
                batch = {**batch, "labels": on_host["labels"]}
            ids = ids.masked_fill(is_placeholder, 0)
        # On a GPU a wrong id would fail an assertion in a kernel, which no process survives.
        token_ids.require_ids(ids, self._vocabulary)
        if self.me.size("cp") > 1 and any(
            isinstance(value, Tensor) and value.shape[:2] != ids.shape
            for name, value in self._arguments(batch).items()
            if name not in ("attention_mask", "position_ids")
        ):
            raise sequences.no_context_parallel("this batch has more than tokens, such as images")
        are_apart = is_causal(self.model) or keeps_documents_apart(self.model) or self._has_own_attention
        if _first_tokens(on_host).any() and not are_apart:
            raise UsageError(
                f"These position_ids start again within a row, but a {type(self.model).__name__} may carry one "
                "document into the next. Give each its own row."
            )
        mask = on_host.get("attention_mask") if "position_ids" not in on_host else None
        if self._over_cp.positions_follow_mask and mask is not None and _resumes(mask).any():
            raise UsageError(
                f"A {type(self.model).__name__} works its positions out from the mask, which it does not get over cp. "
                "Pad on the right, or add position_ids to the batch: (attention_mask.cumsum(1) - 1).clamp(min=0)."
            )
        return super().place(batch)._replace(on_host=on_host)

    def forward(self, microbatch: Microbatch) -> Any:
        arguments = self._arguments(microbatch.on_device)
        if (mask := self._needed_mask(microbatch.on_host)) is None:
            arguments.pop("attention_mask", None)
        # `make test-models` has compared the losses of the models that are tried.
        is_tried = self._is_tried and "_loss_function" not in vars(self.model)
        if not is_tried and self.me.size("cp") == 1 and _has_plain_labels(microbatch.on_host):
            arguments |= self._labels_to_check(microbatch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_traces(self.model))
            if self._has_own_attention:
                arguments = self._for_own_attention(arguments, mask, microbatch.on_host, stack)
            run = functools.partial(self.outermost, **arguments, use_cache=False, **self._without_routers)
            skips_head = self.scores_tokens and "labels" not in arguments and can_skip_head(self.model)
            return self._scored(run, microbatch) if skips_head else run()

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        if self.me.size("cp") == 1:
            return first_output(result)
        return gather_shares(first_output(result), 1, self.me)[:, : microbatch.on_host["input_ids"].size(1)]

    def token_mask(self, microbatch: Microbatch) -> Tensor | None:
        mask = super().token_mask(microbatch)
        if self.me.size("cp") == 1:
            return mask
        return self._share(torch.ones_like(microbatch.on_device["input_ids"]) if mask is None else mask, 0)

    def count(self, microbatch: Microbatch) -> int | Tensor:
        return len(self._targets_here(microbatch)[0])

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        if getattr(self.model.config, "z_loss_coefficient", 0):
            raise UsageError("The default loss has no z-loss. Pass loss=, or load with z_loss_coefficient=0.")
        if self._over_cp.has_own_loss:
            raise UsageError(
                f"A {type(self.model).__name__}'s own loss is not the default cross-entropy. Pass loss=, a function of "
                "(output, microbatch) that returns (sum, count)."
            )
        losses = self._losses(result, microbatch)
        return self._compared((losses.sum(), len(losses)), result, microbatch)

    def logprobs(self, result: Any, microbatch: Microbatch) -> Tensor:
        """Return each token's log-probability, in the shape of `input_ids`; or the rows of `score`, signs turned."""
        if "shift_labels" in microbatch.on_host and microbatch.on_host["shift_labels"][:, -1].ne(IGNORED).any():
            raise UsageError(
                "Log-probabilities have no place for a target after a row's end. End shift_labels in -100."
            )
        losses = self._losses(result, microbatch)
        places = host.upload(self._targets_here(microbatch)[0], self.me.device)
        shape = self._share(microbatch.on_host["input_ids"], 0).shape
        own = losses.new_zeros(*losses.shape[:-1], shape.numel()).index_copy(-1, places, -losses).unflatten(-1, shape)
        whole = gather_shares(own, own.ndim - 1, self.me) if self.me.size("cp") > 1 else own
        # Each position has scored the token after it.
        return functional.pad(whole[..., : microbatch.on_host["input_ids"].size(1) - 1], (1, 0))

    def _labels_to_check(self, microbatch: Microbatch) -> dict[str, Tensor]:
        """Return the labels with which the model works out its own loss, until that has been compared with the default
        one.
        """
        batch = microbatch.on_device
        is_due = self.uses_default_loss and "labels" in batch and _form_of(microbatch.on_host) not in self._checked
        return {"labels": batch["labels"].long()} if is_due and not batch["labels"].is_floating_point() else {}

    def _compared(
        self, loss: tuple[Tensor, int | Tensor], result: Any, microbatch: Microbatch
    ) -> tuple[Tensor, int | Tensor]:
        """Return the default loss, once it is known to be the model's own."""
        theirs = result.get("loss") if isinstance(result, Mapping) else None
        if theirs is not None and (keys := _form_of(microbatch.on_host)) not in self._checked and loss[1]:
            ours = loss[0].detach() / loss[1]
            tolerance = 1e-4 if first_output(result).itemsize > 2 and theirs.itemsize > 2 else 2e-2
            if (theirs.detach() - ours).abs() > tolerance * ours.abs() + 1e-6:
                raise UsageError(
                    f"On a batch with {', '.join(sorted(keys))}, a {type(self.model).__name__}'s own loss is "
                    f"{theirs.item():.4f}, but the default cross-entropy is {ours.item():.4f}. Pass loss=, a function of "
                    "(output, microbatch) that returns (sum, count)."
                )
            self._checked.add(keys)
        return loss

    def _scored(self, run: Callable[[], Any], microbatch: Microbatch) -> Any:
        """Run the model without its head, and return the losses; or on an earlier stage, what it returns."""
        head, probe = self.model.get_output_embeddings(), HeadProbe()

        def score(result: Any) -> Any:
            if probe.hidden is None:
                return result
            del head.forward
            hidden, targets = self._at_targets(probe.hidden, microbatch)
            squash = probe.squash_of(first_output(result)).at(self.temperature)
            if self.score is not None:
                return chunked_head.by_tokens(self.score, head, hidden, targets, squash, self.chunk_logits)
            return chunked_head.head_losses(head, hidden, targets, squash, self.chunk_logits, self.is_compiled)

        with replaced(head, "forward", probe.forward):
            if not (is_fsdp(self.model) or is_fsdp(unwrapped(self.outermost))):
                return score(run())
            # FSDP keeps the head's weight gathered only within the model's forward pass.
            forward, outside_graphs = self.model.forward, torch_internals.disable_dynamo(score)
            with replaced(self.model, "forward", functools.partial(_chained, forward, outside_graphs)):
                return run()

    def _losses(self, result: Any, microbatch: Microbatch) -> Tensor:
        """Return the loss at each of this rank's positions that has a target."""
        if isinstance(result, Tensor):
            return result
        logits, targets = self._at_targets(first_output(result), microbatch)
        score = self.score or chunked_head.cross_entropy
        return score(logits, targets, chunked_head.UNCHANGED.at(self.temperature))

    def _at_targets(self, values: Tensor, microbatch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return the rows of `[batch, tokens, size]` values whose positions have a target, and those targets."""
        places, targets = host.upload(torch.stack(self._targets_here(microbatch)), self.me.device)
        return values.flatten(0, 1).index_select(0, places), targets

    def _targets_here(self, microbatch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return this rank's positions that have a target, counted through all rows, and those targets; on the host."""
        targets = self._share(_next_tokens(microbatch.on_host), IGNORED).flatten()
        places = targets.ne(IGNORED).nonzero().flatten()
        token_ids.require_ids(targets := targets[places].long(), self._vocabulary)
        return places, targets

    @property
    def _vocabulary(self) -> int:
        return self.model.config.get_text_config().vocab_size  # type: ignore[no-any-return]

    @property
    def _without_routers(self) -> dict[str, bool]:
        """The option that keeps the model from adding its own load-balancing loss.

        The model would work out a load-balancing loss from this stage's routers alone, and may have none.
        """
        return {"output_router_logits": False} if getattr(self.model.config, "output_router_logits", False) else {}

    def _needed_mask(self, batch: Any) -> Tensor | None:
        """Return a batch's `attention_mask`, unless the model is to run without it."""
        mask: Tensor | None = batch.get("attention_mask")
        if mask is None or mask.shape != batch["input_ids"].shape:
            return mask
        resumes = _resumes(mask)
        # transformers keeps documents apart only if there is no mask. Padding at a row's ends needs none then.
        if _first_tokens(batch).any():
            if batch["position_ids"][:, 1:][resumes].any():
                raise UsageError("In packed rows, the position_ids must start at 0 after any padding.")
            return None
        # Padding on the right changes only its own positions' outputs. Without a mask, flash attention can run.
        if self.scores_tokens and self._has_own_attention and not resumes.any():
            is_scored = _next_tokens(batch).ne(IGNORED)[mask == 0].any()
            return mask if is_scored else torch.ones_like(mask)
        return mask

    def _for_own_attention(
        self, arguments: dict[str, Any], mask: Tensor | None, batch: Any, stack: contextlib.ExitStack
    ) -> dict[str, Any]:
        """Cut the arguments down to this cp rank's tokens, and describe the whole rows in the place of their mask."""
        rows, tokens = batch["input_ids"].shape
        length = max(tokens, self.me.size("cp"))
        if mask is not None and mask.ndim != 2:
            if self.me.size("cp") > 1:
                raise UsageError(
                    "Over cp, attention_mask has one number for each token. Pack documents by position_ids."
                )
            return arguments | {"raypar_sequences": sequences.Sequences(length, None, {}, self.me)}
        arguments.pop("attention_mask", None)
        positions = batch.get("position_ids")
        if self.me.size("cp") > 1:
            arguments.setdefault("position_ids", torch.arange(tokens, device=self.me.device)[None])
            arguments = {name: self._share(value, 0) for name, value in arguments.items()}
            highest = tokens - 1 if positions is None else int(positions.max())
            stack.enter_context(sequences.rotating_as_far_as(self.model, highest))
        reach = sequences.reach_of(mask, positions, rows, length)
        return arguments | {"raypar_sequences": sequences.Sequences(length, reach, self._windows, self.me)}

    def _share(self, tensor: Tensor, filler: int) -> Tensor:
        """Return this cp rank's share of the tokens. It is padded to one, since transformers cannot run on none."""
        padded = functional.pad(tensor, (0, max(0, self.me.size("cp") - tensor.size(1))), value=filler)
        return own_share(padded, 1, self.me).contiguous()


def _chained(first: Callable[..., Any], second: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return second(first(*args, **kwargs))


def _has_usual_attention(model: Any) -> bool:
    """Whether a model is of a known family, and all its layers attend causally, through transformers' own modules."""
    if not (is_causal(model) and is_transformers_own(model)) or model.config._attn_implementation != "sdpa":
        return False
    usual = [
        module
        for module in model.modules()
        if vars(module).get("is_causal") and is_transformers_own(module) and "forward" not in vars(module)
    ]
    stages = info_of(model).stages
    layers = sum(map(len, stages.chunks.values())) if stages else model.config.num_hidden_layers
    return len(usual) == layers and getattr(model.config, "is_causal", True) and not model.config.output_attentions


def _resumes(mask: Tensor) -> Tensor:
    """Say which tokens, from the second on, come right after padding."""
    return (mask[:, 1:] != 0) & (mask[:, :-1] == 0)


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


def _form_of(batch: Any) -> frozenset[str]:
    """A batch's keys, and whether it has labels on padding, which some models leave out of their loss."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    has_both = mask is not None and labels is not None and mask.shape == labels.shape
    return frozenset([*batch, *["labels on padding"] * bool(has_both and labels[mask == 0].ne(IGNORED).any())])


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
