"""Every error that raypar raises. Each keeps its fields and its cause when pickled."""

from __future__ import annotations

import copy
import difflib
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raypar.util.coords import Coords
from raypar.util.tracebacks import for_ipython

_CAUSE = vars(BaseException)["__cause__"]


class RayparError(Exception):
    """The base of all raypar's errors."""

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.__dict__.update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        dumps = sys.modules.get("ray.cloudpickle", pickle).dumps  # That one also takes a script's own classes.
        fields = {name: value for name, value in vars(self).items() if name != "_original"}
        return _rebuild, (type(self), str(self), fields, pickle_exception(self.__cause__, dumps))

    @property
    def __cause__(self) -> BaseException | None:
        """Serve raises errors again `from None`, and Ray as a new instance that has the first as its `cause`."""
        own: BaseException | None = _CAUSE.__get__(self) or vars(self).get("_original")
        return own or getattr(vars(self).get("cause"), "__cause__", None)

    @__cause__.setter
    def __cause__(self, cause: BaseException | None) -> None:
        """The original exception, which survives Ray and Serve."""
        _CAUSE.__set__(self, cause)
        self._original = cause

    def _render_traceback_(self) -> list[str]:
        return for_ipython(self)


class LayoutError(RayparError, ValueError):
    """A layout is malformed, or does not fit the number of ranks."""


class UsageError(RayparError, ValueError):
    """An option or argument cannot be used as given. Nothing ran, and the world goes on."""


class SerializationError(RayparError, TypeError):
    """An argument or a result cannot travel between processes. The world goes on."""

    rank: int | None = None


class CheckpointError(RayparError):
    """Stored or moved weights are damaged, partial, or of another model."""


class PlacementError(RayparError):
    """The cluster cannot hold the layout. Nothing is left reserved."""


class WorldClosed(RayparError):
    """The world has been closed."""


class CallSkipped(RayparError):
    """The call did not run, because one before it on the same object failed, or the one whose future it was given.

    That error is the `__cause__`.
    """


class Cancelled(RayparError):
    """The call was stopped at its caller's wish, or because its caller vanished."""


class RankError(RayparError):
    """User code raised on a rank. The original exception is the `__cause__`.

    `others` holds the errors of further ranks that raised on their own in the same call.
    """

    rank: int
    coords: Coords
    node: str
    traceback: str
    others: Sequence[RankError] = ()


class CollectiveMismatch(RayparError):
    """Ranks disagree on a collective. `calls` says what each of the `ranks` involved did."""

    ranks: Sequence[int] = ()
    calls: Mapping[int, str]


class RankTimeout(RayparError):
    """The `missing` ranks were waited for too long. `rank` is the first of them; `stacks` says where they were."""

    rank: int
    missing: Sequence[int] = ()
    stacks: Mapping[int, str]


class RankDied(RayparError):
    """A process or node of the world is gone. `rank` is None if it is no one rank, such as the coordinator."""

    rank: int | None = None
    node: str
    reason: str


class StateLost(RankDied):
    """A stateful object could not be brought back. `call` says at which point, and `reason` why. The world goes on."""

    call: str


class SlowRankWarning(UserWarning):
    """Ranks have been waiting for a peer for a while. The call goes on."""


class PlacementWarning(UserWarning):
    """The world is waiting for resources, or got them in a shape that is slow."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the closest known word; or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def pickle_exception(error: BaseException | None, dumps: Any = pickle.dumps) -> tuple[bytes, str] | None:
    """Pickle an exception as far as it goes, with a description to fall back on."""
    if error is None:
        return None
    try:
        data = dumps(error if _survives_pickling(error) else _WithoutConstructor(error))
    except Exception:
        data = b""
    return data, describe_exception(error)


def unpickle_exception(packed: tuple[bytes, str] | None) -> BaseException | None:
    """Undo `pickle_exception`. What cannot be rebuilt here comes back as a RuntimeError with the same words."""
    if packed is None:
        return None
    try:
        error = pickle.loads(packed[0])
    except Exception:
        error = None
    return error if isinstance(error, BaseException) else RuntimeError(packed[1])


def describe_exception(error: BaseException) -> str:
    """Return "TypeName: message", even for an exception whose `__str__` raises."""
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class _WithoutConstructor:
    """Pickles an exception by its fields."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, (type(self._error), self._error.args), vars(self._error)


def _without_constructor(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _survives_pickling(error: BaseException) -> bool:
    """Whether an exception is the same after a round trip through pickle.

    Pickle calls the class with the exception's `args`, which a constructor with other parameters cannot take.
    """
    try:
        return copy.copy(error).args == error.args
    except Exception:
        return False


def _rebuild(kind: type[RayparError], message: str, fields: dict[str, Any], cause: Any) -> RayparError:
    error = kind(message, **fields)
    if cause is not None:
        error.__cause__ = unpickle_exception(cause)
    return error
