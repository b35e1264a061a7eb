"""Finding the ranks that compute longer than their peers."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from raypar.comm.usage import Times
from raypar.layout.geometry import Geometry

PERIODS = 40
LEAST_EXCESS = 0.10  # Over the ranks that a rank is compared with.
LEAST_SHARE = 0.03  # Of the time in calls. A smaller excess holds nobody up.
LEAST_SECONDS = 0.05


def slow_ranks(layout: Geometry, periods: Mapping[int, Sequence[Times]]) -> dict[int, float]:
    """By how much each slow rank computes longer than the median of its peers. Waiting does not count.

    One pause is no fault, so half of the least excess must also show in each half of the time. Single periods cannot
    be compared for that, since a pipeline's stages compute at different moments.
    """
    lengths = [max(times.in_calls for times in same) for same in zip(*periods.values(), strict=True)]
    in_calls = sum(lengths)
    least_seconds = max(LEAST_SHARE * in_calls, LEAST_SECONDS)
    if in_calls < least_seconds:
        return {}

    def excesses(start: float, end: float, least: float) -> dict[int, float]:
        weights = _tapered(lengths, start * in_calls, end * in_calls)
        computing = {
            rank: sum(weight * times.computing for weight, times in zip(weights, own, strict=True))
            for rank, own in periods.items()
        }
        return {
            rank: extra / max(typical, LEAST_SECONDS)
            for rank, typical in _medians_of_peers(layout, computing).items()
            if (extra := computing[rank] - typical) > max(least * typical, (end - start) * least_seconds)
        }

    lasting = excesses(0, 0.5, LEAST_EXCESS / 2).keys() & excesses(0.5, 1, LEAST_EXCESS / 2).keys()
    return {rank: excess for rank, excess in excesses(0, 1, LEAST_EXCESS).items() if rank in lasting}


def _tapered(lengths: Sequence[float], start: float, end: float) -> list[float]:
    """A weight for each period: a sine window from `start` to `end`, in seconds of calls, with a mean of 1.

    The ends cut through a step, of which one stage has done more than another. Equal weights would count that as slow.
    """
    middles = (until - length / 2 for until, length in zip(itertools.accumulate(lengths), lengths, strict=True))
    return [math.pi / 2 * math.sin(math.pi * (at - start) / (end - start)) if start < at < end else 0 for at in middles]


def _medians_of_peers(layout: Geometry, computing: Mapping[int, float]) -> dict[int, float]:
    """Compare each rank in the slower half of its stage with its peers, or with the other stages if it has none."""
    stages = defaultdict(list)
    for rank in sorted(computing, key=computing.__getitem__):
        stages[layout.coords(rank).pp if layout.pp < layout.world_size else 0].append(rank)
    return {
        rank: computing[ranks[middle - 1]]
        for ranks in stages.values()
        if (middle := len(ranks) // 2)
        for rank in ranks[middle:]
    }
