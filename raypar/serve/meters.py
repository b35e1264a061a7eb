"""What a replica reports to Ray's metrics."""

from __future__ import annotations

from collections import Counter

from ray.serve import metrics

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Meters:
    """A request only notes its figures. They go to Ray at each health check, since that takes longer than a call."""

    def __init__(self) -> None:
        self.requests = 0  # Waiting or running.
        self.recoveries = 0
        self.latencies: list[tuple[str, str, float]] = []  # The method, the outcome and the seconds.
        self.tokens: Counter[str] = Counter()
        self._depth = metrics.Gauge("raypar_queue_depth", "Requests that wait for the ranks or run on them.")
        self._recoveries = metrics.Counter("raypar_recoveries", "Failed calls that the world outlived.")
        self._tokens = metrics.Counter("raypar_tokens", "Tokens read and generated.", tag_keys=("kind",))
        self._latency = metrics.Histogram(
            "raypar_request_latency_seconds",
            "From a request's arrival at a replica to its end.",
            list(SECONDS),
            tag_keys=("method", "outcome"),
        )

    def report(self) -> None:
        self._depth.set(self.requests)
        if self.recoveries:
            self._recoveries.inc(self.recoveries)
        for kind, count in (+self.tokens).items():
            self._tokens.inc(count, {"kind": kind})
        for method, outcome, seconds in self.latencies:
            self._latency.observe(seconds, {"method": method, "outcome": outcome})
        self.recoveries = 0
        self.latencies = []
        self.tokens = Counter()
