"""The one decoding loop: requests join and leave a running batch between steps."""

from __future__ import annotations

import bisect
import inspect
import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raypar.errors import UsageError
from raypar.nn.collectives import host, mappings
from raypar.nn.inference import media_inputs, speculation
from raypar.nn.inference.adapter_mix import Adapter
from raypar.nn.inference.batch_queue import BatchQueue
from raypar.nn.inference.cache_layout import CacheLayout
from raypar.nn.inference.kv_cache import REPLICA, KVCache
from raypar.nn.inference.model_runner import ModelRunner, SegmentBatch
from raypar.nn.inference.paged_attention import PagedCache
from raypar.nn.inference.requests import Request, Segment
from raypar.nn.inference.rotary import UNLIMITED_CONTEXT, context_of
from raypar.nn.inference.sampler import LogitsRow, SamplingParams, choose
from raypar.nn.inference.scheduler import Scheduler, microbatches_of
from raypar.nn.models.families import generates, is_encoder_decoder
from raypar.nn.models.lora import without_peft
from raypar.nn.rng.seeds import draw_seed
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import is_dtensor

PROMPT_TOKENS = {"cpu": 256, "cuda": 2048}  # In one step. The other requests' next tokens wait for them.


@dataclass
class Answer:
    """A request's tokens: from `Engine.step` the new ones, and from `rollout` and `raypar.LLM` all.

    `logprobs` are the model's own, as `nn.logprobs` gives them, whatever the temperature. `top_logprobs` has each
    position's likeliest tokens, if they were asked for. `finish_reason` is "stop" after a stop token, which is the last of
    `tokens`; "length" at `max_new_tokens` or the end of the context; and None while the request goes on.

    `raypar.LLM` also gives the `text`, the tokens of the `prompt`, and in `versions` the weights that made each token.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    text: str = ""
    prompt: list[int] = field(default_factory=list)
    versions: list[Any] = field(default_factory=list)

    def _extend(self, new: Answer) -> None:
        self.tokens += new.tokens
        self.logprobs += new.logprobs
        self.top_logprobs += new.top_logprobs
        self.finish_reason = new.finish_reason


class Engine:
    """Decodes many requests at once, on the model's own weights, which may be trained between steps.

    All ranks of a dp replica make the same calls and get the same results. Each replica has its own requests. If experts
    or FSDP span replicas, all of them must make the engine, and call `step` and `has_requests`, together.

    Args:
        model: One of transformers' that generates text, sharded or whole, with or without LoRA.
        cache_bytes: The size of each rank's key-value cache. By default it grows as requests need it, until 90% of
            this rank's part of its GPU is in use, or on a CPU to this rank's share of a quarter of the free memory.
        speculate: Guess each request's next tokens from its own text, where that pays. A step may then give it several.
            They are the same tokens as without, beyond rounding.
        draft: A smaller model with the same tokenizer, on the same layout, that guesses them instead.
    """

    def __init__(self, model: Any, cache_bytes: int | None = None, speculate: bool = False, draft: Any = None) -> None:
        self._arguments = model, cache_bytes, speculate, draft
        model = _language_model(model)
        config = model.config.get_text_config(decoder=True)
        self._model = model
        me = self._me = rank_of(model)
        self._context: int = context_of(config)
        self._vocabulary: int = config.vocab_size
        self._end_tokens = _end_tokens_of(model)
        self._spans_replicas = _spans_replicas(model)
        self._together = (*REPLICA, "dp") if self._spans_replicas else REPLICA
        self._chooser = me.layout.ranks(tp=0, cp=0, dp=me.coords.dp, pp=me.size("pp") - 1)[0]
        self._forward = ModelRunner(model)
        self._requests: dict[int, Request] = {}
        self._next_id = 0
        self._speculates = speculate or draft is not None
        if draft is not None and (self._forward.needs is None or _spans_replicas(_language_model(draft))):
            raise UsageError(
                "A draft cannot guess for a model with recurrent layers or an encoder, nor have experts or FSDP's "
                "shards on other replicas. Leave it out."
            )
        self._draft = None if draft is None else speculation.DraftProposer(_language_model(draft), model)
        self._runners = [self._forward, *([self._draft.runner] if self._draft else [])]
        self._cache: KVCache | None = None
        budget = PROMPT_TOKENS[me.device.type]
        if self._forward.needs is None:
            self._forward.try_recurrent_states()
            self._scheduler = Scheduler(None, budget)
            self._capacity = UNLIMITED_CONTEXT
        else:
            layout = CacheLayout([runner.needs or {} for runner in self._runners], me)
            self._locations = dict(zip(self._runners, layout.locations, strict=True))
            self._cache = KVCache(layout.forms, cache_bytes, me, layout.page_tokens)
            if any(layout.windows):  # A small cache then holds a window and a chunk, and so any length.
                budget = min(budget, max(1, self._cache.most_pages // (2 * len(layout.windows))) * layout.page_tokens)
            self._scheduler = Scheduler(
                self._cache.pages, budget, self._forward.rope.longest_short, layout.windows, layout.page_tokens
            )
            lengths = range(1, UNLIMITED_CONTEXT + 1)
            self._capacity = bisect.bisect(lengths, self._cache.most_pages, key=self._scheduler.most_pages)
        self._has_new_requests = False
        self._was_idle = True
        self._is_stale = True  # The cache does not hold what the scheduler thinks.

    def add(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int | None = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        min_p: float = 0.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        top_logprobs: int = 0,
        echo: bool = False,
        answer: Sequence[int] = (),
        adapter: Adapter | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> int:
        """Queue a request, and return its id.

        Args:
            prompt: Token ids, without padding. An encoder-decoder's go to its encoder, unless that takes sound or images.
            max_new_tokens: With None, the answer may go on to the end of the model's context.
            temperature: 0 is greedy. Above that, tokens are sampled from the likeliest `top_k`, up to a share of `top_p`.
            min_p: Of those, only tokens that are at least this share as likely as the likeliest.
            seed: With it, a token's draw depends only on its position.
            stop_tokens: The request ends after one of these. By default, the model's end-of-text tokens.
            presence_penalty: Is taken from the logit of each token that the answer has already.
            frequency_penalty: The same, for each time that it has it.
            repetition_penalty: Above 1, it makes the tokens of the prompt and the answer less likely, as in transformers.
            logit_bias: By token, what to add to its logit.
            top_logprobs: How many of the likeliest tokens to report at each position.
            echo: The answer starts with the prompt's own tokens but the first, and their log-probabilities.
            answer: The tokens that this request has had so far, to go on as if it had never been stopped.
            adapter: One that `raypar.LLM` has loaded.
            inputs: All else that the model's processor has made of this one prompt, such as `pixel_values`.
        """
        given, extra = self._with_inputs(self._checked(prompt, "The prompt"), inputs)
        tokens = given + self._ids(answer, "The answer")
        if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 0):
            raise UsageError(f"max_new_tokens must be a whole number, not {max_new_tokens!r}.")
        if not isinstance(top_logprobs, int) or not 0 <= top_logprobs <= self._vocabulary:
            raise UsageError(f"top_logprobs must be from 0 to {self._vocabulary}, not {top_logprobs!r}.")
        most = min(self._context, len(given) + (self._context if max_new_tokens is None else max_new_tokens))
        is_too_long = (
            extra is not None and self._cache and self._scheduler.most_pages(most, True) > self._cache.most_pages
        )
        if most > self._capacity or is_too_long:
            held = f"{self._capacity:,}" if most > self._capacity else "fewer with images"
            raise UsageError(
                f"This request may come to {most:,} tokens, but the cache holds {held}. "
                "Lower max_new_tokens, or give more cache_bytes."
            )
        bias = dict(zip(self._ids(logit_bias or {}, "logit_bias"), (logit_bias or {}).values(), strict=True))
        seed = draw_seed() + self._me.coords.dp if seed is None and temperature else seed
        sampling = SamplingParams(
            temperature, top_p, top_k, seed or 0, presence_penalty, frequency_penalty, bias, repetition_penalty, min_p
        )
        stops = self._end_tokens if stop_tokens is None else set(self._ids(stop_tokens, "stop_tokens", check=False))
        reported = 1 if echo else len(tokens)
        self._next_id += 1
        request = Request(
            self._next_id - 1,
            array("q", tokens),
            max(most, len(tokens)),
            reported,
            sampling,
            stops,
            top_logprobs,
            len(given),
            adapter,
            extra,
        )
        self._was_idle |= not self._requests
        self._requests[request.number] = request
        self._scheduler.add(request)
        self._has_new_requests = True
        return request.number

    def step(self, allowed: Mapping[int, Tensor | bytes | None] | None = None) -> dict[int, Answer]:
        """Run one forward pass, and return by id what is new. A request that waits or is still being read is left out.

        `allowed` limits a request's next token, by id: it is a CPU tensor with a bool for each token of the vocabulary,
        or bytes with a bit for each, or None for any. Such a request gets no more than that one token in this step.
        """
        return self._run({number: _as_bits(mask) for number, mask in (allowed or {}).items()}, None)

    def cancel(self, request: int) -> None:
        """End a request, unless it has ended."""
        if (found := self._requests.pop(request, None)) is not None and not self._is_stale:
            self._scheduler.remove(found)

    def has_requests(self) -> bool:
        """Whether `step` has anything left to do."""
        return bool(host.highest([len(self._requests)], self._me, *(["dp"] if self._spans_replicas else []))[0])

    def sleep(self) -> None:
        """Give the cache's memory back. Unfinished requests stay, and are read again later."""
        if self._cache:
            self._cache.release()
        if self._forward.states:
            self._forward.states.clear()
        self._is_stale = True

    def wake(self) -> None:
        """Take the memory of `cache_bytes`, as the next `step` otherwise would."""
        if self._cache:
            self._cache.take(self._cache.pages)

    def compile(self, adapters: Sequence[Adapter] = ()) -> bool:
        """Wait for the compiled layers, which otherwise are built while the processor is idle.

        Returns whether this rank has them. They are for the Llama family on CPUs, and need a C++ compiler.
        """
        self._has_new_requests = True
        self._agree()
        are_ready = [runner.compile(adapters if runner is self._forward else ()) for runner in self._runners]
        return all(are_ready)

    def _run(self, allowed: Mapping[int, bytes | None], has_time: Callable[[], bool] | None) -> dict[int, Answer]:
        """Run one step; or, with no masks, steps until no request is left or some rank's `has_time` says no.

        Then a microbatch's next step begins as soon as it has its tokens, so the stages do not wait for one another.
        """
        self._agree()
        self._is_stale = True  # Until these steps have ended.
        self.wake()
        answers: defaultdict[int, Answer] = defaultdict(Answer)
        for request in list(self._requests.values()):
            self._finish(request, None, answers)
        # A draft would overtake the microbatches that are inside, and write to pages that those still use.
        overlaps = self._cache is not None and self._draft is None
        with self._forward.queue() as queue:
            self._plan(queue, allowed)
            while queue or has_time:
                if done := queue.tick():
                    segments = done[0].segments
                    results = iter(self._choose(done[1], segments, allowed))
                    for segment in segments:
                        self._record(segment, results, answers)
                if has_time and not (queue.waiting if overlaps else queue):
                    flags: list[int] = [bool(self._requests), not has_time()]
                    has_requests, is_late = host.highest(flags, self._me, *self._together)
                    if has_requests and not is_late:
                        self._plan(queue, allowed)
                    else:
                        has_time = None
        for runner in self._runners:
            runner.changes.rest()
        self._is_stale = False
        return dict(answers)

    def _plan(self, queue: BatchQueue[SegmentBatch], limited: Collection[int]) -> None:
        """Queue the next tokens of all requests that are not waiting for one, cut so that every stage has work."""
        if self._speculates:
            self._guess(limited)
        if self._cache and not self._cache.is_final:
            self._cache.grow(*self._scheduler.demand())
            self._scheduler.grow(self._cache.pages)
        segments = self._scheduler.plan(may_preempt=not queue)
        if draft := self._draft:
            draft.fill(
                segments,
                lambda reading: draft.runner.logits(self._cut(reading), self._pages_of(draft.runner)),
                lambda logits, reading: [int(result[0]) for result in self._choose(logits, reading, {})],
            )
        microbatches = self._cut(segments, len(queue))
        if self._spans_replicas:
            (count,) = host.highest([len(microbatches)], self._me, "dp")
            microbatches += [[]] * (count - len(microbatches))
        pages = self._pages_of(self._forward)
        self._forward.enqueue(queue, [self._forward.microbatch(segments, pages) for segments in microbatches])

    def _cut(self, segments: list[Segment], queued: int = 0) -> list[list[Segment]]:
        if self._cache is None:
            return [[segment] for segment in segments]
        others = microbatches_of(
            [segment for segment in segments if not segment.has_inputs], max(1, self._me.size("pp") - queued)
        )
        return others + [[segment] for segment in segments if segment.has_inputs]

    def _pages_of(self, runner: ModelRunner) -> PagedCache | None:
        cache = self._cache
        return PagedCache(cache.tensors, self._locations[runner], cache.page_tokens) if cache else None

    def _checksum(self) -> int:
        """Sum up the weights as the last step found them, alike on all ranks that step together."""
        own = self._forward.changes.fingerprint
        return hash(tuple(mappings.all_objects(own, self._me.host_group(*self._together))))

    def _with_inputs(
        self, prompt: list[int], given: Mapping[str, Any] | None
    ) -> tuple[list[int], dict[str, Any] | None]:
        """Return the tokens that the answer goes on from, and the model's other inputs if it has any."""
        inputs = media_inputs.checked_inputs(self._model, given) if given else {}
        if not self._forward.is_encoder_decoder:
            return prompt, inputs if inputs or self._forward.reads_prompts_whole else None
        if "input_ids" in inspect.signature(type(self._model).forward).parameters:
            return media_inputs.decoder_start(self._model), inputs | {"input_ids": torch.tensor([prompt], device="cpu")}
        if not inputs.keys() - {"attention_mask"}:
            raise UsageError(f"This model's encoder takes {self._model.main_input_name}, which its processor makes.")
        return prompt, inputs

    def _checked(self, prompt: Any, name: str) -> list[int]:
        """Return a prompt as a list of ids, once it is known to fit the vocabulary and the context."""
        ids = self._ids(prompt, name)
        if not 0 < len(ids) < self._context:
            raise UsageError(f"{name} has {len(ids)} tokens, but this model takes 1 to {self._context - 1}.")
        return ids

    def _ids(self, tokens: Any, name: str, check: bool = True) -> list[int]:
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise UsageError(f"{name} is not a list of token ids. Pass tokenizer(texts).input_ids.") from None
        if check and (wrong := [token for token in ids if not 0 <= token < self._vocabulary]):
            raise UsageError(f"{name} has the token {wrong[0]}, which is outside the vocabulary of {self._vocabulary}.")
        return ids

    def _agree(self) -> None:
        """Check that all ranks will plan the same step, and empty the cache on all if any must."""
        for runner in self._runners:
            if runner.changes.found(self._has_new_requests, self._was_idle and bool(self._requests)):
                self._is_stale = True
                runner.refresh()
        summaries = [
            (len(request.tokens), request.tokens[-1], request.max_total_tokens, request.reported)
            for request in self._requests.values()
        ]
        state = hash(tuple(summaries)) >> 2
        pages = self._cache.pages if self._cache else 0
        is_stale, highest, negated, negated_pages = host.highest(
            [self._is_stale, state, -state, -pages], self._me, *REPLICA
        )
        self._has_new_requests = False
        self._was_idle &= not self._requests
        if highest != -negated:
            self._requests.clear()
            self._is_stale = True
            raise UsageError(
                "The ranks of a replica hold different requests, so all have been cancelled. Each rank must make the "
                "same calls of add and cancel. A call that failed may also have stopped them at different points."
            )
        if is_stale:
            if self._cache:
                self._cache.reset(-negated_pages)  # A failure may have let only some ranks grow it.
            if self._forward.states:
                self._forward.states.clear()
            self._scheduler.reset(self._requests.values(), -negated_pages)

    def _guess(self, limited: Collection[int]) -> None:
        """Give each request that is decoding its guesses, or the places for the draft's."""
        running = self._scheduler.running
        least = speculation.least_chance(len(running), self._me.device.type)
        for request in running if least < 1 else ():
            if request.read + 1 == len(request.tokens) == request.reported and request.number not in limited:
                request.guesses = (
                    [0] * self._draft.count_for(request, least)
                    if self._draft
                    else speculation.guess_from_text(request, least)
                )

    def _choose(
        self, logits: Tensor | None, segments: Sequence[Segment], allowed: Mapping[int, bytes | None]
    ) -> list[list[float]]:
        """Return a token and its log-probabilities for each predicting position. One rank chooses, and tells the rest."""
        wanted = [(segment.request, at + 1) for segment in segments for at in segment.predicting]
        if not wanted:
            return []
        top = max(request.top for request, _ in wanted)
        if self._me.rank == self._chooser:
            assert logits is not None
            rows = [_row(request, position, allowed.get(request.number)) for request, position in wanted]
            results = choose(logits, rows, top).cpu()  # The step's only wait for the device.
        else:
            results = torch.empty(len(wanted), 2 + 2 * top, dtype=torch.float64, device="cpu")
        if (group := self._me.host_group(*REPLICA)).size() > 1:
            dist.broadcast(results, self._chooser, group=group)
        if results[:, 1].isnan().any():
            raise FloatingPointError(
                "The model's logits are NaN. Its weights may have diverged, or its dtype overflowed."
            )
        return results.tolist()

    def _record(self, segment: Segment, results: Iterator[list[float]], answers: defaultdict[int, Answer]) -> None:
        """Take a segment's results, and add the tokens to its request as far as its guesses were right."""
        request = segment.request
        is_latest = segment.stop >= request.read  # Or else the next chunk of its prompt is on its way.
        guesses = request.guesses if is_latest else []
        right, is_over, has_stopped = 0, False, False
        for at in segment.predicting:
            chosen, logprob, *top = next(results)
            if is_over:
                continue
            answer = answers[request.number]
            answer.tokens.append(token := int(chosen))
            answer.logprobs.append(logprob)
            if request.top:
                answer.top_logprobs.append(dict(zip(map(int, top[: request.top]), top[len(top) // 2 :], strict=False)))
            request.reported = at + 2
            if at + 1 == len(request.tokens):
                request.tokens.append(token)
                has_stopped = token in request.stops
                is_over = has_stopped or right == len(guesses) or token != guesses[right]
                right += not is_over
        if guesses:
            request.hits += right
            request.misses += right < len(guesses)
            request.guesses = []
            self._scheduler.advance(request, right)
        if is_latest:
            self._finish(request, "stop" if has_stopped else None, answers)

    def _finish(self, request: Request, reason: Literal["stop"] | None, answers: defaultdict[int, Answer]) -> None:
        """Remove a request if it has a `reason` to end, or has reached its limit."""
        if reason or request.reported >= request.max_total_tokens:
            answers[request.number].finish_reason = reason or "length"
            self._scheduler.remove(self._requests.pop(request.number))


def _end_tokens_of(model: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)


def _language_model(model: Any) -> Any:
    if any(getattr(config, "alora_invocation_tokens", None) for config in getattr(model, "peft_config", {}).values()):
        raise UsageError("The engine cannot tell an activated LoRA where to begin. Generate with PEFT's own generate.")
    if not (generates(model := without_peft(model)) or is_encoder_decoder(model)):
        raise UsageError(
            f"Generation needs a causal language model or an encoder-decoder of transformers, not a {type(model).__name__}."
        )
    return model


def _as_bits(mask: Tensor | bytes | None) -> bytes | None:
    return np.packbits(mask.numpy(), bitorder="little").tobytes() if isinstance(mask, Tensor) else mask


def _row(request: Request, position: int, allowed: bytes | None) -> LogitsRow:
    """Say what one row of logits is for: to score a token of the prompt, or to draw a new one."""
    if position < len(request.tokens):
        return LogitsRow(request.sampling, position, request.tokens[position])
    return LogitsRow(request.sampling, position, None, request.with_guesses, request.prompt_length, allowed)


def _spans_replicas(model: Any) -> bool:
    """Whether a forward pass needs the other dp replicas, for their experts or FSDP's shards."""
    layout = rank_of(model).layout
    has_experts = any(info_of(module).holds_experts for module in model.modules())
    are_spread = layout.ep > 1 or layout._size("etp") not in (1, layout.tp)
    return layout.dp > 1 and ((has_experts and are_spread) or any(map(is_dtensor, model.parameters())))
