"""Marks that say how a call is spread over the ranks, and what an object's state is."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Literal, NamedTuple, TypeVar, overload

from raypar.errors import UsageError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
_ATTRIBUTE = "__raypar_mark__"
_STATEFUL = "__raypar_stateful__"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class CallMark:
    """What the decorators say about a function: which ranks get which arguments, and how the results are joined."""

    kind: Literal["all", "one", "split"] = "all"
    names: tuple[str, ...] = ()  # The arguments to split; none means the first.
    join: str = "cat"
    empty: str = "call"
    positional: tuple[str, ...] = ()  # The parameters of the bound callable, in order.
    weights: Callable[..., Any] | None = None
    readonly: bool = False


UNMARKED = CallMark()


class StatefulMark(NamedTuple):
    """The arguments of `@raypar.stateful`, as they are kept on the class."""

    attributes: tuple[str, ...] | None  # With None all are state, and with an empty list none is.
    every: int | None
    rebuilt: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class PerRank:
    """An argument with one value for each rank. `per_rank` makes it."""

    values: tuple[Any, ...]


def per_rank(values: Iterable[Any]) -> Any:
    """Wrap one value for each rank. As an argument of a call, it arrives as that rank's value."""
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise UsageError(f"per_rank takes a list of values in rank order, not a {type(values).__name__}.")
    return PerRank(tuple(values))


def one_result(fn: F) -> F:
    """Mark a function or method: every rank runs it, and the result is that of the last stage's first rank."""
    return _marked(fn, CallMark("one"))


@overload
def split(fn: F, /, *, join: str = ..., empty: str = ..., weights: Callable[..., Any] | None = ...) -> F: ...
@overload
def split(
    *names: str, join: str = ..., empty: str = ..., weights: Callable[..., Any] | None = ...
) -> Callable[[F], F]: ...
def split(*names: Any, join: str = "cat", empty: str = "call", weights: Callable[..., Any] | None = None) -> Any:
    """Mark a function or method: its first argument, or the named ones, are cut into contiguous shares over `dp`.

    The replicas' results are joined in order, leaf by leaf; `join="list"` returns them unjoined, and
    `join="first"` only the first replica's, as for a loss that all have. A replica with no
    rows is still called, so that collectives line up, unless `empty="skip"`.

    `weights` is given the arguments that are split, and returns a number for each row, such as its tokens. The shares
    are then balanced by those numbers, and not by rows.
    """
    if weights is not None and not callable(weights):
        raise UsageError("split's weights is a function, such as lambda batch: batch['attention_mask'].sum(1).")
    if join not in ("cat", "list", "first"):
        raise UsageError(f"split takes join='cat', 'list' or 'first', not {join!r}.")
    if empty not in ("call", "skip"):
        raise UsageError(f"split takes empty='call' or empty='skip', not {empty!r}.")
    if len(names) == 1 and not isinstance(names[0], str):
        return split(join=join, empty=empty, weights=weights)(names[0])

    def decorate(fn: F) -> F:
        parameters = inspect.signature(getattr(fn, "__func__", fn)).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in names:
            if name not in parameters and not open_ended:
                raise UsageError(
                    f"{name_of(fn)} has no argument {name!r} to split.{did_you_mean(str(name), parameters)}"
                )
        return _marked(fn, CallMark("split", tuple(dict.fromkeys(names)), join, empty, weights=weights))

    return decorate


@overload
def stateful(kind: C, /) -> C: ...
@overload
def stateful(*attributes: str, every: int | None = ..., rebuilt: Iterable[str] = ...) -> Callable[[C], C]: ...
def stateful(*attributes: Any, every: int | None = None, rebuilt: Iterable[str] = ()) -> Any:
    """Mark a class: all that its object holds outlives a rank, and each call on it is a transaction.

    The constructor must be safe to run again. `@raypar.stateful()`, with nothing in the brackets, says that it rebuilds
    everything, as for inference.

    Args:
        attributes: If any are named, the others are kept only as far as they can be stored.
        every: Take a snapshot after so many calls that may change the state. By default, as often as its cost allows.
        rebuilt: Attributes that are no state, such as an open file or a large dataset. A failed call leaves them as they
            are, and after a death the constructor makes them again.
    """
    if len(attributes) == 1 and not isinstance(attributes[0], str):
        return _mark_stateful(StatefulMark(None, None), attributes[0])
    rebuilt = (rebuilt,) if isinstance(rebuilt, str) else tuple(rebuilt)
    if not all(isinstance(name, str) and name.isidentifier() for name in (*attributes, *rebuilt)):
        raise UsageError('stateful takes the names of attributes, as in @raypar.stateful(rebuilt=["writer"]).')
    if both := set(attributes) & set(rebuilt):
        raise UsageError(f"{min(both)} cannot be both state and rebuilt.")
    if every is not None and (type(every) is not int or every < 1):
        raise UsageError(f"every must be a whole number above 0, not {every!r}.")
    return functools.partial(_mark_stateful, StatefulMark(attributes, every, rebuilt))


def _mark_stateful(mark: StatefulMark, kind: C) -> C:
    """Put the mark on a class, merged with any that it inherits."""
    if not inspect.isclass(kind):
        raise UsageError(f"stateful marks a class, not {name_of(kind)}.")
    inherited = stateful_of(kind) or StatefulMark((), None)
    is_whole = mark.attributes is None or inherited.attributes is None
    listed = tuple(dict.fromkeys((*(inherited.attributes or ()), *(mark.attributes or ()))))
    is_whole |= not listed and bool(mark.every or mark.rebuilt)
    rebuilt = tuple(dict.fromkeys((*inherited.rebuilt, *mark.rebuilt)))
    setattr(kind, _STATEFUL, StatefulMark(None if is_whole else listed, mark.every, rebuilt))
    return kind


def readonly(fn: F) -> F:
    """Mark a function or method: it changes no stateful object's state, so it is never replayed."""
    before = getattr(getattr(fn, "__func__", fn), _ATTRIBUTE, UNMARKED)
    return _marked(fn, replace(before, readonly=True))


def stateful_of(kind: Any) -> StatefulMark | None:
    """Return a class's stateful mark, or None."""
    return getattr(kind, _STATEFUL, None) if inspect.isclass(kind) else None


def mark_of(fn: Any) -> CallMark:
    """The mark on a function or a bound method."""
    if type(fn) is FunctionType and _ATTRIBUTE not in fn.__dict__:
        return UNMARKED
    inner = fn.func if isinstance(fn, functools.partial) else fn
    if not inspect.isroutine(inner):  # A callable object. A torch module's work is in `forward`.
        fn = inner = getattr(inner, "forward", None) or getattr(inner, "__call__", inner)  # noqa: B004
    mark = getattr(inner, _ATTRIBUTE, None)
    if not isinstance(mark, CallMark):
        return UNMARKED
    if mark.kind != "split":
        return mark
    parameters = inspect.signature(fn).parameters.values()
    return replace(mark, positional=tuple(parameter.name for parameter in parameters if parameter.kind in _POSITIONAL))


def methods_of(instance: Any) -> dict[str, CallMark]:
    """Everything that can be called on an object, found without running its properties."""
    found = {"__call__": mark_of(instance)} if callable(instance) else {}
    for name in dir(instance):
        static = inspect.getattr_static(instance, name, _ATTRIBUTE)
        lazy = isinstance(static, property | functools.cached_property)
        if not lazy and not (name.startswith("__") and name.endswith("__")):
            with contextlib.suppress(Exception):
                if callable(value := getattr(instance, name)):
                    found[name] = mark_of(value)
    return found


def name_of(fn: Any) -> str:
    """Return a function's or class's name, as messages show it."""
    name = getattr(fn, "__qualname__", None) or type(fn).__name__
    return str(name).rpartition("<locals>.")[2]


def _marked(fn: F, mark: CallMark) -> F:
    """Put a mark on a function, or on a wrapper of it if it is marked already or cannot be."""
    target = fn.__func__ if isinstance(fn, staticmethod | classmethod) else fn
    if hasattr(target, _ATTRIBUTE) or not inspect.isfunction(target):
        # Leave the original alone: it may be a builtin, or in use under another mark.
        inner = target

        @functools.wraps(inner)
        def target(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        fn = type(fn)(target) if isinstance(fn, staticmethod | classmethod) else target  # type: ignore[assignment]
    is_readonly = mark.readonly or getattr(target, _ATTRIBUTE, UNMARKED).readonly
    setattr(target, _ATTRIBUTE, replace(mark, readonly=is_readonly))
    return fn
