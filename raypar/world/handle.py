"""The caller's hold on an object that lives on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raypar.errors import did_you_mean
from raypar.rank.marks import CallMark
from raypar.world.calls import RemoteMethod, RemoteObject
from raypar.world.session import Remote


class Handle(Remote):
    """Has the object's methods, and none of its own: `h.method(...)`, `h.method.submit(...)`, `h.method.stream(...)`."""

    __slots__ = ("__dict__", "__weakref__", "_raypar_methods", "_raypar_object")

    def __init__(self, remote: RemoteObject, methods: Mapping[str, CallMark]) -> None:
        self._raypar_object = remote
        self._raypar_methods = methods
        self._raypar_key = remote.key
        self._raypar_kind = remote.kind
        self._raypar_world = remote.session.options.identity

    def __getattr__(self, name: str) -> RemoteMethod:
        if name.startswith("_raypar_"):
            raise AttributeError(name)
        remote = self._raypar_object
        methods = self._raypar_methods
        if name not in methods:
            raise AttributeError(
                f"{remote.name} has no method {name!r}.{did_you_mean(name, methods)} "
                f"To read an attribute, use world.run(lambda it: it.{name}, handle)."
            )
        method = vars(self)[name] = RemoteMethod(remote, name, methods[name])
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return list(self._raypar_methods)

    def __repr__(self) -> str:
        return f"<{self._raypar_object.name} on the ranks of {self._raypar_object.shape_now().text}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._raypar_object, self._raypar_methods)
