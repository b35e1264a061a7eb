import math
import statistics
import time
from dataclasses import dataclass

import numpy as np


@dataclass
class Result:
    """Samples of raypar and of its peer, and the ratio of their medians that is wanted."""

    name: str
    ours: list
    peer: str
    theirs: list
    at_least: float | None = None  # This many times as fast.
    at_most: float | None = None  # This many times the cost.
    unit: str = "s"

    @property
    def ratio(self):
        cost = statistics.median(self.ours) / statistics.median(self.theirs)
        return 1 / cost if self.at_least else cost

    @property
    def met(self):
        return self.ratio >= self.at_least if self.at_least else self.ratio <= (self.at_most or math.inf)

    def row(self):
        ratio = f"{self.ratio:.1f}× as fast" if self.at_least else f"{self.ratio:.2f}× the cost"
        target = f"≥ {self.at_least:g}×" if self.at_least else f"≤ {self.at_most:g}×" if self.at_most else "none"
        cells = (
            self.name,
            self._show(self.ours),
            self.peer,
            self._show(self.theirs),
            ratio,
            target + " **missed**" * (not self.met),
        )
        return f"| {' | '.join(cells)} |"

    def _show(self, samples):
        median = statistics.median(samples)
        if self.unit != "s":
            return f"{_digits(median)} {self.unit}"
        scale, unit = (1e6, "µs") if median < 1e-3 else (1e3, "ms") if median < 1 else (1, "s")
        tail = f" ({_digits(np.percentile(samples, 99) * scale)})" if len(samples) >= 100 else ""
        return f"{_digits(median * scale)}{tail} {unit}"


HEADER = "| what | raypar | peer | peer's | ratio | target |\n| --- | --- | --- | --- | --- | --- |"


def _digits(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def timed(fn):
    started = time.perf_counter()
    fn()
    return time.perf_counter() - started


def in_turns(fns, rounds, each, warm=1):
    """Time several functions in alternating blocks, so that the machine's moods hit all alike."""
    samples = [[] for _ in fns]
    for _ in range(rounds):
        for fn, taken in zip(fns, samples, strict=True):
            taken += [timed(fn) for _ in range(warm + each)][warm:]
    return samples
