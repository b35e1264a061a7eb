"""Reading text, and records of JSON with their line numbers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from raypar.errors import UsageError
from raypar.storage.paths import local_path

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_OPENS_ARRAY = re.compile(r"[\s\ufeff]*\[")


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """A file's text, with Unix line ends. One that does not decode is an error that names the line."""
    data = local_path(path).read_bytes()
    remedy = "Name its encoding, as in --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise UsageError(f"There is no encoding named {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(f"{path}, line {line}, is not {encoding}: {error.reason}. {remedy}") from None
    if "\0" in (text := text.rstrip("\0")):
        raise UsageError(f"{path} has NUL bytes, so it is no text in {encoding}. {remedy}")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def records_in(text: str, path: object) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on. They follow one another, or are in one array."""
    decoder = json.JSONDecoder(strict=False)
    at, counted, line = 0, 0, 1

    def decode(start: int) -> tuple[Any, int]:
        try:
            return decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            why = getattr(error, "msg", "It is nested too deeply")
            raise UsageError(f"{path}, line {line}: this record is no JSON: {why}.") from None

    if opening := _OPENS_ARRAY.match(text):
        first = counted = _skip(text, opening.end())
        line += text.count("\n", 0, first)
        is_one_chat = text[first : first + 1] == "{" and {"role", "from"} & decode(first)[0].keys()
        if is_one_chat:
            counted, line = 0, 1
        else:
            at, text = first, text.rstrip().removesuffix("]")
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        record, at = decode(at)
        yield line, record


def _skip(text: str, at: int) -> int:
    return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
