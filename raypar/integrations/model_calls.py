"""Answering the calls that transformers' and TRL's trainers make to a model, with the outputs that each expects."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.integrations.whole_batch import PartOutputs, WholeBatch
from raypar.nn.layers import chunked_head
from raypar.nn.training.causal_lm import CausalLMObjective
from raypar.nn.training.microbatches import Microbatch
from raypar.nn.training.objectives import IGNORED
from raypar.nn.training.own_loss import LossWatch
from raypar.nn.training.router_loss import is_balanced
from raypar.patches.torch_internals import calls_going_to, pytree
from raypar.util.attributes import replaced

_OF_PACKED_ROWS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"  # position_ids say the same.


class ModelCalls:
    """Within `installed`, calling the model on any rank gives what it would in one process."""

    def __init__(self, model: nn.Module, in_bfloat16: bool) -> None:
        self.whole = WholeBatch(model)
        self._in_bfloat16 = in_bfloat16

    @contextlib.contextmanager
    def installed(self, skips_logits: bool) -> Iterator[None]:
        """With `skips_logits`, a language model that is given labels returns only its loss."""
        model = self.whole.model
        with calls_going_to(model, functools.partial(self._call, skips_logits)), contextlib.ExitStack() as stack:
            if generate := getattr(model, "generate", None):  # Every replica generates for the whole batch.
                stack.enter_context(replaced(model, "generate", functools.partial(self._as_usual, generate)))
            yield

    def _as_usual(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with calls_going_to(self.whole.model, None):
            return method(*args, **kwargs)

    def _call(self, skips_logits: bool, /, *args: Any, **batch: Any) -> Any:
        whole = self.whole
        batch |= zip(list(inspect.signature(type(whole.objective.model).forward).parameters)[1:], args, strict=False)
        batch = {name: value for name, value in batch.items() if value is not None}
        autocast = torch.autocast(whole.me.device.type, torch.bfloat16, self._in_bfloat16)
        with calls_going_to(whole.model, None), autocast:
            if isinstance(whole.objective, CausalLMObjective):
                outputs = self._of_language_model(whole.objective, batch, skips_logits)
            elif whole.me.size("dp", "pp") == 1:
                outputs = whole.model(**batch)
            else:
                outputs = self._with_own_loss(batch)
        return pytree.tree_map_only(Tensor, _widened, outputs) if self._in_bfloat16 else outputs

    def _of_language_model(self, objective: CausalLMObjective, batch: dict[str, Any], skips_logits: bool) -> Any:
        from transformers.modeling_outputs import MoeCausalLMOutputWithPast

        me = objective.me
        items = batch.pop("num_items_in_batch", None)
        balances = batch.pop("output_router_logits", is_balanced(objective.model))
        for name in ("use_cache", "return_dict", *(_OF_PACKED_ROWS if "position_ids" in batch else ())):
            batch.pop(name, None)
        if batch.get("output_attentions") or (batch.get("output_hidden_states") and me.size("pp", "cp") > 1):
            raise UsageError("output_attentions is not gathered over ranks, nor output_hidden_states over pp or cp.")
        if batch.pop("fused_lm_head", False):
            return self._token_scores(objective, batch, balances)
        has_labels = objective.uses_default_loss = not batch.keys().isdisjoint(("labels", "shift_labels"))
        objective.score = None
        objective.scores_tokens = has_labels and skips_logits

        def outputs_of(result: Any, microbatch: Microbatch) -> PartOutputs:
            by_row = {}
            if not objective.scores_tokens:
                by_row = {"logits": objective.output(result, microbatch), "hidden_states": result.get("hidden_states")}
            return PartOutputs(by_row, *(objective.loss(result, microbatch) if has_labels else ()))

        by_row, loss, count, balance = self.whole.run(batch, outputs_of, balances)
        if loss is not None:
            loss = loss / (count.to(loss) if items is None else items)
            loss = loss if balance is None else loss + objective.model.router_aux_loss_coef * balance
        return MoeCausalLMOutputWithPast(loss=loss, aux_loss=balance, **by_row)

    def _token_scores(self, objective: CausalLMObjective, batch: dict[str, Any], balances: bool) -> Any:
        """Return what TRL's fused head does: a few numbers for each token after a row's first."""
        from trl.trainer.utils import FusedCausalLMOutput

        if unknown := batch.keys() & {"shift_labels", "support_ids", "score_ids"}:
            raise UsageError(f"raypar does not take {min(unknown)} with TRL's fused head. Use a layout of dp alone.")
        objective.uses_default_loss, objective.scores_tokens, objective.score = False, True, _scores

        def outputs_of(result: Any, microbatch: Microbatch) -> PartOutputs:
            return PartOutputs(objective.logprobs(result, microbatch).movedim(0, -1)[:, 1:])

        scores, _, _, balance = self.whole.run(batch, outputs_of, balances)
        log_probs, entropy, log_sum_sq_probs, mean_logits, is_top1 = scores.unbind(-1)
        mask = batch["labels"][:, 1:].ne(IGNORED).to(scores.device)
        return FusedCausalLMOutput(
            loss=-log_probs.sum() / mask.sum().clamp(min=1),
            log_probs=log_probs,
            entropy=entropy,
            log_sum_sq_probs=log_sum_sq_probs.detach(),
            mean_logits=mean_logits.detach(),
            is_top1=is_top1 > 0,
            label_mask=mask,
            aux_loss=balance,
        )

    def _with_own_loss(self, batch: dict[str, Any]) -> Any:
        """Run any other model. Its loss is weighted by the number of terms that each replica has averaged it over."""
        whole = self.whole
        settings = {name: batch.pop(name) for name in ("num_items_in_batch",) if name in batch}
        if whole.me.size("pp") > 1 and (batch.get("output_hidden_states") or batch.get("output_attentions")):
            raise UsageError(
                "output_hidden_states and output_attentions are not gathered over pp. Use a layout without."
            )
        watches: list[LossWatch] = []

        def forward(microbatch: Microbatch) -> Any:
            watches[:] = [LossWatch(counts_weights=True)]
            with watches[0]:
                return whole.model(**microbatch.on_device, **settings)

        def outputs_of(result: Any, microbatch: Microbatch) -> PartOutputs:
            leaves, tree = pytree.tree_flatten(result)
            if not isinstance(loss := leaves[0], Tensor) or loss.ndim:
                return PartOutputs(result)
            [watch] = watches
            count = watch.count_of(loss) if whole.me.size("dp") > 1 else 0
            if count is None and settings and watch.count_of(loss * settings["num_items_in_batch"]) == 0:
                count = 0  # It is a sum, over a number that all replicas share.
            if count is None:
                raise UsageError(
                    f"A {type(whole.objective.model).__name__}'s own loss is no plain mean over its targets, so its parts "
                    "over dp would not add up to the batch's. Work it out from the model's outputs, in compute_loss."
                )
            return PartOutputs(pytree.tree_unflatten([None, *leaves[1:]], tree), loss * (count or 1), count)

        with replaced(whole.objective, "forward", forward):
            whole.require_rows_apart(batch, outputs_of)
            outputs, total, count, _ = whole.run(batch, outputs_of)
        if total is None:
            return outputs
        loss = total / count.to(total).where(count > 0, 1)
        if isinstance(outputs, Mapping):
            return type(outputs)(**{"loss": loss} | {name: value for name, value in outputs.items() if name != "loss"})
        return (loss, *outputs[1:]) if isinstance(outputs, tuple | list) else loss


def _scores(outputs: Tensor, targets: Tensor, squash: chunked_head.Squash) -> Tensor:
    """Stack TRL's five numbers for each token, with their signs turned, as a loss has it."""
    trained = chunked_head.with_entropy(outputs, targets, squash)
    with torch.no_grad():
        logits = squash(outputs.to(trained.dtype))
        log_sum_sq_probs = (2 * logits).logsumexp(1) - 2 * logits.logsumexp(1)
        watched = torch.stack([log_sum_sq_probs, logits.mean(1), logits.argmax(1).eq(targets).to(logits.dtype)])
    return torch.cat([trained, -watched])


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor
