"""Running a step's microbatches through a model's stages, as far as the logits."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypar.nn.collectives import host
from raypar.nn.collectives.pipeline_p2p import Activations
from raypar.nn.inference import kernels, media_inputs
from raypar.nn.inference.adapter_mix import Adapter, MultiLoRA
from raypar.nn.inference.batch_queue import BatchQueue
from raypar.nn.inference.cache_layout import KVCacheSpec, Use
from raypar.nn.inference.layer_graphs import LayerGraphs
from raypar.nn.inference.lean_layers import FEW_TOKENS
from raypar.nn.inference.lean_llama import LeanLlama, Speedup
from raypar.nn.inference.model_changes import ModelChanges
from raypar.nn.inference.paged_attention import Attention, CacheProbe, PagedAttention, PagedCache, ranges
from raypar.nn.inference.recurrent_states import RecurrentStates, are_close
from raypar.nn.inference.requests import Request, Segment
from raypar.nn.inference.rotary import LongRope
from raypar.nn.layers.attention_interface import own_attention, windows_of
from raypar.nn.layers.causal_attention import AttentionOptions
from raypar.nn.layers.linear import ColumnLinear
from raypar.nn.models import plan_check
from raypar.nn.models.families import has_towers, is_causal, is_encoder_decoder, without_traces
from raypar.nn.models.stages import stages_of
from raypar.nn.models.transformers_plans import keeps_documents_apart
from raypar.nn.shards.info import info_of

_running: contextvars.ContextVar[tuple[ModelRunner, Attention]] = contextvars.ContextVar("raypar_attention")


class SegmentBatch(NamedTuple):
    """Segments that go through the model together. With none, it only takes part in the collectives."""

    segments: Sequence[Segment]
    attention: Attention | None  # None for the model's own, over one sequence.


class _Inputs(NamedTuple):
    """One microbatch on the device, with its tokens packed into one row."""

    ids: Tensor
    positions: Tensor
    is_long: Tensor
    adapters: Tensor  # The number of each token's.
    rows: Tensor  # The places whose logits are wanted, and then perhaps one more, so that there is at least one.
    wanted: int


class ModelRunner:
    """Runs packed tokens through this rank's stage of a model.

    Making it runs the model on one token, so all ranks that compute together make it together.
    """

    def __init__(self, model: Any, is_draft: bool = False) -> None:
        self.stages = stages_of(model)
        self.me = self.stages.me
        self.rope = LongRope(model)
        self.changes = ModelChanges(model)
        self.needs: dict[Use, KVCacheSpec] | None = None  # What the cache holds for a token, if the model can use it.
        self.states: RecurrentStates | None = None
        self.graphs: LayerGraphs | None = None
        self._places: list[object] = []  # Where the weights were when the graphs were captured.
        self._model = model
        self._mix = MultiLoRA(model)
        self._is_draft = is_draft  # It takes no request's adapter or images.
        self.is_encoder_decoder = is_encoder_decoder(model)
        self._vocabulary = model.config.get_text_config(decoder=True).vocab_size
        self._selects_rows = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        self._windows = {} if is_causal(model) or self.is_encoder_decoder else windows_of(model)
        self._lean: LeanLlama | None = None
        self._is_understood = True
        self._is_large = sum(parameter.numel() for parameter in model.parameters()) >= kernels.LEAST_PARAMETERS
        self.refresh()
        # A prompt's tokens may all see one another, as in PaliGemma. Each must then be read like one with images.
        layers = [module for layer in self.stages.called_layers for module in layer.modules()]
        sees_ahead = has_towers(model) and any(vars(module).get("is_causal") is False for module in layers)
        self.reads_prompts_whole = bool(host.highest([sees_ahead], self.me, "pp")[0])
        if self.is_encoder_decoder:
            return
        if info_of(model).checks_plan:  # That takes a pass with the model's own attention, which may run twice.
            tokens = array("q", [(7 * at + 3) % self._vocabulary for at in range(6)])
            self._run([SegmentBatch([Segment(Request(0, tokens, 7, 5), 0, 6)], None)])
        if is_causal(model) or (keeps_documents_apart(model) and model._supports_attention_backend):
            self.needs = self._probe()

    def refresh(self) -> None:
        """Choose anew between the lean layers and the model's own, after the model has changed."""
        self._mix.clear()
        self._lean = LeanLlama(self._model, self.stages, self._mix) if LeanLlama.suits(self._model) else None
        if self._lean is not None and self.me.device.type == "cuda":
            before, weights = self._places, self._model.named_parameters()
            self._places = [(name, weight.data_ptr(), weight.dtype, weight.stride()) for name, weight in weights]
            self.graphs = self.graphs if self._places == before else None

    def try_recurrent_states(self) -> None:
        """Keep each request's state from now on, if the model goes on from one as it would from the start.

        Over pp it is not tried, since a model counts the tokens in its cache at a layer that only one stage has.
        """
        if self.me.size("pp") > 1:
            return
        if self.is_encoder_decoder:
            self.states = RecurrentStates(self._model, math.inf)
            return
        tokens = array("q", [(7 * at + 3) % self._vocabulary for at in range(6)])
        try:
            expected = self.logits([[Segment(Request(0, tokens, 7, 5), 0, 6)]], None)
            self.states, request = RecurrentStates(self._model, self.rope.longest_short), Request(0, tokens, 7, 5)
            found = [self.logits([[Segment(request, 0, stop)]], None) for stop in (4, 5, 6)]
            assert expected is not None
            is_wrong = not are_close(torch.cat(found), expected, self._model.dtype)  # type: ignore[arg-type]
        except (
            RuntimeError,
            TypeError,
            ValueError,
            AttributeError,
            LookupError,
        ):  # Its cache may not take shards, or it may not run on text alone.
            is_wrong = True
        if host.highest([is_wrong], self.me, "tp", "cp")[0]:
            self.states = None

    def logits(self, microbatches: Sequence[Sequence[Segment]], pages: PagedCache | None) -> Tensor | None:
        """Run the microbatches. The last stage returns the logits of each segment's `predicting` positions."""
        return self._run([self.microbatch(segments, pages) for segments in microbatches])

    def microbatch(self, segments: Sequence[Segment], pages: PagedCache | None) -> SegmentBatch:
        """Give some segments their attention."""
        if pages is None:
            return SegmentBatch(list(map(self.states.unread, segments)) if self.states else segments, None)
        return SegmentBatch(segments, PagedAttention(pages, segments, self.me.device) if segments else CacheProbe())

    @contextlib.contextmanager
    def queue(self) -> Iterator[BatchQueue[SegmentBatch]]:
        """Lend an empty queue, which must be empty again at the end. What comes out of it is logits."""
        # In inference mode, FSDP would keep tensors that cannot be trained with.
        with torch.no_grad(), _evaluating(self.changes.modules), _without_cudnn_attention(), self._mix.all_applied():
            yield BatchQueue(self.stages, self._run_chunk)

    def enqueue(self, queue: BatchQueue[SegmentBatch], microbatches: Sequence[SegmentBatch]) -> None:
        """Add microbatches to a queue, and get their adapters ready."""
        if microbatches:
            queue.waiting += microbatches
            adapters = {segment.request.adapter for microbatch in queue for segment in microbatch.segments}
            self._mix.prepare({adapter for adapter in adapters if adapter is not None and not self._is_draft})

    def _speedup(self, tokens: int) -> Speedup:
        """Choose how the lean layers run so many tokens. Each way rounds otherwise, and a replay might get another."""
        device = self.me.device.type
        is_off = os.environ.get("TORCH_COMPILE_DISABLE") == "1" or self.me.process.journal.may_be_replayed
        if is_off or not self._is_large or torch.is_autocast_enabled(device):
            return None
        if device == "cpu":
            return "compiled"
        if self._mix.is_in_use or torch.is_inference_mode_enabled():
            return None
        self.graphs = self.graphs or LayerGraphs()
        return self.graphs if self.graphs.begin(tokens) else None

    def compile(self, adapters: Sequence[Adapter]) -> bool:
        """Run few tokens and many, with each adapter and with none, and wait for the kernels that those use."""
        if self.needs is None:
            return False
        for adapter, count in itertools.product([None, *adapters], (1, FEW_TOKENS + 1)):
            request = Request(0, array("q", [0] * count), 0, 0, adapter=adapter)
            self._run([SegmentBatch([Segment(request, 0, count)], CacheProbe())])
        return self._lean is not None and self._speedup(1) == "compiled" and self._lean.build()

    def _probe(self) -> dict[Use, KVCacheSpec] | None:
        """Run one token to learn what the cache must hold. None if some layer cannot use the cache."""
        self._run([SegmentBatch([], probe := CacheProbe())])
        layers = sum(map(len, self.stages.chunks.values()))
        (is_unfit,) = host.highest([not self._is_understood or len(probe.needs) < layers], self.me, "tp", "cp", "pp")
        return None if is_unfit else probe.needs

    def _inputs(self, segments: Sequence[Segment]) -> _Inputs:
        """Pack segments into one row, and upload it in one copy."""
        packed = segments or [Segment(Request(0, array("q", [0]), 0, 0), 0, 1)]
        number_of = self._mix.number_of
        facts = np.array(
            [
                (
                    start,
                    stop - start,
                    request.reported,
                    request.max_total_tokens,
                    request.is_long,
                    number_of(request.adapter),
                    request.shift if start else 0,
                )
                for request, start, stop in packed
            ]
        )
        reported, most, is_long, adapters, shifts = np.repeat(facts[:, 2:], facts[:, 1], 0).T
        positions = ranges(facts[:, 0], facts[:, 1])
        ids = np.frombuffer(b"".join([request.with_guesses[start:stop] for request, start, stop in packed]), np.int64)
        ids = np.minimum(ids, self._vocabulary - 1)  # A draft model may lack the last few.
        rows = np.flatnonzero((reported <= positions + 1) & (positions + 1 < most))
        joined = np.concatenate([ids, positions + shifts, is_long, adapters, rows if len(rows) else [0]])
        on_device = host.upload(torch.from_numpy(joined), self.me.device)
        columns = on_device[: 4 * len(ids)].view(4, 1, -1)
        return _Inputs(columns[0], columns[1], columns[2], columns[3], on_device[4 * len(ids) :], len(rows))

    def _run(self, microbatches: Sequence[SegmentBatch]) -> Tensor | None:
        logits = []
        with self.queue() as queue:
            self.enqueue(queue, microbatches)
            while queue:
                if (done := queue.tick()) and done[1] is not None:
                    logits.append(done[1])
        return None if not logits else logits[0] if len(logits) == 1 else torch.cat(logits)

    def _run_chunk(self, chunk: int, hidden: Activations | None, microbatch: SegmentBatch) -> Any:
        """Run one chunk of layers on one microbatch."""
        (segments, attention), inputs = microbatch, self._inputs(microbatch.segments)
        self._mix.select(inputs.adapters)
        output: Any
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_traces(self._model))
            if attention is not None:
                stack.enter_context(plan_check.suspended())
            if isinstance(attention, PagedAttention) and segments[0].has_inputs and not self._is_draft:
                stack.enter_context(media_inputs.reading_prompt(self._model, segments[0].request, attention))
                microbatch, attention = SegmentBatch(segments, None), None
            if attention is not None and self.rope.longest_short < math.inf:
                stack.enter_context(self.rope.applied(inputs.positions, inputs.is_long.bool()))
            if attention is not None and self._lean is not None:
                speedup = self._speedup(inputs.ids.size(1)) if segments else None
                # A capture in inference mode would leave torch's generator unfit for the program's own captures.
                if not isinstance(speedup, LayerGraphs):
                    stack.enter_context(torch.inference_mode())
                output = self._lean.run(chunk, hidden, inputs.ids, inputs.positions, inputs.rows, attention, speedup)
            else:
                if attention is not None:
                    stack.enter_context(own_attention(self._model, _over_pages))
                    stack.callback(_running.reset, _running.set((self, attention)))
                stack.enter_context(self._mix.in_modules())
                output = self.stages.run(chunk, hidden, functools.partial(self._call_model, microbatch, inputs))
        if chunk < self.stages.count - 1:
            return output
        head = self._model.get_output_embeddings()
        is_sharded = isinstance(head, ColumnLinear) and not head.gather  # A plan of the user's may leave it so.
        return (head.gathered(output) if is_sharded else output)[0, : inputs.wanted]

    def _call_model(self, microbatch: SegmentBatch, inputs: _Inputs) -> Any:
        options: dict[str, Any] = {"logits_to_keep": inputs.rows} if self._selects_rows else {}
        if getattr(self._model.config, "output_router_logits", False):
            options["output_router_logits"] = False
        if microbatch.attention is not None:
            options["position_ids"] = inputs.positions
        request = microbatch.segments[0].request if microbatch.attention is None and microbatch.segments else None
        if request is not None and request.inputs is not None:
            dtype = next(parameter.dtype for parameter in self._model.parameters() if parameter.is_floating_point())
            options |= media_inputs.arguments_of(request, microbatch.segments[0].stop, self.me.device, dtype)
        options["decoder_input_ids" if self.is_encoder_decoder else "input_ids"] = inputs.ids
        call = functools.partial(self._model, use_cache=False, **options)
        # What else a model needs to go on after images, beside its cache, differs from one to the next.
        if self.states and request is not None and (request.inputs is None or self.is_encoder_decoder):
            output = self.states.run(microbatch.segments[0], inputs.positions, call)
        else:
            output = call()
        if isinstance(output, Activations):  # An earlier stage's, under FSDP.
            return output
        return output[0] if self._selects_rows else output[0].index_select(1, inputs.rows)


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
    packed, new = (tensor[0].transpose(0, 1) for tensor in (query, torch.cat((key, value), 3)))
    return attention(layer, packed, new, AttentionOptions(scaling, window, softcap, s_aux))[None], None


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
