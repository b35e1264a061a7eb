"""The one decoding loop: requests join and leave a running batch between steps."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.errors import UsageError
from raypar.nn.collectives import host
from raypar.nn.inference.kv_cache import REPLICA, KVCache
from raypar.nn.inference.model_runner import ModelRunner
from raypar.nn.inference.pages import PAGE_TOKENS
from raypar.nn.inference.sampler import LogitsRow, SamplingParams, choose
from raypar.nn.inference.scheduler import Request, Scheduler, Segment, microbatches_of
from raypar.nn.models.families import generates
from raypar.nn.models.lora import without_peft
from raypar.nn.rng.seeds import draw_seed
from raypar.nn.shards.info import info_of, rank_of
from raypar.nn.shards.inventory import is_dtensor

PROMPT_TOKENS = {"cpu": 256, "cuda": 2048}  # In one step. The other requests' next tokens wait for them.
UNLIMITED_CONTEXT = 1 << 30


@dataclass
class Answer:
    """A request's tokens: from `Engine.step` the new ones, and from `rollout` all.

    `logprobs` are the model's own, as `nn.logprobs` gives them, whatever the temperature. `top_logprobs` has each
    position's likeliest tokens, if they were asked for. `finish_reason` is "stop" after a stop token, which is the last of
    `tokens`; "length" at `max_new_tokens` or the end of the context; and None while the request goes on.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None


class Engine:
    """Decodes many requests at once, on the model's own weights, which may be trained between steps.

    All ranks of a dp replica make the same calls and get the same results. Each replica has its own requests. If experts
    or FSDP span replicas, all of them must make the engine, and call `step` and `has_requests`, together.

    Args:
        model: A causal language model of transformers, sharded or whole, with or without LoRA.
        cache_bytes: The size of each rank's key-value cache. By default it grows as requests need it, until 90% of
            this rank's part of its GPU is in use, or on a CPU to this rank's share of a quarter of the free memory.
    """

    def __init__(self, model: Any, cache_bytes: int | None = None) -> None:
        self._arguments = model, cache_bytes
        model = without_peft(model)
        if not generates(model):
            raise UsageError(f"Generation needs a causal language model of transformers, not a {type(model).__name__}.")
        config = model.config.get_text_config()
        me = self._me = rank_of(model)
        self._context: int = getattr(config, "max_position_embeddings", None) or UNLIMITED_CONTEXT
        self._vocabulary: int = config.vocab_size
        self._end_tokens = _end_tokens_of(model)
        self._spans_replicas = me.size("dp") > 1 and _spans_replicas(model)
        self._chooser = me.layout.ranks(tp=0, cp=0, dp=me.coords.dp, pp=me.size("pp") - 1)[0]
        self._forward = ModelRunner(model)
        self._requests: dict[int, Request] = {}
        self._next_id = 0
        forms = self._forward.forms
        self._cache = None if forms is None else KVCache(forms, cache_bytes, me)
        self._capacity = self._cache.most_pages * PAGE_TOKENS if self._cache else UNLIMITED_CONTEXT
        pages = self._cache.pages if self._cache else None
        self._scheduler = Scheduler(pages, PROMPT_TOKENS[me.device.type], self._forward.rope.longest_short)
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
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        top_logprobs: int = 0,
        echo: bool = False,
        answer: Sequence[int] = (),
    ) -> int:
        """Queue a request, and return its id.

        Args:
            prompt: Token ids, without padding.
            max_new_tokens: With None, the answer may go on to the end of the model's context.
            temperature: 0 is greedy. Above that, tokens are sampled from the likeliest `top_k`, up to a share of `top_p`.
            seed: With it, a token's draw depends only on its position.
            stop_tokens: The request ends after one of these. By default, the model's end-of-text tokens.
            presence_penalty: Is taken from the logit of each token that the answer has already.
            frequency_penalty: The same, for each time that it has it.
            logit_bias: By token, what to add to its logit.
            top_logprobs: How many of the likeliest tokens to report at each position.
            echo: The answer starts with the prompt's own tokens but the first, and their log-probabilities.
            answer: The tokens that this request has had so far, to go on as if it had never been stopped.
        """
        given = self._checked(prompt, "The prompt")
        tokens = given + self._ids(answer, "The answer")
        if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 0):
            raise UsageError(f"max_new_tokens must be a whole number, not {max_new_tokens!r}.")
        if not isinstance(top_logprobs, int) or not 0 <= top_logprobs <= self._vocabulary:
            raise UsageError(f"top_logprobs must be from 0 to {self._vocabulary}, not {top_logprobs!r}.")
        most = min(self._context, len(given) + (self._context if max_new_tokens is None else max_new_tokens))
        if most > self._capacity:
            raise UsageError(
                f"This request may come to {most:,} tokens, but the cache holds {self._capacity:,}. "
                "Lower max_new_tokens, or give nn.Engine more cache_bytes."
            )
        bias = dict(zip(self._ids(logit_bias or {}, "logit_bias"), (logit_bias or {}).values(), strict=True))
        seed = draw_seed() + self._me.coords.dp if seed is None and temperature else seed
        sampling = SamplingParams(temperature, top_p, top_k, seed or 0, presence_penalty, frequency_penalty, bias)
        stops = self._end_tokens if stop_tokens is None else set(self._ids(stop_tokens, "stop_tokens", check=False))
        reported = 1 if echo else len(tokens)
        self._next_id += 1
        request = Request(self._next_id - 1, tokens, max(most, len(tokens)), reported, sampling, stops, top_logprobs)
        request.counts = Counter(tokens[len(given) :])
        self._was_idle |= not self._requests
        self._requests[request.number] = request
        self._scheduler.add(request)
        self._has_new_requests = True
        return request.number

    def step(self, allowed: Mapping[int, Tensor] | None = None) -> dict[int, Answer]:
        """Run one forward pass, and return by id what is new. A request that waits or is still being read is left out.

        `allowed` limits a request's next token, by id: it is a CPU tensor with a bool for each token of the vocabulary.
        """
        self._agree()
        self._is_stale = True  # Until this step has ended.
        self.wake()
        ended = {
            number: Answer()
            for number, request in self._requests.items()
            if request.reported >= request.max_total_tokens
        }
        self._finish(ended)
        if self._cache:
            self._cache.grow(*self._scheduler.demand())
            self._scheduler.grow(self._cache.pages)
        segments = self._scheduler.plan()
        wanted = [(segment.request, at + 1) for segment in segments for at in segment.predicting]
        logits = self._logits(segments)
        answers: dict[int, Answer] = {}
        for (request, position), result in zip(wanted, self._choose(logits, wanted, allowed or {}), strict=True):
            _record(request, position, result, answers.setdefault(request.number, Answer()))
        self._finish(answers)
        self._forward.changes.rest()
        self._is_stale = False
        return ended | answers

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
        self._is_stale = True

    def wake(self) -> None:
        """Take the memory of `cache_bytes`, as the next `step` otherwise would."""
        if self._cache:
            self._cache.take(self._cache.pages)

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
        if self._forward.changes.found(self._has_new_requests, self._was_idle and bool(self._requests)):
            self._is_stale = True
            self._forward.refresh()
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
            self._scheduler.reset(self._requests.values(), -negated_pages)

    def _logits(self, segments: list[Segment]) -> Tensor | None:
        """Run the step's segments through the model. Only the last stage gets the logits."""
        if self._cache is None:
            microbatches = [[segment] for segment in segments]
        else:
            microbatches = microbatches_of(segments, self._me.size("pp"))
        if self._spans_replicas:
            (count,) = host.highest([len(microbatches)], self._me, "dp")
            microbatches += [[]] * (count - len(microbatches))
        cache = self._cache.tensors if self._cache else None
        return self._forward.logits(microbatches, cache) if microbatches else None

    def _choose(
        self, logits: Tensor | None, wanted: list[tuple[Request, int]], allowed: Mapping[int, Tensor]
    ) -> list[list[float]]:
        """Return a token and its log-probabilities for each `wanted` position. One rank chooses, and tells the others."""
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

    def _finish(self, answers: Mapping[int, Answer]) -> None:
        """Mark the answers that have reached their limit, and remove every request that has ended."""
        for number, answer in answers.items():
            if (
                answer.finish_reason is None
                and self._requests[number].reported >= self._requests[number].max_total_tokens
            ):
                answer.finish_reason = "length"
            if answer.finish_reason is not None:
                self._scheduler.remove(self._requests.pop(number))


def _end_tokens_of(model: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)


def _row(request: Request, position: int, allowed: Tensor | None) -> LogitsRow:
    """Say what one row of logits is for: to score a token of the prompt, or to draw a new one."""
    if position < len(request.tokens):
        return LogitsRow(request.sampling, position, request.tokens[position])
    return LogitsRow(request.sampling, position, None, request.sampling.offsets(request.counts), allowed)


def _record(request: Request, position: int, result: list[float], answer: Answer) -> None:
    """Add a chosen token to its request, and to this step's answer."""
    token, logprob, *top = int(result[0]), *result[1:]
    answer.tokens.append(token)
    answer.logprobs.append(logprob)
    if request.top:
        answer.top_logprobs.append(dict(zip(map(int, top[: request.top]), top[len(top) // 2 :], strict=False)))
    request.reported = position + 1
    if position == len(request.tokens):
        request.tokens.append(token)
        request.counts[token] += 1
        answer.finish_reason = "stop" if token in request.stops else None


def _spans_replicas(model: Any) -> bool:
    """Whether a forward pass needs the other dp replicas, for their experts or FSDP's shards."""
    layout = rank_of(model).layout
    has_experts = any(info_of(module).holds_experts for module in model.modules())
    are_spread = layout.ep > 1 or layout._size("etp") not in (1, layout.tp)
    return (has_experts and are_spread) or any(map(is_dtensor, model.parameters()))
