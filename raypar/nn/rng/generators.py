"""The states of a rank's random generators, as plain data."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raypar.comm.records import digest
from raypar.layout.geometry import Geometry
from raypar.layout.grid import DENSE_AXES
from raypar.nn.collectives import mappings
from raypar.nn.collectives.value_digest import digest_of
from raypar.nn.rng.seeds import default_generators
from raypar.rank.context import Rank
from raypar.util.coords import Coords

Axes = dict[str, list[str]]  # By the name of a generator.


def states(me: Rank) -> dict[str, Any]:
    """Return the state of each random generator, by name. "raypar/cpu/tp-dp" is that of `me.generator("tp", "dp")`."""
    found: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    for kind, generator in zip(("cpu", "cuda"), default_generators(me.device), strict=False):
        found[f"torch/{kind}"] = generator.get_state()
    for axes, generator in me.generators.items():
        found[f"raypar/{me.device.type}/{'-'.join(axes)}"] = generator.get_state()
    return found


def restore(me: Rank, saved: Mapping[str, Any]) -> None:
    """Set the generators to states that `states` has returned. Those of another kind of device are left out."""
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


def differing_axes(by_rank: Sequence[Mapping[str, Any]], layout: Geometry) -> Axes:
    """Return, by generator, the axes along which its state differs.

    `by_rank` has anything of each state that can be compared.
    """
    groups = {axis: layout.groups(axis) for axis in DENSE_AXES if layout._size(axis) > 1}
    return {
        name: [
            axis
            for axis in groups
            if any(len({by_rank[rank].get(name) for rank in group}) > 1 for group in groups[axis])
        ]
        for name in by_rank[0]
    }


def carry(me: Rank, saved: Mapping[str, Any], old: Geometry, source: Coords, apart: Axes) -> None:
    """Go on from the states that the rank at `source` had under an `old` layout. Call it on every rank.

    Ranks that should draw differently get different seeds, made from those states. They should along the axes in `apart`,
    and along one that the old layout did not have, if they do now.
    """
    own = {name: digest_of(state) for name, state in states(me).items()}
    now = differing_axes(mappings.all_objects(own, me.group()), me.layout)
    restore(me, saved)
    for name, state in saved.items():
        axes = [*apart.get(name, ()), *(axis for axis in now.get(name, ()) if old._size(axis) == 1)]
        place: Any = [
            (axis, at)
            for axis in DENSE_AXES
            if axis in axes and (at := getattr(me.coords, axis)) != getattr(source, axis)
        ]
        if name.startswith("raypar/"):
            along = tuple(filter(None, name.split("/")[2].split("-")))
            first = (me.peers(*along) if along else None) or [me.rank]
            place = [
                (axis, at)
                for axis, at in zip(DENSE_AXES, me.layout.coords(first[0]), strict=False)
                if at != getattr(source, axis) and axis not in along
            ]
        if place:
            _seed(me, name, digest(f"{digest_of(state)} {place}") >> 2)


def _seed(me: Rank, name: str, seed: int) -> None:
    match name.split("/"):
        case ["python"]:
            random.seed(seed)
        case ["numpy"]:
            np.random.seed(seed % 2**32)
        case ["torch", kind]:
            for generator in (
                generator for generator in default_generators(me.device) if generator.device.type == kind
            ):
                generator.manual_seed(seed)
        case ["raypar", kind, axes] if kind == me.device.type:
            me.generator(*filter(None, axes.split("-"))).manual_seed(seed)
