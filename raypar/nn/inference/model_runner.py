"""Running a step's microbatches through a model's stages, as far as the logits."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypar.nn.collectives import host
from raypar.nn.inference.lean_llama import LeanLlama
from raypar.nn.inference.model_changes import ModelChanges
from raypar.nn.inference.paged_attention import Attention, AttentionOptions, Cache, CacheProbe, PagedAttention
from raypar.nn.inference.rotary import LongRope
from raypar.nn.inference.scheduler import Segment
from raypar.nn.layers.attention_interface import own_attention
from raypar.nn.models.families import is_causal
from raypar.nn.models.stages import stages_of
from raypar.nn.models.transformers_plans import keeps_documents_apart
from raypar.nn.training.passes import Passes

_running: contextvars.ContextVar[tuple[ModelRunner, Attention]] = contextvars.ContextVar("raypar_attention")


class _Inputs(NamedTuple):
    """One microbatch on the device, with its tokens packed into one row."""

    ids: Tensor
    positions: Tensor
    is_long: Tensor
    rows: Tensor  # The places whose logits are wanted, and then perhaps one more, so that there is at least one.
    wanted: int
    attention: Attention | None  # None for the model's own, over one whole sequence.


class ModelRunner:
    """Runs packed tokens through this rank's stage of a model.

    Making it runs the model on one token, so all ranks that compute together make it together.
    """

    def __init__(self, model: Any) -> None:
        self.stages = stages_of(model)
        self.me = self.stages.me
        self.rope = LongRope(model)
        self.changes = ModelChanges(model)
        self.forms: Cache | None = None  # What the cache holds for a token, if the model can use it.
        self._model = model
        self._selects_rows = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        self._windows = _windows(model)
        self._lean: LeanLlama | None = None
        self._is_understood = True
        self.refresh()
        if is_causal(model) or (keeps_documents_apart(model) and model._supports_attention_backend):
            self.forms = self._probe()

    def refresh(self) -> None:
        """Choose anew between the lean layers and the model's own, after the model has changed."""
        self._lean = LeanLlama(self._model, self.stages) if LeanLlama.suits(self._model) else None

    def logits(self, microbatches: Sequence[Sequence[Segment]], cache: Cache | None) -> Tensor | None:
        """Run the microbatches. The last stage returns the logits of each segment's `predicting` positions.

        An empty microbatch only takes part in the collectives.
        """
        attentions = [
            None if cache is None else PagedAttention(cache, microbatch, self.me.device) if microbatch else CacheProbe()
            for microbatch in microbatches
        ]
        return self._run([self._inputs(*pair) for pair in zip(microbatches, attentions, strict=True)])

    def _probe(self) -> Cache | None:
        """Run one token to learn what the cache must hold. None if some layer cannot use the cache."""
        self._run([self._inputs([], probe := CacheProbe())])
        layers = sum(map(len, self.stages.chunks.values()))
        (is_unfit,) = host.highest([not self._is_understood or len(probe.forms) < layers], self.me, "tp", "cp", "pp")
        return None if is_unfit else probe.forms

    def _inputs(self, segments: Sequence[Segment], attention: Attention | None) -> _Inputs:
        """Pack segments into one row, and upload it in one copy."""
        ids: list[int] = []
        positions: list[int] = []
        is_long: list[int] = []
        rows: list[int] = []
        for segment in segments:
            rows += [len(ids) + at - segment.start for at in segment.predicting]
            ids += segment.request.tokens[segment.start : segment.stop]
            positions += range(segment.start, segment.stop)
            is_long += [segment.request.is_long] * segment.size
        columns = [ids or [0], positions or [0], is_long or [0], rows or [0]]
        joined = torch.tensor([number for column in columns for number in column], device="cpu")
        *tokens, places = host.upload(joined, self.me.device).split_with_sizes(list(map(len, columns)))
        return _Inputs(tokens[0][None], tokens[1][None], tokens[2][None], places, len(rows), attention)

    @torch.no_grad()  # In inference mode, FSDP would keep tensors that cannot be trained with.
    def _run(self, microbatches: Sequence[_Inputs]) -> Tensor | None:
        passes = Passes(
            self.stages, len(microbatches), lambda chunk, at, hidden: self._run_chunk(chunk, hidden, microbatches[at])
        )
        with _evaluating(self.changes.modules), _without_cudnn_attention():
            passes.run(passes.plan)
        passes.finish()
        logits = [output[0, : microbatches[at].wanted] for (_, at), output in passes.outputs.items()]
        return None if not logits else logits[0] if len(logits) == 1 else torch.cat(logits)

    def _run_chunk(self, chunk: int, hidden: Tensor | None, inputs: _Inputs) -> Tensor:
        """Run one chunk of layers on one microbatch."""

        def forward() -> Any:
            options = {"logits_to_keep": inputs.rows} if self._selects_rows else {}
            if getattr(self._model.config, "output_router_logits", False):
                options["output_router_logits"] = False  # type: ignore[assignment]
            positions = {} if inputs.attention is None else {"position_ids": inputs.positions}
            logits = self._model(input_ids=inputs.ids, use_cache=False, **positions, **options)[0]
            return logits if self._selects_rows else logits.index_select(1, inputs.rows)

        with contextlib.ExitStack() as stack:
            if inputs.attention is not None:
                if self.rope.longest_short < math.inf:
                    stack.enter_context(self.rope.applied(inputs.positions, inputs.is_long.bool()))
                if self._lean is not None:
                    return self._lean.run(chunk, hidden, inputs.ids, inputs.positions, inputs.rows, inputs.attention)
                stack.enter_context(own_attention(self._model, _over_pages))
                stack.callback(_running.reset, _running.set((self, inputs.attention)))
            output: Tensor = self.stages.run(chunk, hidden, forward)
            return output


def _over_pages(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls.

    Not every model passes arguments on to it, so the step is in a context variable.
    """
    forward, attention = _running.get()
    if any(isinstance(argument, Tensor) for argument in (attention_mask, *others.values())) or query.size(
        2
    ) != key.size(2):
        forward._is_understood = False
    layer = getattr(module, "layer_idx", None) or 0
    window = others.get("sliding_window", forward._windows.get(layer))
    return attention(layer, query, key, value, AttentionOptions(scaling, window, softcap, s_aux)), None


def _windows(model: Any) -> dict[int, int]:
    """Return the sliding window of each layer, for the models that put their window only into a mask."""
    from transformers.cache_utils import get_layer_types_and_kwargs

    settings = [] if is_causal(model) else get_layer_types_and_kwargs(model.config.get_text_config())[1]
    return {layer: setting["sliding_window"] for layer, setting in enumerate(settings) if "sliding_window" in setting}


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Turn cuDNN's attention off for a block.

    The program may have turned it on again for training, but here it would build a plan for each token.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextlib.contextmanager
def _evaluating(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode for a block, even while the model is being trained between steps."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True
