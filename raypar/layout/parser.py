"""Reading the fields of a layout from a string, or from a JSON, YAML or TOML file."""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from raypar.errors import LayoutError
from raypar.layout.fields import clip, whole_number

FORMAT_VERSION = 1
MAX_BYTES = 65536

Pairs = list[tuple[object, Any]]

_AXIS = r"(?:tp|cp|ep|dp|pp)\b"
_BETWEEN = re.compile(r"[\s,;{}\\]*")
_PAIR = re.compile(
    rf"""["']?(?P<name>-{{0,2}}[a-z][\w-]*)["']?
    (?:[ \t]*[=:][ \t]*|[ \t]+)
    (?P<value>"[^"]*"|'[^']*'|\[[^\]]*\]
        |{_AXIS}(?:[-, ]+{_AXIS}(?![ \t]*[=:]|[ \t]+\d))*(?![\w-])  # an order may hold commas and spaces
        |[^\s,;{{}}]+)""",
    re.VERBOSE | re.IGNORECASE,
)


def parse_pairs(text: str) -> Pairs:
    """Split `tp=2,pp=2`, `TP: 2 PP: 2` or `--tensor-model-parallel-size 2` into names and values."""
    if not isinstance(text, str):
        raise LayoutError(f"A layout is a Layout or a string such as 'tp=2,dp=2', not {clip(text)}.")
    if len(text) > MAX_BYTES:
        raise LayoutError(f"A layout string may have {MAX_BYTES:,} characters; this has {len(text):,}.")
    text = re.sub(r"#.*", "", _plain(text))
    pairs: Pairs = []
    at = 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        pair = _PAIR.match(text, at)
        if pair is None:
            raise LayoutError(f"Cannot read a layout at {clip(text[at:])}. Write it as 'tp=2,pp=2,dp=2'.")
        pairs.append((pair["name"], re.sub(r"""["'\[\]]""", "", pair["value"])))
        at = pair.end()
    if not pairs:
        raise LayoutError("The layout is empty. Write it as 'tp=2,dp=2', or 'dp=1' for one rank.")
    return pairs


def load_pairs(path: str | os.PathLike[str]) -> Pairs:
    """Read a file's fields: those under its `layout` key if it has one, else those at the top."""
    try:
        with open(Path(path).expanduser(), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LayoutError(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise LayoutError(f"is larger than the {MAX_BYTES:,} bytes that a layout file may have.")
    text = re.sub(r"(?m)^```.*", "", _plain(_decode(data)))  # As pasted from a page of documentation.
    pairs = _document(text, Path(path).suffix.lower())
    for name, value in pairs:
        if _is(name, "version") and whole_number("version", value) > FORMAT_VERSION:
            raise LayoutError(f"has format version {value}; this raypar reads up to {FORMAT_VERSION}. Upgrade raypar.")
    sections = [value for name, value in pairs if _is(name, "layout")]
    if len(sections) > 1:
        raise LayoutError("has two `layout` sections. Keep one.")
    if sections:
        pairs = sections[0].pairs if isinstance(sections[0], _Table) else parse_pairs(sections[0])
    pairs = [pair for pair in pairs if not _is(pair[0], "version")]
    if not pairs:
        raise LayoutError("holds no layout. Write fields such as `tp: 2`.")
    return pairs


class _Table:
    """A mapping that keeps repeated keys, so that they can be refused."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    def __repr__(self) -> str:
        return "a table"


def _document(text: str, suffix: str) -> Pairs:
    """Parse a file's text by its suffix, into the names and values at its top."""
    import yaml

    reader = {".json": _json, ".toml": _toml}.get(suffix, _yaml)
    try:
        top = reader(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        # Trailing commas, comments in JSON, tabs, `tp:2`: the string syntax takes them all, or the error stands.
        try:
            return parse_pairs(re.sub(r"//.*", "", text))
        except LayoutError:
            kind = suffix[1:].upper() if reader is not _yaml else "YAML"
            raise LayoutError(f"is not valid {kind}: {' '.join(str(error).split())[:300]}") from None
    if isinstance(top, str):
        return parse_pairs(top)
    if top is not None and not isinstance(top, _Table):
        raise LayoutError("must hold names and values, such as `tp: 2`.")
    return top.pairs if top else []


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=lambda pairs: _Table(list(pairs)))


def _toml(text: str) -> Any:
    def convert(value: Any) -> Any:
        return _Table([(key, convert(inner)) for key, inner in value.items()]) if isinstance(value, dict) else value

    return convert(tomllib.loads(text))


def _yaml(text: str) -> Any:
    import yaml

    def convert(node: Any, depth: int) -> Any:
        # Scalars stay text, so 010 is ten and `no` is no boolean. Only `layout` is entered: aliases cannot blow up.
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [child.value if isinstance(child, yaml.ScalarNode) else None for child in node.value[:16]]
        if depth == 0:
            return _Table([])
        keys = [convert(key, 0) for key, _ in node.value]
        values = [
            convert(value, depth - 1 if _is(key, "layout") else 0)
            for key, (_, value) in zip(keys, node.value, strict=True)
        ]
        return _Table(list(zip(keys, values, strict=True)))

    top = yaml.compose(text.expandtabs(4), yaml.BaseLoader)
    return None if top is None else convert(top, 2)


def _decode(data: bytes) -> str:
    """Turn a layout file's bytes into text.

    Format 1 takes any Unicode encoding, and Windows' own. Its fields are ASCII, so no guess can change one.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")


def _plain(text: str) -> str:
    """Undo what editors and web pages do to text: byte-order marks, odd spaces, curly quotes and dashes."""
    swaps = str.maketrans("“”‘’–—−", "\"\"''---", "\ufeff\u200b\x1a")
    return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFKC", text).translate(swaps))


def _is(written: object, name: str) -> bool:
    return str(written).strip().lower() == name
