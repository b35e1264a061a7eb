"""Megatron-style parallelism on Ray. Importing this loads neither Ray nor torch.

Start with `launch` in `world`, which is the caller's side, and with `nn` for models. docs/architecture.md has the rest.
"""

from __future__ import annotations

import importlib
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from raypar.errors import (
    CallSkipped,
    CheckpointError,
    CollectiveMismatch,
    LayoutError,
    PlacementError,
    PlacementWarning,
    RankDied,
    RankError,
    RankTimeout,
    RayparError,
    SerializationError,
    SlowRankWarning,
    StateLost,
    UsageError,
    WorldClosed,
)

__all__ = [
    "LLM",
    "CallSkipped",
    "CheckpointError",
    "CollectiveMismatch",
    "Fields",
    "Layout",
    "LayoutError",
    "PlacementError",
    "PlacementWarning",
    "RankDied",
    "RankError",
    "RankTimeout",
    "RayparError",
    "Rows",
    "SerializationError",
    "SlowRankWarning",
    "StateLost",
    "UsageError",
    "World",
    "WorldClosed",
    "attach",
    "bundles",
    "connect",
    "current",
    "init",
    "launch",
    "one_result",
    "per_rank",
    "plan",
    "readonly",
    "report",
    "split",
    "stateful",
]

_HOMES = MappingProxyType(
    {
        "Fields": "rows.columns",
        "LLM": "llm.llm",
        "Layout": "layout.model",
        "Rows": "rows.columns",
        "World": "world.world",
        "attach": "world.launch",
        "bundles": "world.bundles",
        "connect": "world.connect",
        "current": "rank.state",
        "init": "rank.standalone",
        "launch": "world.launch",
        "one_result": "rank.marks",
        "per_rank": "rank.marks",
        "plan": "planner.search",
        "readonly": "rank.marks",
        "report": "rank.reports",
        "split": "rank.marks",
        "stateful": "rank.marks",
    }
)
_PACKAGES = ("data", "nn", "serve", "storage")


def load_ipython_extension(shell: Any) -> None:
    """Add the magics. `%load_ext raypar` calls this."""
    shell.register_magics(importlib.import_module("raypar.notebook.magics").RayparMagics)


if TYPE_CHECKING:
    from raypar import data as data
    from raypar import nn as nn
    from raypar import serve as serve
    from raypar import storage as storage
    from raypar.layout.model import Layout
    from raypar.llm.llm import LLM
    from raypar.planner.search import plan
    from raypar.rank.marks import one_result, per_rank, readonly, split, stateful
    from raypar.rank.reports import report
    from raypar.rank.standalone import init
    from raypar.rank.state import current
    from raypar.rows.columns import Fields, Rows
    from raypar.world.bundles import bundles
    from raypar.world.connect import connect
    from raypar.world.launch import attach, launch
    from raypar.world.world import World
else:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"raypar.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'raypar' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"raypar.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, *_PACKAGES]
