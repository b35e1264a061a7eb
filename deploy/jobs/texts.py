"""Reading a text file as people save it."""

import json
import re
from pathlib import Path

from bs4 import UnicodeDammit


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or Windows text, with Unix line ends and without colour and control codes."""
    data = path.read_bytes()
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"]).unicode_markup if data else ""
    if "\0" in text.rstrip("\0"):
        raise ValueError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8.")
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\ufeff\u200b]", "", re.sub(r"\r\n?", "\n", text))
