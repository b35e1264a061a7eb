"""The class that Serve runs in the place of a rank-side one. It has the same methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from raypar.errors import UsageError
from raypar.serve import web
from raypar.serve.batcher import ATTRIBUTE, Batcher
from raypar.serve.host import Blueprint, Host

MOST_BODY_BYTES = 64 << 20


class Replica:
    """The base of every class that raypar gives to Serve. Its health is its world's."""

    _blueprint: ClassVar[Blueprint]
    _host: Host

    async def check_health(self) -> None:
        await self._host.check()

    async def __del__(self) -> None:  # Serve awaits it.
        if hasattr(self, "_host"):
            await self._host.close()


def replica_for(kind: type, blueprint: Blueprint) -> type[Replica]:
    """Make a class with the methods of `kind`, each of which calls the ranks."""
    methods = dict(
        inspect.getmembers_static(kind, lambda member: inspect.isfunction(getattr(member, "__func__", member)))
    )
    own_check = methods.pop("check_health", None)

    def start(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self._host = Host(blueprint, kind, args, kwargs)
        self._batchers = {}

    async def check_health(self: Any) -> None:
        # The user's check is a call, and would wait behind a long request.
        if await self._host.check() and own_check is not None and not self._host.meters.requests:
            await self._host.call("check_health")

    public = {name: method for name, method in methods.items() if name == "__call__" or not name.startswith("_")}
    members = {name: _forwarded(name, getattr(method, "__func__", method)) for name, method in public.items()}
    if "__call__" in members:
        members["__call__"] = _with_http(members["__call__"])
    members |= {"__init__": start, "check_health": check_health}
    return type(kind.__name__, (Replica,), {**members, "_blueprint": blueprint, "__doc__": kind.__doc__})


def _forwarded(name: str, method: Any) -> Callable[..., Any]:
    """Make a method that passes its arguments, alone or in a batch, to the one of that name on the ranks."""

    async def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        async with self._host.request(name):
            return await self._host.call(name, *args, **kwargs)

    async def stream(self: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with self._host.request(name), contextlib.aclosing(self._host.stream(name, *args, **kwargs)) as steps:
            async for value in steps:
                yield value

    async def batched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name not in self._batchers:
            self._batchers[name] = Batcher(functools.partial(self._host.call, name), getattr(method, ATTRIBUTE))
        async with self._host.request(name):
            try:
                bound = inspect.signature(method).bind(None, *args, **kwargs)
            except TypeError as error:
                raise UsageError(f"{name} cannot take these arguments: {error}.") from None
            bound.apply_defaults()
            return await self._batchers[name](dict(list(bound.arguments.items())[1:]))

    is_generator = inspect.isgeneratorfunction(method) or inspect.isgeneratorfunction(inspect.unwrap(method))
    chosen: Callable[..., Any] = batched if hasattr(method, ATTRIBUTE) else stream if is_generator else call
    chosen.__name__ = name
    return chosen


def _with_http(method: Callable[..., Any]) -> Callable[..., Any]:
    """Let a method take an HTTP request.

    An HTTP request cannot travel to the ranks. Its JSON does, or its bytes; an empty body is no argument.
    """
    is_stream = inspect.isasyncgenfunction(method)

    async def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (len(args) == 1 and isinstance(args[0], Request)):
            return method(self, *args, **kwargs) if is_stream else await method(self, *args, **kwargs)
        try:
            answer = method(self, *await _arguments(args[0]))
            if is_stream:
                return StreamingResponse(_lines([await anext(answer)], answer), media_type="application/x-ndjson")
            result = await answer
            return (
                result
                if isinstance(result, Response | bytes | str)
                else Response(_json(result), media_type="application/json")
            )
        except StopAsyncIteration:
            return Response(media_type="application/x-ndjson")
        except Exception as error:
            return web.error_response(error)

    return __call__


async def _arguments(request: Request) -> list[Any]:
    headers = request.headers
    if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
        return []
    body = await web.read_body(request, MOST_BODY_BYTES)
    try:
        return [json.loads(body) if "json" in headers.get("content-type", "") else body]
    except (ValueError, RecursionError) as error:
        raise web.Refusal(400, f"The body is not valid JSON: {error}") from None


async def _lines(first: list[Any], rest: Any) -> AsyncIterator[str]:
    try:
        async with contextlib.aclosing(rest):
            yield _json(first.pop()) + "\n"
            async for value in rest:
                yield _json(value) + "\n"
    except Exception as error:
        yield _json(web.error_fields(error)[1]) + "\n"


def _json(value: Any) -> str:
    def plain(inner: Any) -> Any:
        from fastapi.encoders import jsonable_encoder

        return inner.tolist() if hasattr(inner, "tolist") else jsonable_encoder(inner)

    return json.dumps(value, default=plain)
