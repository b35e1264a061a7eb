"""Named timers that wait for the device, and can be compared over the ranks."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from raypar.compat import comms
from raypar.errors import UsageError

TOTAL = "total"


class Spread(NamedTuple):
    """Seconds, over the ranks that have used a timer."""

    min: float
    max: float
    mean: float


class Timer:
    """Adds up the time between each `start` and `stop`. Of their arguments, only `barrier=True` has an effect."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._total = 0.0
        self._since: float | None = None

    def start(self, *args: Any, **kwargs: Any) -> Self:
        now = _now(kwargs.get("barrier"))
        self._since = now if self._since is None else self._since
        return self

    def stop(self, *args: Any, **kwargs: Any) -> Self:
        now = _now(kwargs.get("barrier"))
        self._total += 0.0 if self._since is None else now - self._since
        self._since = None
        return self

    def reset(self) -> None:
        self._total = 0.0
        self._since = None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Seconds so far on this rank. A running timer goes on."""
        running = self._since is not None
        total = self.stop(barrier=barrier)._total
        self._total = 0.0 if reset else total
        if running:
            self.start()
        return total

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Timers:
    """`timers("x")` is the timer of that name. Used as a timer itself, this is the one named first, or "total"."""

    def __init__(self) -> None:
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str = TOTAL, *args: Any, **kwargs: Any) -> Timer:
        return self._timers.setdefault(name, Timer(name))

    def start(self, *args: Any, **kwargs: Any) -> Self:
        self._named(args).start(**kwargs)
        return self

    def stop(self, *args: Any, **kwargs: Any) -> Self:
        self._named(args).stop(**kwargs)
        return self

    def stats(self, names: Iterable[str] | None = None, reset: bool = False) -> dict[str, Spread]:
        """The least, most and mean seconds of each timer. Call it on every rank."""
        wanted = list(self._timers) if names is None else [names] if isinstance(names, str) else names
        own = {name: self._timers[name].elapsed(reset) for name in wanted if name in self._timers}
        everyone: list[Any] = [own] * comms.get_world_size()
        if len(everyone) > 1:
            dist.all_gather_object(everyone, own)
        seconds = {
            name: [timings[name] for timings in everyone if name in timings] for rank in everyone for name in rank
        }
        return {
            name: Spread(min(by_rank), max(by_rank), sum(by_rank) / len(by_rank)) for name, by_rank in seconds.items()
        }

    def log(self, names: Iterable[str] | None = None, normalizer: float = 1.0, reset: bool = True, **_: Any) -> None:
        """Print `stats` on rank 0, in milliseconds divided by `normalizer`. Call it on every rank."""
        if not normalizer > 0:
            raise UsageError(f"normalizer must be above 0, not {normalizer!r}.")
        for name, spread in self.stats(names, reset).items():
            if comms.is_main_process():
                figures = (f"{label} {1000 * value / normalizer:.2f}" for label, value in spread._asdict().items())
                print(f"{name}: {', '.join(figures)} ms", flush=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _named(self, args: tuple[Any, ...]) -> Timer:
        return self(args[0] if args and isinstance(args[0], str) else TOTAL)


def _now(barrier: object) -> float:
    if barrier:
        comms.synchronize()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
