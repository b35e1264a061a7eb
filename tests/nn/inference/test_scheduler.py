"""The scheduler and the pages, against a cache that holds whole prefixes in place of keys and values."""

import random
from array import array

import numpy as np
import pytest

from raypar.nn.inference.paged_attention import alike
from raypar.nn.inference.pages import PAGE_TOKENS
from raypar.nn.inference.requests import Request
from raypar.nn.inference.scheduler import Scheduler, microbatches_of


def _run(segments, cache, longest_short, windows):
    def slot_and_content(request, group, at):
        assert at // PAGE_TOKENS >= request.freed[group]
        slot = request.pages[group][at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        return slot, (group, request.is_long, *request.with_guesses[: at + 1])

    for group, window in enumerate(windows):
        for request, start, stop in segments:
            assert request.is_long == (len(request.with_guesses) > longest_short)
            cache.update(slot_and_content(request, group, at) for at in range(start, stop))
        for request, start, stop in segments:
            for at in range(max(0, start + 1 - window) if window else 0, stop):
                assert slot_and_content(request, group, at) in cache.items()


@pytest.mark.parametrize("seed", range(90))
def test_every_request_ends_and_sees_only_its_own_tokens(seed):
    dice = random.Random(seed)
    budget, longest_short = dice.randint(2, 30), dice.choice([20, 1000])
    windows = dice.choice([[None], [dice.randint(1, 20)], [None, *[dice.randint(1, 20)] * 2]])
    pages = Scheduler(1, budget, longest_short, windows).most_pages(48) + dice.randint(0, 14)
    scheduler, cache, going, left = Scheduler(pages, budget, longest_short, windows), {}, [], 25
    stem = [dice.randrange(2) for _ in range(30)]
    for _ in range(5000):
        if left and dice.random() < 0.4:
            tokens = array("q", [*stem[: dice.randrange(30)], dice.randrange(2)])
            going.append(Request(left := left - 1, tokens, len(tokens) + dice.randint(1, 18), len(tokens)))
            scheduler.add(going[-1])
        if going and dice.random() < 0.02:
            scheduler.remove(going.pop(dice.randrange(len(going))))
        if dice.random() < 0.01:
            scheduler.reset(going, pages)
            cache.clear()
        if dice.random() < 0.02:
            scheduler.grow(pages := pages + dice.randint(1, 3))
        for request in scheduler.running:
            if request.read + 1 == len(request.tokens):
                request.guesses = [dice.randrange(2) for _ in range(dice.choice([0, 0, 1, 8]))]
        in_use, demand = pages - scheduler._pages.free, scheduler.demand()[0]
        segments = scheduler.plan()
        # A request that turns long is read again, and no longer shares its pages.
        assert in_use <= demand and (longest_short == 20 or pages - scheduler._pages.free <= demand)
        assert bool(segments) == bool(going)
        assert sum(each.size for each in segments if each.size - len(each.request.guesses) > 1) <= budget
        microbatches = microbatches_of(segments, count := dice.randint(1, 4))
        assert len(microbatches) <= count
        for each in microbatches:
            _run(each, cache, longest_short, windows)
        assert all(0 <= slot < pages * PAGE_TOKENS for slot in cache)
        for request in [each.request for each in segments if each.predicting]:
            right = request.guesses[: dice.randint(0, len(request.guesses))]
            request.tokens.extend([*right, dice.randrange(2)])
            request.reported, request.guesses = len(request.tokens), []
            scheduler.advance(request, len(right))
            assert request.reported <= request.max_total_tokens
            if request.reported == request.max_total_tokens:
                scheduler.remove(request)
                going.remove(request)
        if not going and not left:
            break
    assert not going and not left and scheduler._pages.free == pages


@pytest.mark.parametrize(("windows", "used"), [([None], 20 + 8), ([None, 16], 20 + 20 + 2 * 8)])
def test_answers_to_one_prompt_read_it_once_and_share_its_pages(windows, used):
    scheduler = Scheduler(100, 1000, windows=windows)
    for number in range(8):
        scheduler.add(Request(number, array("q", range(161)), 170, 161))
    assert [each.size for each in scheduler.plan()] == [161] + [1] * 7
    assert scheduler._pages.free == 100 - used


def test_sequences_of_like_sizes_attend_together():
    def batches(queries, keys):
        return [each.tolist() for each in alike(np.array(queries), np.array(keys))]

    assert batches([1] * 170, range(130, 300)) == [list(range(170))]
    assert batches([1, 200, 1, 1], [140, 4000, 170, 3000]) == [[1], [3], [0, 2]]
    assert batches([1] * 3, [100_000] * 3) == [[0], [1], [2]]
