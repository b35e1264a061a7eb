"""Changing an object's attribute for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """In this block `owner` has an attribute of its own, which may hide one of its class, such as a method."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
