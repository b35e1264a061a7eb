"""The scheduler and the pages, against a cache that holds whole prefixes in place of keys and values."""

import random

import pytest

from raypar.nn.inference.paged_attention import group
from raypar.nn.inference.pages import PAGE_TOKENS
from raypar.nn.inference.scheduler import Request, Scheduler, microbatches_of


def _run(segments, cache, longest_short):
    for request, start, stop in segments:
        assert request.is_long == (len(request.tokens) > longest_short)
        for at in range(start, stop):
            cache[request.slots[at]] = (request.is_long, *request.tokens[: at + 1])
    for request, _, stop in segments:
        assert all(cache[request.slots[at]] == (request.is_long, *request.tokens[: at + 1]) for at in range(stop))


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_and_sees_only_its_own_tokens(seed):
    dice = random.Random(seed)
    pages, budget, longest_short = dice.randint(6, 20), dice.randint(2, 30), dice.choice([20, 1000])
    scheduler, cache, going, left = Scheduler(pages, budget, longest_short), {}, [], 25
    stem = [dice.randrange(2) for _ in range(30)]
    for _ in range(5000):
        if left and dice.random() < 0.4:
            tokens = [*stem[: dice.randrange(30)], dice.randrange(2)]
            going.append(Request(left := left - 1, tokens, len(tokens) + dice.randint(1, 18), len(tokens)))
            scheduler.add(going[-1])
        if going and dice.random() < 0.02:
            scheduler.remove(going.pop(dice.randrange(len(going))))
        if dice.random() < 0.01:
            scheduler.reset(going, pages)
            cache.clear()
        if dice.random() < 0.02:
            scheduler.grow(pages := pages + dice.randint(1, 3))
        in_use, demand = pages - scheduler._pages.free, scheduler.demand()[0]
        segments = scheduler.plan()
        # A request that turns long is read again, and no longer shares its pages.
        assert in_use <= demand and (longest_short == 20 or pages - scheduler._pages.free <= demand)
        assert bool(segments) == bool(going) and sum(each.size for each in segments if each.size > 1) <= budget
        microbatches = microbatches_of(segments, count := dice.randint(1, 4))
        assert len(microbatches) <= count
        for each in microbatches:
            _run(each, cache, longest_short)
        assert all(0 <= slot < pages * PAGE_TOKENS for slot in cache)
        for request in [each.request for batch in microbatches for each in batch if each.predicting]:
            request.tokens.append(dice.randrange(2))
            request.reported += 1
            if request.reported == request.max_total_tokens:
                scheduler.remove(request)
                going.remove(request)
        if not going and not left:
            break
    assert not going and not left and scheduler._pages.free == pages


def test_answers_to_one_prompt_read_it_once_and_share_its_pages():
    scheduler = Scheduler(100, 1000)
    for number in range(8):
        scheduler.add(Request(number, list(range(161)), 170, 161))
    assert [each.size for each in scheduler.plan()] == [161] + [1] * 7
    assert scheduler._pages.free == 100 - 20 - 8


def test_sequences_of_like_sizes_attend_together():
    assert group([(1, length) for length in range(130, 300)]) == [list(range(170))]
    assert group([(1, 140), (200, 4000), (1, 170), (1, 3000)]) == [[1], [3], [0, 2]]
