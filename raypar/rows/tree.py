"""The inner nodes of a batch: containers whose fields have the rows. Cutting and joining both walk these."""

from __future__ import annotations

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raypar.rows.columns import Fields, is_a, is_array, kind_of

ByKey = dict[Any, Any]


class FieldsNode(NamedTuple):
    """A container of a batch, taken apart."""

    fields: ByKey
    rebuild: Callable[[ByKey], Any]  # Makes the same kind of container from other values.


def node_of(value: Any) -> FieldsNode | None:
    """Take a container of fields apart.

    None for anything but a container of fields. A plain list or tuple is none, since it may hold rows.
    """
    if is_array(value):
        return None
    if isinstance(value, Fields):
        return as_fields(value)
    if is_a(value, "transformers.tokenization_utils_base", "BatchEncoding"):
        return _encoding(value)
    if isinstance(value, Mapping):
        return FieldsNode(dict(value), lambda fields: _mapping_like(value, fields))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return FieldsNode(dict(zip(value._fields, value, strict=True)), lambda fields: type(value)(*fields.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _dataclass(value)
    pytree = sys.modules.get("torch.utils._pytree")
    if pytree and not isinstance(value, list | tuple | deque) and (known := pytree.SUPPORTED_NODES.get(type(value))):
        children, context = known.flatten_fn(value)
        return FieldsNode(dict(enumerate(children)), lambda fields: known.unflatten_fn(list(fields.values()), context))
    return None


def as_fields(sequence: list[Any] | tuple[Any, ...]) -> FieldsNode:
    """Take a list or tuple apart, as fields."""
    return FieldsNode(dict(enumerate(sequence)), lambda fields: type(sequence)(list(fields.values())))


def _mapping_like(original: Any, fields: ByKey) -> Any:
    """Return a mapping with other values. It keeps its class, if that can be built from a dict."""
    if isinstance(original, defaultdict):
        return defaultdict(original.default_factory, fields)
    kind: Any = type(original)
    try:
        rebuilt = kind(**fields) if hasattr(kind, "__dataclass_fields__") else kind(fields)
    except (TypeError, ValueError):
        return fields
    return rebuilt if set(rebuilt.keys()) == set(fields) else fields


def _dataclass(original: Any) -> FieldsNode:
    declared = dataclasses.fields(original)
    arguments = [field.name for field in declared if field.init]
    names = [field.name for field in declared if field.init or kind_of(getattr(original, field.name, None))]

    def rebuild(fields: ByKey) -> Any:
        rebuilt = dataclasses.replace(original, **{name: fields[name] for name in arguments})
        for name, value in fields.items():  # Its `__post_init__` may have changed them a second time.
            object.__setattr__(rebuilt, name, value)
        return rebuilt

    return FieldsNode({name: getattr(original, name) for name in names}, rebuild)


def _encoding(original: Any) -> FieldsNode:
    """A tokenizer's output also has an object for each row, which `word_ids` and its like read."""

    def rebuild(fields: ByKey) -> Any:
        columns = {key: value for key, value in fields.items() if key != ".encodings"}
        return type(original)(columns, fields[".encodings"])

    return FieldsNode({**original, ".encodings": original.encodings}, rebuild)
