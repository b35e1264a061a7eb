"""The three ways to call something: wait for it, submit it, or stream it."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from raypar.protocol.calls import Reply, Task, Verb
from raypar.rank.marks import Mark
from raypar.world.dispatch.call import END, Shape, Spread, with_simple_arguments
from raypar.world.dispatch.dispatcher import Call
from raypar.world.display.echo import Sink
from raypar.world.future import Future
from raypar.world.session import Session


class Kept:
    """An object on the ranks. It is freed there when this is, unless this has been pickled."""

    def __init__(self, session: Session, shape: Shape, name: str, key: str | None = None) -> None:
        self.session, self.shape, self.name, self.key = session, shape, name, key or uuid.uuid4().hex
        self.free = weakref.finalize(self, session.drop, self.key, shape.text)
        self.free.atexit = False
        if key is not None:
            self.free.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        self.free.detach()  # Copies may be anywhere now, so the object stays until the world closes.
        return Kept, (self.session, self.shape, self.name, self.key)


@dataclass(repr=False, eq=False, slots=True)
class Callee:
    """A function, or a method of a spawned object."""

    _session: Session
    _shape: Shape
    _name: str
    _mark: Mark
    _function: Any
    _target: Kept | None = None
    # A method's call with no arguments is always the same, and one with simple arguments nearly so.
    _bare: dict[bool, tuple[Spread, list[Task]]] = field(default_factory=dict)
    _echo: Sink | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        spread, tasks = self._tasks(args, kwargs, store=False)
        call = Call(self._name, tasks, spread.result, spread.objects, spread.refs, self._echo)
        return self._session.dispatcher.run(call)

    def submit(self, /, *args: Any, **kwargs: Any) -> Future:
        """Queue the call, and return its future."""
        return self._submit(args, kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Call a generator, and iterate over its steps."""
        return Stream(self, self._spread(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Callee, (self._session, self._shape, self._name, self._mark, self._function, self._target)

    def __repr__(self) -> str:
        return f"<{self._name} on the ranks of {self._shape.text}>"

    def _submit(self, args: Sequence[Any], kwargs: Mapping[str, Any], seconds: float = 0.0) -> Future:
        spread, tasks = self._tasks(args, kwargs, store=True)
        call = Call(self._name, tasks, spread.delivery, spread.objects, spread.refs)
        return self._session.dispatcher.submit(call, seconds)

    def _tasks(self, args: Sequence[Any], kwargs: Mapping[str, Any], store: bool) -> tuple[Spread, list[Task]]:
        target = self._target.key if self._target else None
        if target and self._mark.kind != "split":
            if store not in self._bare:
                spread = self._spread((), {})
                self._bare[store] = spread, spread.tasks(Verb.CALL, target, store=store)
            spread, bare = self._bare[store]
            if tasks := with_simple_arguments(bare, args, kwargs) if args or kwargs else bare:
                self._session.require_usable()
                return spread, tasks
        spread = self._spread(args, kwargs)
        return spread, spread.tasks(Verb.CALL, target, store=store)

    def _spread(self, args: Sequence[Any], kwargs: Mapping[str, Any], lasting: bool = False) -> Spread:
        self._session.require_usable()
        spread = Spread(self._session, self._shape, self._name, self._mark, self._function, args, kwargs, lasting)
        if self._target:
            spread.objects |= {self._target.key}
        return spread


class Stream:
    """The steps of a generator on every rank. Iterate with `for` or `async for`.

    A step runs only when it is asked for, and takes its own turn among other calls. Closing the stream, or dropping
    it, closes the generator on every rank at the same step.
    """

    def __init__(self, callee: Callee, spread: Spread) -> None:
        self._callee, self._spread, self._dispatcher = callee, spread, callee._session.dispatcher
        self._kept = Kept(callee._session, callee._shape, callee._name)
        self._begun = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            value = self._dispatcher.run(self._step()) if self._kept.free.alive else END
        except BaseException:
            self._kept.free()
            raise
        if value is END:
            raise StopIteration
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            value = await self._dispatcher.submit(self._step()) if self._kept.free.alive else END
        except BaseException:
            self._kept.free()
            raise
        if value is END:
            raise StopAsyncIteration
        return value

    def close(self) -> None:
        """Close the generator on every rank, and wait for its `finally` blocks."""
        if call := self._closing():
            self._dispatcher.run(call)

    async def aclose(self) -> None:
        """The same, for asyncio."""
        if call := self._closing():
            await self._dispatcher.submit(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _closing(self) -> Call | None:
        session = self._kept.session
        if self._kept.free.detach() and self._begun and session.link.is_open():
            return session.dropping(self._kept.key, self._kept.shape.text)
        return None

    def _step(self) -> Call:
        spread, target, kept = self._spread, self._callee._target, self._kept

        def collect(replies: list[Reply]) -> Any:
            value = spread.step(replies)
            if value is END:
                kept.free()
            return value

        if self._begun:
            tasks = spread.tasks(Verb.STEP, kept.key)
        else:
            tasks, self._begun = spread.tasks(Verb.STREAM, target.key if target else None, kept.key), True
        return Call(spread.name, tasks, collect, spread.objects, spread.refs)
