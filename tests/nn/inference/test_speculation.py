"""Guessing changes how many steps an answer takes, and nothing else."""

from array import array

import pytest

import raypar
from raypar import nn
from raypar.nn.inference import speculation
from raypar.nn.inference.requests import Request
from tests.nn.inference.test_engine import MIXED_WINDOWS, prompts_of
from tests.nn.oracle import pair

OPTIONS = [
    {},
    {"temperature": 0.2, "seed": 1, "top_logprobs": 2},
    {"temperature": 1.0, "seed": 2, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {7: 4.0}},
    {"echo": True},
]


def _alone_and_together(engine):
    """Each set of options by itself and then all at once, with the number of steps."""
    found, steps = [], 0
    for batch in (*([each] for each in OPTIONS), OPTIONS):
        prompt = prompts_of(4, seed=len(found))[0] * 3
        answers = {engine.add(prompt, max_new_tokens=30, stop_tokens=[], **each): nn.Answer() for each in batch}
        while engine.has_requests():
            steps += 1
            for request, new in engine.step().items():
                answers[request]._extend(new)
        found += answers.values()
    return found, steps


def _compare(draft):
    model = pair("qwen2", **MIXED_WINDOWS)[1]
    drafts = {"same": lambda: model, "other": lambda: pair("llama", num_hidden_layers=2, vocab_size=35)[1]}
    plain, plain_steps = _alone_and_together(nn.Engine(model))
    guessed, steps = _alone_and_together(nn.Engine(model, speculate=True, draft=draft and drafts[draft]()))
    for found, expected in zip(guessed, plain, strict=True):
        assert (found.tokens, found.finish_reason) == (expected.tokens, "length")
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert list(map(list, found.top_logprobs)) == list(map(list, expected.top_logprobs))
    return steps / plain_steps


@pytest.mark.parametrize(("draft", "most_steps"), [(None, 0.95), ("same", 0.4), ("other", 1)])
def test_the_tokens_are_the_same_with_guesses_in_fewer_steps(world, draft, most_steps):
    assert max(world.with_layout("tp=2,pp=2").run(_compare, draft)) <= most_steps


def test_a_stop_token_ends_the_guesses_and_a_mask_allows_none(world):
    def check():
        engine = nn.Engine(pair("llama")[1], speculate=True)
        request = engine.add([7] * 20, logit_bias={7: 100}, max_new_tokens=25, stop_tokens=[])
        sizes = [len(engine.step(masks)[request].tokens) for masks in ({}, {request: None}, {})]
        engine._requests[request].stops = {7}
        return sizes[:2], sizes[2] > 2, engine.step()[request].tokens, engine.has_requests()

    assert world.run(check)[0] == ([1, 1], True, [7], False)


def test_guessing_steps_aside_in_a_full_batch_and_after_misses():
    request = Request(0, array("q", [*range(40), 99, *range(20)]), 100, 61)
    alone, crowded = (speculation.least_chance(count, "cpu") for count in (1, 64))
    assert speculation.guess_from_text(request, alone)[:3] == [20, 21, 22]
    assert speculation.guess_from_text(request, crowded) == []
    request.misses = 30
    assert speculation.guess_from_text(request, alone) == []


def test_a_draft_with_a_shorter_context_is_refused(world):
    with pytest.raises(raypar.RankError, match="context of 20 tokens is shorter"):
        world.run(lambda: nn.Engine(pair("llama")[1], draft=pair("llama", max_position_embeddings=20)[1]))
