"""Ray's object refs and actor handles, with the types of what they stand for. They serve only as annotations."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Ref(Protocol[T_co]):
    """A `ray.ObjectRef` to a value of this type."""

    def future(self) -> Future[Any]: ...

    def __await__(self) -> Generator[Any, None, T_co]: ...


class Actor(Generic[T_co]):
    """The handle of a Ray actor of this class. `rpc.actors` calls its methods."""
