"""Reading a text file as people save it."""

import re
from pathlib import Path

import raypar


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """With Unix line ends, and without colour and control codes."""
    text = raypar.data.read_text(path, encoding)
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x01-\x08\x0e-\x1b\x7f\ufeff\u200b]", "", text)
