"""JSON schemas as llguidance's grammars, within limits that keep one request from ending or stalling a replica."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raypar.llm.errors import BadRequest

MOST_BYTES = 64 << 10  # Of all the schemas that one request has enforced.
MOST_DEPTH = 64
# llguidance follows a `$ref` by recursion, and a deep enough one overflows the stack, which ends the process.
MOST_DEPTH_THROUGH_REFS = 1000
LARGEST_BOUND = 10**18  # llguidance takes no larger one, such as an int64's. Keeping within it keeps to the schema.
# With free whitespace, a model may write nothing else until its limit.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LITERALS = ("const", "enum", "default", "examples")


class JsonForm(NamedTuple):
    """A fixed start, JSON of a schema, and a fixed end."""

    start: str
    schema: Mapping[str, Any]
    end: str


def grammar_of(forms: Sequence[JsonForm], field: str, may_start_with_space: bool = False) -> str:
    """Return a grammar in Lark's syntax, for text that is any of the `forms`. A refusal names the request's `field`."""
    if sum(len(json.dumps(form.schema, separators=(",", ":"))) for form in forms) > MOST_BYTES:
        raise BadRequest(f"The schema is larger than the limit of {MOST_BYTES:,} bytes.", field)
    space = r"/[ \n]{1,2}/?" if may_start_with_space else ""
    rules = [f"start: {space} ({' | '.join(f'form_{at}' for at in range(len(forms)))})"]
    for at, (start, schema, end) in enumerate(forms):
        _require_shallow(schema, field)
        rules.append(f"form_{at}: {_literal(start)} json_{at} {_literal(end)}")
        rules.append(f"json_{at}: %json {json.dumps({**_bounded(schema), 'x-guidance': JSON_STYLE})}")
    return "\n".join(rules)


def _require_shallow(schema: Any, field: str) -> None:
    """Refuse a schema that nests too deeply. No chain of references takes one twice, so their depths together bound it."""
    references: dict[str, int] = {}
    level = [schema]
    for depth in range(1, MOST_DEPTH + 1):
        references |= {str(node["$ref"]): depth for node in level if isinstance(node, dict) and "$ref" in node}
        inner = (value for node in level for value in (node.values() if isinstance(node, dict) else node))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise BadRequest(f"The schema is nested deeper than the limit of {MOST_DEPTH} levels.", field)
    if sum(references.values()) > MOST_DEPTH_THROUGH_REFS:
        told = (
            f"The depths of the schema's different $refs add up to more than the limit of {MOST_DEPTH_THROUGH_REFS:,}."
        )
        raise BadRequest(told, field)


def _bounded(value: Any, key: str = "") -> Any:
    """Return the schema with its numeric bounds cut to what llguidance takes."""
    if key in _LITERALS:
        return value
    if isinstance(value, dict):
        are_names = key in ("properties", "$defs", "definitions")
        return {name: _bounded(inner, "" if are_names else name) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_bounded, value))
    if isinstance(value, int | float) and key in ("minimum", "exclusiveMinimum"):
        return max(value, -LARGEST_BOUND)
    if isinstance(value, int | float) and key in ("maximum", "exclusiveMaximum"):
        return min(value, LARGEST_BOUND)
    return value


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
