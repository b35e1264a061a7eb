"""Training is simulated here with a made-up clock, so that steps can be long and the window can cut them anywhere."""

import random

import pytest

import raypar
from raypar.comm.usage import Times, Usage
from raypar.nn.training.schedule import _simulate
from raypar.world.stragglers import PERIODS, slow_ranks

WINDOW = 10
LAYOUTS = [raypar.Layout(pp=pp, dp=dp) for pp, dp in [(2, 1), (3, 1), (4, 1), (8, 1), (1, 2), (1, 5), (2, 3)]]


def training(dice, layout, steps, slow=None, pause=0.0):
    """Each rank's periods, in a window that holds so many steps. One rank pauses once, for `pause` seconds."""
    microbatches, backward = layout.pp * dice.choice([1, 2, 4]), dice.choice([0.02, 2])
    forward = WINDOW / steps / ((microbatches + layout.pp - 1) * (1 + backward)) / (1 if slow is None else 1.2)
    ranks = range(layout.world_size)
    now = [dice.uniform(1000, 1001)] * len(ranks)
    usages = [Usage() for _ in ranks]
    for usage in usages:
        usage.begin_call(now[0], counts=True)

    def wait(rank, label, until):
        usages[rank].add_wait(label, now[rank], until := max(until, now[rank]))
        now[rank] = until

    stages = layout.groups("dp")
    passes = _simulate(layout.pp, 1, microbatches, True)
    count = int(steps) + 2
    pauses = {(dice.randrange(2, count), dice.choice(ranks)): pause}
    for step in range(count):
        ends = {}
        for each in passes:
            for replica, rank in enumerate(stages[each.chunk]):
                wait(rank, "pipeline", ends.get((replica, each.moved(-1)), 0))
                seconds = forward * (1 if each.forward else backward) * (1.2 if rank == slow else 1)
                now[rank] += seconds * dice.gauss(1, 0.02) + pauses.pop((step, rank), 0)
                ends[replica, each] = now[rank]
        for rank in ranks:
            wait(rank, "dp", max(now))
    for usage in usages:
        usage.end_call(now[0])
    end = now[0] - dice.choice([0, dice.uniform(0, WINDOW / steps)])
    return {rank: usages[rank].periods(end - WINDOW, end, PERIODS, []) for rank in ranks}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_three_steps_name_a_rank_that_takes_a_fifth_longer_and_otherwise_nobody(layout):
    dice = random.Random(0)
    for steps in (dice.uniform(3, 8) for _ in range(20)):
        slow = dice.randrange(layout.world_size)
        assert slow_ranks(layout, training(dice, layout, steps, slow)) == {slow: pytest.approx(0.2, abs=0.08)}
        assert slow_ranks(layout, training(dice, layout, steps)) == {}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_one_pause_names_nobody(layout):
    dice = random.Random(0)
    for _ in range(20):
        assert slow_ranks(layout, training(dice, layout, dice.uniform(6, 20), pause=dice.uniform(0.2, 1))) == {}


@pytest.mark.parametrize("seed", range(20))
def test_unequal_stages_noise_and_one_pause_name_nobody_and_a_fifth_more_always_does(seed):
    def found():
        return slow_ranks(layout, {rank: [Times(each, {}) for each in own] for rank, own in times.items()})

    dice = random.Random(seed)
    layout = raypar.Layout(tp=dice.choice([1, 2, 4]), dp=dice.choice([2, 3]), pp=dice.choice([1, 3]))
    ranks = range(layout.world_size)
    by_stage = [dice.uniform(0.4, 0.8) for _ in range(layout.pp)]
    times = {rank: [by_stage[layout.coords(rank).pp] * dice.gauss(1, 0.04) for _ in range(PERIODS)] for rank in ranks}
    times[dice.choice(ranks)][dice.randrange(PERIODS)] += 0.5
    assert found() == {}
    slow = min(ranks, key=lambda rank: max(times[rank]))
    times[slow] = [1.2 * each + 0.05 for each in times[slow]]
    assert list(found()) == [slow]


def test_time_between_calls_does_not_count():
    periods = {}
    for rank in range(2):
        usage = Usage()
        for start in (1000, 1008, 1008.5, 1009, 1009.5):
            usage.begin_call(start, counts=True)
            if start > 1000 and rank == 0:
                usage.add_wait("dp", start + 0.4, start + 0.48)
            usage.end_call(start + (0.48 if start > 1000 else 0.01))
        periods[rank] = usage.periods(1000, 1010, PERIODS, [])
    assert slow_ranks(raypar.Layout(dp=2), periods) == {1: pytest.approx(0.2, abs=0.02)}


def test_nobody_is_slow_before_any_call_or_if_no_rank_answers():
    assert slow_ranks(raypar.Layout(dp=2), {rank: Usage().periods(0, 10, PERIODS, []) for rank in range(2)}) == {}
    assert slow_ranks(raypar.Layout(dp=2), {}) == {}
