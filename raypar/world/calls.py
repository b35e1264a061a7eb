"""The three ways to call something: wait for it, submit it, or stream it."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raypar.protocol.calls import Access, Drop, Method, Reply, Task
from raypar.protocol.registry import SpawnKind
from raypar.rank.marks import CallMark
from raypar.util.loans import is_lending
from raypar.world.dispatch.call import END, Call
from raypar.world.dispatch.job import Alike, Job
from raypar.world.dispatch.shape import Shape
from raypar.world.future import Future
from raypar.world.session import Session


class RemoteObject:
    """An object or a stream on the ranks. It is freed there when this is, unless this has been pickled."""

    def __init__(self, session: Session, shape: Shape, name: str, key: str, kind: SpawnKind = SpawnKind.PLAIN) -> None:
        self.session = session
        self.shape = shape
        self.name = name
        self.key = key
        self.kind = kind
        self.free: weakref.finalize[Any, Any] | None = None

    def own(self, drop: Job) -> weakref.finalize[Any, Any]:
        """Have the object dropped on the ranks when this is freed.

        Without this, it is only one more reference to an object that exists.
        """
        self.free = weakref.finalize(self, self.session.drop, self.key, drop)
        self.free.atexit = False
        return self.free

    def keep(self) -> None:
        """Keep the object on the ranks until the world closes."""
        if self.free is not None:
            self.free.detach()

    def shape_now(self) -> Shape:
        return self.shape if self.shape.is_view else self.session.shape

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_lending.get():
            self.keep()  # Copies may be anywhere now.
        return RemoteObject, (self.session, self.shape, self.name, self.key, self.kind)


def drop_job(key: str, shape: Shape, access: Access = Access.NONE, is_stream: bool = False) -> Job:
    """Make the job that frees an object or a stream on the ranks."""
    tasks = Alike(Task("drop", "", Drop(key), access=access), shape if is_stream else None)
    return Job("drop", tasks, repeatable=bool(access), replayable=True, stream=key if is_stream else None)


@dataclass(repr=False, eq=False, slots=True)
class RemoteMethod:
    """A method of a spawned object."""

    _object: RemoteObject
    _method: str
    _mark: CallMark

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
        return f"<{self._name} on the ranks of {self._object.shape_now().text}>"

    @property
    def _name(self) -> str:
        return f"{self._object.name}.{self._method}"

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        session = self._object.session
        session.require_usable()
        method = Method(self._object.key, self._method)
        return Call(
            session, self._object.shape_now(), self._name, self._mark, method, args, kwargs, kind=self._object.kind
        )


class Stream:
    """The steps of a generator on every rank. Iterate with `for` or `async for`.

    A step runs only when it is asked for, and takes its own turn among other calls. Closing the stream, or dropping
    it, closes the generator on every rank at the same step.
    """

    def __init__(self, session: Session, shape: Shape, call: Call, uses: RemoteObject | None = None) -> None:
        self._dispatcher = session.dispatcher
        self._call = call
        self._uses = uses  # Keeps the object alive whose method this is.
        self._generator = RemoteObject(session, shape, call.name, uuid.uuid4().hex)
        self._drop = drop_job(self._generator.key, shape, call.access, is_stream=True)
        self._free = self._generator.own(self._drop)
        self._begun = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            value = self._dispatcher.run(self._step()) if self._free.alive else END
        except BaseException:
            self._free()
            raise
        if value is END:
            raise StopIteration
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            value = await self._dispatcher.submit(self._step()) if self._free.alive else END
        except BaseException:
            self._free()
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
        return self._drop if self._free.detach() and self._begun and self._generator.session.client.is_open() else None

    def _step(self) -> Job:
        """Make the job for the generator's next value."""
        free = self._free
        job = self._call.streaming(self._generator.key, is_first=not self._begun)
        self._begun = True
        next_value = job.result_of

        def free_at_end(replies: list[Reply]) -> Any:
            if (value := next_value(replies)) is END:
                free()
            return value

        job.result_of = free_at_end
        return job
