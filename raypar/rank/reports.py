"""`raypar.report`: a rank's metrics, on their way to the caller."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

from raypar.errors import UsageError
from raypar.rank.state import current

unsent: deque[bytes] = deque()  # They go with the rank's output.


def report(metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Send numbers from a rank to the caller: to `world.reports`, and to `launch`'s `on_report` or the Tune trial.

    Any rank may call it, and it waits for no other. What several ranks report alike arrives once, and a call that runs
    again after a failure reports nothing twice. With no world, as under torchrun, it prints them.
    """
    me = current()
    plain = {name: _plain(name, value) for name, value in {**(metrics or {}), **named}.items()}
    if me.process.world_identity is None:
        print(as_line(plain))
    elif not me.replaying:
        unsent.append(json.dumps(plain).encode())


def as_line(metrics: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}" for name, value in metrics.items()
    )


def _plain(name: str, value: Any) -> Any:
    if hasattr(value, "item") and all(size == 1 for size in value.shape):
        value = value.item()
    if not isinstance(value, int | float | str | None):
        kind = (
            f"{type(value).__name__} of shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        )
        raise UsageError(
            f"report takes single numbers and texts, but {name} is a {kind}. Report its mean, or return it."
        )
    return value
