"""The three ways to call something: wait for it, submit it, or stream it."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raypar.protocol.calls import Method, Reply
from raypar.rank.marks import Mark
from raypar.world.dispatch.call import END, Call
from raypar.world.dispatch.dispatcher import Job
from raypar.world.dispatch.shape import Shape
from raypar.world.future import Future
from raypar.world.session import Session


class RemoteObject:
    """An object or a stream on the ranks. It is freed there when this is, unless this has been pickled."""

    def __init__(self, session: Session, shape: Shape, name: str, key: str | None = None) -> None:
        """With a `key`, this is one more reference to an object that exists, and does not own it."""
        self.session = session
        self.shape = shape
        self.name = name
        self.key = key or uuid.uuid4().hex
        self.free = weakref.finalize(self, session.drop, self.key, shape.text)
        self.free.atexit = False
        if key is not None:
            self.free.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        self.free.detach()  # Copies may be anywhere now, so the object stays until the world closes.
        return RemoteObject, (self.session, self.shape, self.name, self.key)


@dataclass(repr=False, eq=False, slots=True)
class RemoteMethod:
    """A method of a spawned object."""

    _object: RemoteObject
    _method: str
    _mark: Mark

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._object.session.dispatcher.run(self._call(args, kwargs).waited_for())

    def submit(self, /, *args: Any, **kwargs: Any) -> Future:
        """Queue the call, and return its future."""
        return self._object.session.dispatcher.submit(self._call(args, kwargs).submitted())

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Call a generator, and iterate over its steps."""
        return Stream(self._object.session, self._object.shape, self._call(args, kwargs), uses=self._object)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteMethod, (self._object, self._method, self._mark)

    def __repr__(self) -> str:
        return f"<{self._name} on the ranks of {self._object.shape.text}>"

    @property
    def _name(self) -> str:
        return f"{self._object.name}.{self._method}"

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        session = self._object.session
        session.require_usable()
        method = Method(self._object.key, self._method)
        return Call(session, self._object.shape, self._name, self._mark, method, args, kwargs)


class Stream:
    """The steps of a generator on every rank. Iterate with `for` or `async for`.

    A step runs only when it is asked for, and takes its own turn among other calls. Closing the stream, or dropping
    it, closes the generator on every rank at the same step.
    """

    def __init__(self, session: Session, shape: Shape, call: Call, uses: RemoteObject | None = None) -> None:
        self._dispatcher = session.dispatcher
        self._call = call
        self._uses = uses  # Keeps the object alive whose method this is.
        self._generator = RemoteObject(session, shape, call.name)
        self._begun = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            value = self._dispatcher.run(self._step()) if self._generator.free.alive else END
        except BaseException:
            self._generator.free()
            raise
        if value is END:
            raise StopIteration
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            value = await self._dispatcher.submit(self._step()) if self._generator.free.alive else END
        except BaseException:
            self._generator.free()
            raise
        if value is END:
            raise StopAsyncIteration
        return value

    def close(self) -> None:
        """Close the generator on every rank, and wait for its `finally` blocks."""
        if job := self._closing():
            self._dispatcher.run(job)

    async def aclose(self) -> None:
        """The same, for asyncio."""
        if job := self._closing():
            await self._dispatcher.submit(job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _closing(self) -> Job | None:
        generator = self._generator
        if generator.free.detach() and self._begun and generator.session.client.is_open():
            return Job(generator.session.drop_tasks(generator.key, generator.shape.text))
        return None

    def _step(self) -> Job:
        generator = self._generator
        job = self._call.streaming(generator.key, is_first=not self._begun)
        self._begun = True
        next_value = job.result_of

        def free_at_end(replies: list[Reply]) -> Any:
            if (value := next_value(replies)) is END:
                generator.free()
            return value

        job.result_of = free_at_end
        return job
