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
from raypar.rank.context import Rank

Loss = Callable[[Any, Any], tuple[Tensor, int | Tensor]]
IGNORED = -100
# transformers would use these, but they describe a whole batch, and so cannot be cut into microbatches.
_REFUSED = (
    *("num_items_in_batch", "ignore_index", "logits_to_keep", "cache_position", "is_causal"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)


class Objective:
    """Calls a module of the user's on a microbatch, which is its input, or a tuple of the input and the targets.

    Subclasses do the same for the kinds of model in transformers.
    """

    uses_default_loss = False
    scores_tokens = False  # Whether only a language model's losses are wanted, and not its logits.
    is_compiled = False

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

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        """Call the model. `hidden` is the last stage's output, on any stage but the first."""
        batch = microbatch.on_device
        if isinstance(batch, Mapping):
            raise UsageError(
                f"A {type(self.model).__name__}'s batch is a tensor, or a tuple that starts with its input; not a dict."
            )
        if hidden is not None and isinstance(self.model, torch.nn.Sequential):
            return self.outermost(hidden)
        return self.outermost(batch[0] if isinstance(batch, tuple) else batch)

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
        logits = self.output(result, microbatch).flatten(0, -2)
        return cross_entropy(logits, targets.flatten()).sum(), self.count(microbatch)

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
        return batch[1] if isinstance(batch, tuple) and len(batch) == 2 else None


class TransformersObjective(Objective):
    """The objective of a Hugging Face model. A microbatch is a dict of its arguments, with `labels`."""

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        super().__init__(model, outermost, me)
        # The batch's other keys are for the loss. `seq_idx` numbers packed documents for state-space layers.
        taken = (inspect.signature(module.forward).parameters for module in (model, model.base_model))
        self._taken = {"position_ids", "seq_idx"}.union(*taken) - {"labels", "shift_labels"}
        self._checked: set[frozenset[str]] = set()  # The sets of keys on which its own loss has been the default one.

    def place_all(self, batches: list[Any]) -> list[Microbatch]:
        """Put microbatches on the device, without empty ones, and with fillers where needed.

        transformers cannot run on no rows. Replicas that hold each other's weights must run equally often.
        """
        placed = [self.place(batch) for batch in batches if rows_of(batch)]
        layout = self.me.layout
        if layout.dp > 1 and (layout.ep > 1 or layout.groups("etp") != layout.groups("tp") or self._is_fully_sharded):
            filler = self.place({"input_ids": torch.zeros(1, 1, dtype=torch.int64)})._replace(is_filler=True)
            placed += [filler] * self._missing(len(placed))
        return placed

    def forward(self, microbatch: Microbatch, hidden: Tensor | None) -> Any:
        return self.outermost(**self._arguments(microbatch.on_device) | self._labels_to_check(microbatch))

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        return first_output(result)

    def count(self, microbatch: Microbatch) -> int | Tensor:
        if "shift_labels" in microbatch.on_device:
            raise UsageError(
                f"shift_labels is for causal language models, not a {type(self.model).__name__}. Pass loss=."
            )
        return super().count(microbatch)

    def loss(self, result: Any, microbatch: Microbatch) -> tuple[Tensor, int | Tensor]:
        return self._compared(super().loss(result, microbatch), result, microbatch)

    def _labels_to_check(self, microbatch: Microbatch) -> dict[str, Tensor]:
        """Return the labels with which the model works out its own loss, until that has been compared with the default
        one.
        """
        batch = microbatch.on_device
        is_due = self.uses_default_loss and "labels" in batch and frozenset(batch) not in self._checked
        return {"labels": batch["labels"].long()} if is_due and not batch["labels"].is_floating_point() else {}

    def _compared(
        self, loss: tuple[Tensor, int | Tensor], result: Any, microbatch: Microbatch
    ) -> tuple[Tensor, int | Tensor]:
        """Return the default loss, once it is known to be the model's own."""
        theirs = result.get("loss") if isinstance(result, Mapping) else None
        if theirs is not None and (keys := frozenset(microbatch.on_device)) not in self._checked and loss[1]:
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

    def _targets(self, batch: Any) -> Tensor | None:
        return batch.get("labels")  # type: ignore[no-any-return]

    def _arguments(self, batch: Any) -> dict[str, Any]:
        """Pick the keys of a batch that the model's forward pass takes."""
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UsageError("This model's batch is a dict with input_ids, and perhaps attention_mask and labels.")
        if refused := [name for name in _REFUSED if name in batch]:
            raise UsageError(
                f"A batch cannot have {refused[0]}. Leave it out: raypar counts the tokens itself, reads packed documents "
                "from position_ids, and ignores labels of -100."
            )
        return {name: value for name, value in batch.items() if name in self._taken}


class EncoderDecoderObjective(TransformersObjective):
    """The objective of an encoder-decoder, which makes its decoder's input from the labels unless the batch has that."""

    def __init__(self, model: Any, outermost: nn.Module, me: Rank) -> None:
        super().__init__(model, outermost, me)
        self._taken.add("labels")

    def output(self, result: Any, microbatch: Microbatch) -> Any:
        return result.logits


def no_loss(result: Any) -> Tensor:
    """Return a filler's loss: zero, with a backward pass through the whole model."""
    zero: Tensor = (result if isinstance(result, Tensor) else result[0]).sum() * 0
    return zero


def first_output(result: Any) -> Any:
    """Return a model's logits or hidden state: its first result that is not its loss."""
    return next(value for name, value in result.items() if name != "loss") if isinstance(result, Mapping) else result[0]
