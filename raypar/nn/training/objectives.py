"""How each kind of model takes a microbatch, and what its loss is."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives import host
from raypar.nn.layers.chunked_head import cross_entropy
from raypar.nn.shards.inventory import is_fsdp
from raypar.nn.training.microbatches import Microbatch, map_tensors, rows_of
from raypar.nn.training.own_loss import LossWatch
from raypar.rank.context import Rank

Loss = Callable[[Any, Any], tuple[Tensor, int | Tensor]]
IGNORED = -100
# transformers would use these, but they describe a whole batch, and so cannot be cut into microbatches.
_REFUSED = (
    *("num_items_in_batch", "ignore_index", "logits_to_keep", "cache_position", "is_causal"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)


class Objective:
    """Calls a module of the user's on a microbatch, which is its input, a tuple of that and the targets, or its keywords.

    Subclasses do the same for the kinds of model in transformers.
    """

    uses_default_loss = False
    scores_tokens = False  # Whether only a language model's losses are wanted, and not its logits.
    is_compiled = False
    counts_ahead = True  # Whether `count` knows the default loss's number of terms before the model has run.
    is_in_parts = True  # Whether the step's batch is cut over microbatches or replicas.

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        self.model = model
        self.outermost = outermost  # What is called: the model, or PEFT or `torch.compile` around it.
        self.me = me

    def prepared(self) -> contextlib.AbstractContextManager[Any]:
        """A context for the model's passes."""
        return contextlib.nullcontext()

    def place_all(self, batches: list[Any]) -> list[Microbatch]:
        """Put microbatches on the device. An empty one stays, since it still takes part in its layers' collectives."""
        placed = [self.place(batch) for batch in batches]
        if placed and self._is_fully_sharded:
            empty = map_tensors(batches[0], lambda tensor: tensor[:0])
            placed += [self.place(empty)._replace(is_filler=True)] * self._missing(len(placed))
        return placed

    def place(self, batch: Any) -> Microbatch:
        return Microbatch(map_tensors(batch, lambda tensor: host.upload(tensor, self.me.device)))

    def forward(self, microbatch: Microbatch) -> Any:
        """Call the model."""
        if not isinstance(batch := microbatch.on_device, Mapping):
            return self.outermost(batch[0] if isinstance(batch, tuple) else batch)
        taken = inspect.signature(type(self.model).forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        if not (
            arguments := {
                name: value for name, value in batch.items() if name in taken or (takes_any and name != "labels")
            }
        ):
            raise UsageError(
                f"A {type(self.model).__name__} takes none of this batch's keys, {', '.join(batch)}. Name them as its "
                "forward does, or pass a tuple that starts with its input."
            )
        return self.outermost(**arguments)

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        """Return what the user's loss function, or the caller, gets of the model's result."""
        return result

    def token_mask(self, microbatch: Microbatch) -> Tensor | None:
        """Say which of the tokens that this rank's layers get are no padding, unless all are."""
        return microbatch.on_device.get("attention_mask")  # type: ignore[no-any-return]

    def count(self, microbatch: Microbatch) -> int | Tensor:
        """Return the number of terms that the default loss will have."""
        return (self._classes(microbatch) != IGNORED).sum()

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        """Return the default loss, as a sum and a count."""
        targets = self._classes(microbatch)
        output = self.output(result, microbatch)
        logits = output if isinstance(output, Tensor) else first_output(output)
        return cross_entropy(logits.flatten(0, -2), targets.flatten()).sum(), self.count(microbatch)

    @property
    def _is_fully_sharded(self) -> bool:
        return any(map(is_fsdp, self.outermost.modules()))

    def _missing(self, count: int) -> int:
        """Return how many microbatches this replica has fewer than the one with most."""
        return max(host.all_sizes(count, self.me, "dp")) - count

    def _classes(self, microbatch: Microbatch) -> Tensor:
        targets = self._targets(microbatch.on_device)
        if targets is None or targets.is_floating_point():
            raise UsageError(
                "The default loss needs class numbers: labels in a dict, or (inputs, targets) for a Sequential. "
                "For any other, pass loss=, a function of (output, microbatch) that returns (sum, count)."
            )
        return targets

    def _targets(self, batch: Any) -> Tensor | None:
        if isinstance(batch, Mapping):
            return batch.get("labels")
        return batch[1] if isinstance(batch, tuple) and len(batch) == 2 else None


class TransformersObjective(Objective):
    """What the objectives of Hugging Face's models share. A microbatch is a dict of the model's arguments."""

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        super().__init__(model, outermost, me)
        # The batch's other keys are for the loss. `seq_idx` numbers packed documents for state-space layers.
        taken = (inspect.signature(module.forward).parameters for module in (model, model.base_model))
        self._taken = {"position_ids", "seq_idx"}.union(*taken) - {"labels", "shift_labels"}
        self._checked: set[frozenset[str]] = set()  # The forms of batch on which its own loss has been the default one.

    def place_all(self, batches: list[Any]) -> list[Microbatch]:
        """Put microbatches on the device, without empty ones, and with fillers where needed.

        transformers cannot run on no rows. Replicas that hold each other's weights must run equally often.
        """
        placed = [self.place(batch) for batch in batches if rows_of(batch)]
        layout = self.me.layout
        if layout.dp > 1 and (layout.ep > 1 or layout.groups("etp") != layout.groups("tp") or self._is_fully_sharded):
            filler = self.place(self._filler_like(batches))._replace(is_filler=True)
            placed += [filler] * self._missing(len(placed))
        return placed

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        return first_output(result)

    def _filler_like(self, batches: list[Any]) -> Any:
        """Make a batch of one row that counts for nothing."""
        return {"input_ids": torch.zeros(1, 1, dtype=torch.int64)}

    def _arguments(self, batch: Any) -> dict[str, Any]:
        """Pick the keys of a batch that the model's forward pass takes."""
        if not isinstance(batch, Mapping) or self._taken.isdisjoint(batch.keys() - {"attention_mask"}):
            raise UsageError(f"This model's batch is a dict with {self.model.main_input_name}, and perhaps labels.")
        if refused := [name for name in _REFUSED if name in batch]:
            raise UsageError(
                f"A batch cannot have {refused[0]}. Leave it out: raypar counts the tokens itself, reads packed documents "
                "from position_ids, and ignores labels of -100."
            )
        return {name: value for name, value in batch.items() if name in self._taken}


class OwnLossObjective(TransformersObjective):
    """The objective of any Hugging Face model but a causal language model: the loss that it works out itself.

    Where that has once been the cross-entropy of its labels, raypar computes it from then on, and watches nothing.
    """

    counts_ahead = False

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        super().__init__(model, outermost, me)
        self._watch: LossWatch | None = None
        self._settings = {"use_cache": False} if "use_cache" in self._taken else {}
        self._has_labels = "labels" in inspect.signature(type(model).forward).parameters

    def forward(self, microbatch: Microbatch) -> Any:
        batch = microbatch.on_device
        if "shift_labels" in batch and self.uses_default_loss:
            raise UsageError(
                f"shift_labels is for causal language models, not a {type(self.model).__name__}. Pass loss=."
            )
        is_watched = self.uses_default_loss and _form_of(batch) not in self._checked
        self._watch = LossWatch() if is_watched else None
        arguments = self._settings | self._arguments(batch)
        # An encoder-decoder makes its decoder's input from the labels.
        if "labels" in batch and self._has_labels and (is_watched or self.model.config.is_encoder_decoder):
            arguments["labels"] = batch["labels"]
        for name, value in arguments.items():
            if isinstance(value, Tensor) and not value.is_floating_point():  # Some models write to their token ids.
                arguments[name] = value.to(torch.int64 if name == "labels" else value.dtype, copy=True)
        with self._watch or contextlib.nullcontext():
            return self.outermost(**arguments)

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        own = result.get("loss") if isinstance(result, Mapping) and self._watch else None
        if own is None or self._watch is None:
            return super().loss(result, microbatch)
        count, labels = self._watch.count_of(own), microbatch.on_device.get("labels")
        # With no targets, as in CLIP's, the rows of a batch may be one another's classes.
        has_targets = any(name.endswith(("labels", "label", "_positions")) for name in microbatch.on_device)
        if count is None or not has_targets:
            if self.is_in_parts:
                raise UsageError(
                    f"A {type(self.model).__name__}'s own loss is no plain mean over its targets, so its parts over "
                    "microbatches and replicas would not add up to the batch's. Pass loss=, a function of "
                    "(output, microbatch) that returns (sum, count)."
                )
            return own, 1
        logits = first_output(result)
        if (
            count
            and isinstance(labels, Tensor)
            and not labels.is_floating_point()
            and logits.shape[:-1] == labels.shape
        ):
            total, terms = super().loss(result, microbatch)
            if terms == count and torch.isclose(total.float(), own.float() * count, rtol=1e-5):
                self._checked.add(_form_of(microbatch.on_device))
                return total, terms
        return own * (count or 1), int(count)

    def _filler_like(self, batches: list[Any]) -> Any:
        fields = {name: value for name, value in (batches[0] if batches else {}).items() if isinstance(value, Tensor)}
        if not fields:
            return super()._filler_like(batches)
        return {name: value.new_full((1, *value.shape[1:]), "mask" in name) for name, value in fields.items()}


def _form_of(batch: Mapping[str, Any]) -> frozenset[str]:
    """All that may decide which loss a model takes: a batch's keys, and its labels' type and dimensions."""
    labels = batch.get("labels")
    return frozenset([*batch, f"{labels.dtype} {labels.ndim}" if isinstance(labels, Tensor) else ""])


def no_loss(result: Any) -> Tensor:
    """Return a filler's loss: zero, with a backward pass through the whole model."""
    zero: Tensor = (result if isinstance(result, Tensor) else result[0]).sum() * 0
    return zero


def first_output(result: Any) -> Any:
    """Return a model's logits or hidden state: its first result that is not its loss."""
    if not isinstance(result, Mapping):
        return result[0]
    return next(value for name, value in result.items() if not name.startswith("loss"))
