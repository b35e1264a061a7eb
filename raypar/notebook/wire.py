"""Rich output on its way from a rank. It goes as a line of standard output, and so stays live and in order."""

from __future__ import annotations

import json
import secrets
from typing import Any

SLICES = "application/vnd.raypar.slices+json"
Bundle = dict[str, Any]  # By MIME type, as Jupyter has it.


# The running cell's, on a rank.
marks = [""]


def new_mark() -> str:
    """What starts such a line in one cell. It is random, so that no text which the cell prints can pass for HTML."""
    return f"\x1eraypar:{secrets.token_hex(8)}"


def pack(bundle: Bundle) -> str:
    return f"{marks[0]}{json.dumps(bundle, default=str)}\n"


def unpack(data: bytes) -> Bundle:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {"text/plain": "[This output was mixed with another thread's, and is lost.]"}
