"""Generating for a fixed list of prompts: token by token, or whole answers at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.layout.shares import share_bounds
from raypar.nn.collectives import host, mappings
from raypar.nn.inference.engine import Answer, Engine
from raypar.nn.rng.seeds import draw_seed


def generate(
    model: Any,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
    together: bool = True,
) -> Iterator[list[int | None]]:
    """Yield, step by step, the next token of each prompt, or None for one that has ended. A replica's ranks agree.

    Args:
        model: A causal language model from `from_pretrained` or `tensor_parallel`.
        prompts: Lists of token ids, of any lengths, without padding.
        max_new_tokens: The most for each prompt. The end of the model's context ends one too.
        temperature: 0 is greedy. Above that, tokens are sampled from the likeliest `top_k`, up to a share of `top_p`.
        seed: Makes sampling repeatable. Replicas with equal seeds and prompts sample alike.
        stop_tokens: A prompt ends after one of these. By default, the model's end-of-text tokens.
        together: All dp replicas generate, and go on until the last has ended, as a stream needs. With False, each
            is on its own, unless experts or FSDP span them.
    """
    engine = Engine(model, speculate=True)
    seed = draw_seed() + engine._me.coords.dp if seed is None and temperature else seed
    options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop_tokens": stop_tokens}
    checked = [engine._checked(prompt, f"Prompt {index}") for index, prompt in enumerate(prompts)]
    requests = [
        engine.add(prompt, max_new_tokens=max_new_tokens, seed=digest(f"{seed} {index} {prompt}"), **options)
        for index, prompt in enumerate(checked)
    ]
    return _steps(engine, requests, together or engine._spans_replicas)


def rollout(
    model: Any,
    prompts: Iterable[Sequence[int]],
    n: int = 1,
    *,
    temperature: float = 1.0,
    seed: int | None = None,
    **options: Any,
) -> list[list[Answer]]:
    """Return `n` whole answers to each prompt. Call it on every rank with all the prompts, and each gets all answers.

    The dp replicas share the work.

    Args:
        model: A causal language model, whose cache then lasts only for this call; or an `Engine` with no requests.
        prompts: Lists of token ids, of any lengths, without padding.
        seed: With it, the answers are the same under any layout. Each prompt and each of its answers draws differently.
        options: Those of `Engine.add`, such as `max_new_tokens` and `top_p`.
    """
    engine = model if isinstance(model, Engine) else Engine(model, speculate=True)
    me = engine._me
    if not isinstance(n, int) or n < 1:
        raise UsageError(f"n must be 1 or more, not {n!r}.")
    if engine._requests:
        raise UsageError("This engine has unfinished requests, whose tokens rollout would lose. Cancel them first.")
    checked = [engine._checked(prompt, f"Prompt {index}") for index, prompt in enumerate(prompts)]
    replicas = me.host_group("dp")
    given = mappings.all_objects((digest(f"{n} {checked}"), draw_seed() if seed is None else seed), replicas)
    if len({source for source, _ in given}) > 1:
        raise UsageError(
            "The replicas were given different prompts. rollout shares them out itself, so do not split them."
        )
    options["temperature"] = temperature
    try:
        answers = {
            engine.add(checked[at // n], seed=digest(f"{given[0][1]} {at // n} {at % n}"), **options): Answer()
            for at in range(*share_bounds(len(checked) * n, me.size("dp"))[me.coords.dp])
        }
        while engine.has_requests():
            for request, new in engine._run({}, lambda: True).items():
                answers[request]._extend(new)
    finally:
        for request in list(engine._requests):
            engine.cancel(request)
    shares = mappings.all_objects([vars(answer) for answer in answers.values()], replicas)
    found = [Answer(**fields) for share in shares for fields in share]
    return [found[at : at + n] for at in range(0, len(found), n)]


def _steps(engine: Engine, requests: list[int], together: bool) -> Iterator[list[int | None]]:
    """Step the engine, and yield one token of each request at a time.

    Requests run ahead while another is read or waits for room, so their tokens are held back.
    """
    held: dict[int, deque[int]] = {request: deque() for request in requests}
    while True:
        is_behind = any(not held[request] for request in engine._requests)
        flags: list[int] = [is_behind, any(held.values())]
        any_behind, any_held = host.highest(flags, engine._me, *(["dp"] if together else []))
        if any_behind:
            for request, new in engine.step().items():
                held[request] += new.tokens
        elif any_held:
            yield [queue.popleft() if queue else None for queue in held.values()]
        else:
            return
