"""Cutting a batch into shares, and joining the replicas' results."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raypar.errors import UsageError


def count_rows(arguments: Mapping[str, Any]) -> int:
    lengths = dict(each for name, value in arguments.items() for each in _lengths(name, value))
    if len(set(lengths.values())) > 1:
        told = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise UsageError(f"What is split must have equal numbers of rows, but {told}.")
    if not lengths:
        raise UsageError(f"There are no rows to split in {', '.join(arguments)}. Pass a list, tensor or array.")
    return next(iter(lengths.values()))


def cut(value: Any, start: int, stop: int) -> Any:
    if isinstance(value, Mapping):
        return _like(value, {key: cut(each, start, stop) for key, each in value.items()})
    if _is_record(value):
        return type(value)(*(cut(each, start, stop) for each in value))
    return None if value is None else getattr(value, "iloc", value)[start:stop]


def join(parts: Sequence[Any], path: str = "the result") -> Any:
    """Join lists, tensors and arrays end to end; go into dicts, tuples and dataclasses."""
    # What a replica makes of no rows often has another shape or type, or is None.
    full = [part for part in parts if not _is_empty(part)]
    if not full:
        return next((part for part in parts if part is not None), None)
    first, torch, numpy, pandas = full[0], *(sys.modules.get(name) for name in ("torch", "numpy", "pandas"))
    if any(type(part) is not type(first) for part in full):
        raise _unjoinable(path, f"replicas returned {' and '.join(sorted({type(p).__name__ for p in full}))}")
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in full):
            raise _unjoinable(path, "replicas returned different keys")
        return _like(first, {key: join([part[key] for part in full], f"{path}[{key!r}]") for key in first})
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [each.name for each in dataclasses.fields(first) if each.init]
        return dataclasses.replace(first, **{n: join([getattr(p, n) for p in full], f"{path}.{n}") for n in names})
    if isinstance(first, tuple):
        if any(len(part) != len(first) for part in full):
            raise _unjoinable(path, "replicas returned tuples of different lengths; rows go in a list")
        joined = [join(column, f"{path}[{index}]") for index, column in enumerate(zip(*full, strict=True))]
        return type(first)(*joined) if _is_record(first) else type(first)(joined)
    if isinstance(first, list):
        return [row for part in full for row in part]
    if pandas and isinstance(first, pandas.DataFrame | pandas.Series):
        return pandas.concat(full)
    if getattr(first, "ndim", 0) == 0:
        raise _unjoinable(path, f"it is a single {type(first).__name__}, not rows")
    if any(part.shape[1:] != first.shape[1:] for part in full):
        raise _unjoinable(path, f"its shapes {[tuple(part.shape) for part in full]} differ beyond the first dimension")
    if torch and isinstance(first, torch.Tensor):
        if any(part.dtype != first.dtype or part.layout != torch.strided or part.requires_grad for part in full):
            return torch.cat(full)
        from raypar.ipc.tensors import empty

        return torch.cat(full, out=empty((sum(map(len, full)), *first.shape[1:]), first.dtype))
    if numpy and isinstance(first, numpy.ndarray):
        return numpy.concatenate(full)
    raise _unjoinable(path, f"it is a {type(first).__name__}")


def _lengths(name: str, value: Any) -> Iterator[tuple[str, int]]:
    if isinstance(value, Mapping) or _is_record(value):
        for key, each in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _lengths(f"{name}[{key!r}]", each)
    elif isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        yield name, len(value)
    elif value is not None:
        raise UsageError(
            f"{name} is a {type(value).__name__}, which has no rows to split. Pass a list, tensor, array or a dict "
            'of them, or name the arguments to split: @raypar.split("x").'
        )


def _is_record(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_empty(value: Any) -> bool:
    return value is None or (
        (isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0) and not len(value)
    )


def _like(original: Any, items: dict[Any, Any]) -> Any:
    """Keep the mapping's class, such as a tokenizer's or a model's output, where it can be built from a dict."""
    try:
        rebuilt = type(original)(items)
    except (TypeError, ValueError):
        return items
    return rebuilt if rebuilt.keys() == items.keys() else items


def _unjoinable(path: str, why: str) -> UsageError:
    return UsageError(
        f'The call ran, but {path} cannot be joined: {why}. @raypar.split(join="list") returns each as it is.'
    )
