"""Reading a text file as people save it."""

import codecs
import re
from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or Windows text, with Unix line ends and without colour and control codes."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data:
        raise ValueError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8.")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\ufeff\u200b]", "", re.sub(r"\r\n?", "\n", text))
