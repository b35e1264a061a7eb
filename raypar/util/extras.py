"""Saying which `pip install` brings a package that only some of raypar needs."""

from __future__ import annotations

import importlib.util

from raypar.errors import RayparError

_PACKAGES = {
    "models": ("transformers", "safetensors"),
    "lora": ("peft",),
    "images": ("PIL",),
    "data": ("pyarrow", "pandas"),
    "serve": ("fastapi", "starlette", "uvicorn", "aiohttp", "llguidance"),
}


class MissingExtra(RayparError, ModuleNotFoundError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *only: str) -> None:
    """Check for the extra's packages, or `only` these."""
    if missing := [name for name in only or _PACKAGES[extra] if importlib.util.find_spec(name) is None]:
        raise MissingExtra(
            f"This needs {missing[0]}, which is not installed. On every node: pip install 'raypar[{extra}]'"
        )
