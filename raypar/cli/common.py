"""What the commands share."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

import typer
from rich.console import Console

from raypar.errors import LayoutError, RayparError, UsageError
from raypar.layout.model import Layout
from raypar.util.extras import MissingExtra


def console() -> Console:
    """Names and paths are the user's text, so nothing is read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def read_layout(text: str) -> Layout:
    """A layout's string, or the path of its file."""
    is_path = os.path.isfile(text) or text.lower().endswith((".json", ".yaml", ".yml", ".toml"))
    return Layout.load(text) if is_path else Layout.parse(text)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Show raypar's errors as their message alone. Bad input exits with 2, anything else with 1."""
    try:
        yield
    except RayparError as error:
        print(f"raypar: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, LayoutError | UsageError | MissingExtra) else 1) from None
