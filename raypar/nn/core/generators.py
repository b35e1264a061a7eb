"""The states of a rank's random generators, as plain data."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from raypar.nn.core.randomness import default_generators
from raypar.rank.context import Rank


def states(me: Rank) -> dict[str, Any]:
    """By name. "raypar/cpu/tp-dp" is that of `me.generator("tp", "dp")`."""
    found: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    for kind, each in zip(("cpu", "cuda"), default_generators(me.device), strict=False):
        found[f"torch/{kind}"] = each.get_state()
    for axes, each in me._generators.items():
        found[f"raypar/{me.device.type}/{'-'.join(axes)}"] = each.get_state()
    return found


def restore(me: Rank, saved: Mapping[str, Any]) -> None:
    """Those of another kind of device are left out."""
    defaults = dict(zip(("cpu", "cuda"), default_generators(me.device), strict=False))
    for name, state in saved.items():
        match name.split("/"):
            case ["python"]:
                random.setstate(state)
            case ["numpy"]:
                np.random.set_state(state)
            case ["torch", kind] if kind in defaults:
                defaults[kind].set_state(state)
            case ["raypar", kind, axes] if kind == me.device.type:
                me.generator(*filter(None, axes.split("-"))).set_state(state)
