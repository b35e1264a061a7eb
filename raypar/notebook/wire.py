"""Rich output on its way from a rank. It goes as a line of standard output, and so stays live and in order."""

from __future__ import annotations

import json
from typing import Any

MARK = b"\x1eraypar:"
SLICES = "application/vnd.raypar.slices+json"
Bundle = dict[str, Any]  # By MIME type, as Jupyter has it.


def pack(bundle: Bundle) -> str:
    return f"{MARK.decode()}{json.dumps(bundle, default=str)}\n"


def unpack(data: bytes) -> Bundle:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {"text/plain": "[This output was mixed with another thread's, and is lost.]"}
