"""A running layout, from the caller's side."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Self

from raypar.errors import RayparError, UsageError, WorldClosed
from raypar.layout.model import Layout, as_layout
from raypar.protocol.calls import RankInfo, Recipe, Verb
from raypar.rank.marks import Mark, mark_of, name_of
from raypar.worker.tracing import timeline
from raypar.world.calls import Callee, Kept, Stream
from raypar.world.dispatch.call import Shape, Spread
from raypar.world.dispatch.dispatcher import Call
from raypar.world.display.picture import world_picture
from raypar.world.future import Future
from raypar.world.handle import Handle
from raypar.world.session import Session


class World:
    """Rank processes arranged by a layout. Made by `raypar.launch`.

    Every rank runs calls in one order, whichever threads, tasks or processes make them.
    """

    def __init__(self, session: Session, layout: Layout, is_view: bool = False) -> None:
        self._session, self._shape, self._is_view = session, Shape(layout), is_view
        self._closed = False

    @property
    def name(self) -> str:
        """The name that `raypar status` lists it under."""
        return self._session.options.name

    @property
    def layout(self) -> Layout:
        """How its ranks are arranged."""
        return self._shape.layout

    @property
    def ranks(self) -> list[RankInfo]:
        """Each rank's `.rank`, `.coords`, `.node`, `.device` and `.pid`."""
        return [dataclasses.replace(each, coords=self.layout.coords(each.rank)) for each in self._session.infos]

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn` on every rank. The result is a list in rank order, unless `fn` is marked `split` or `one_result`."""
        return self._callee(fn)(*args, **kwargs)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Queue `fn` as `run` would, and return a future that has `result(timeout)` and `cancel()` and can be awaited."""
        return self._callee(fn).submit(*args, **kwargs)

    def stream(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Stream:
        """Run a generator on every rank, and yield each of its steps."""
        return self._callee(fn).stream(*args, **kwargs)

    def spawn(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Handle:
        """Build an object on every rank, and return a handle to them. They are freed when the handle is."""
        spread = self._callee(cls, Mark())._spread(args, kwargs, lasting=True)
        kept = Kept(self._session, self._shape, spread.name)
        tasks, needs = spread.tasks(Verb.SPAWN, None, kept.key), spread.objects
        try:
            call = Call(spread.name, tasks, lambda replies: spread.result(replies, Verb.SPAWN), needs, spread.refs)
            methods = self._session.dispatcher.run(call)
            self._session.remember(kept.key, Recipe(spread.name, tasks, needs))
        except BaseException:
            kept.free()  # Some ranks may have built theirs.
            raise
        return Handle(kept, methods)

    def with_layout(self, layout: Layout | str) -> World:
        """Return a second world on the same processes, with its own groups. Both stay usable."""
        self._require_open()
        view = World(self._session, as_layout(layout), is_view=True)
        view.layout._require_size(self.layout.world_size, f"World {self.name!r}")
        view._on_all(Verb.NOTHING)
        return view

    def publish(self, name: str, handle: Handle) -> None:
        """Keep a spawned object alive for as long as the world, for `get(name)` in any job."""
        self._require_open()
        if self._session.key_of(handle) is None:
            raise UsageError(f"Only a handle from this world's spawn can be published, not {handle!r}.")
        kept = handle._raypar_object
        self._session.link.ask(
            "publish", name, (kept.key, kept.name, kept.shape.text, pickle.dumps(handle._raypar_methods))
        )
        kept.free.detach()

    def get(self, name: str) -> Handle:
        """Return the handle that was published under `name`."""
        self._require_open()
        key, title, layout, methods = self._session.link.ask("published", name)
        return Handle(Kept(self._session, Shape(Layout.parse(layout)), title, key), pickle.loads(methods))

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write the calls and collectives of all ranks, during this block, as one timeline for ui.perfetto.dev."""
        with open(path, "w") as file:  # First, so that a bad path costs no run.
            self._on_all(Verb.START_TRACE)
            try:
                yield
            except BaseException:
                with contextlib.suppress(RayparError):  # What led up to a failure is worth having.
                    json.dump(timeline(self._on_all(Verb.END_TRACE), self.ranks), file)
                raise
            json.dump(timeline(self._on_all(Verb.END_TRACE), self.ranks), file)

    def check(self, timeout: float = 5.0) -> None:
        """Raise unless the world can work: every rank is alive and answers within `timeout` seconds."""
        self._require_open()
        self._session.link.ask("check", timeout)

    def stacks(self) -> list[str]:
        """Return every rank's Python stack, even while they are stuck."""
        self._require_open()
        stacks: list[str] = self._session.link.ask("stacks")
        return stacks

    def restart(self) -> None:
        """Start new processes, and build the spawned objects again from their arguments. Handles stay valid."""
        self._require_open()
        self._session.restart()

    def close(self) -> None:
        """End the processes and free their resources. On a world from `with_layout`, this closes only that view."""
        self._closed = True
        if not self._is_view:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World {self.name!r}: {self.layout}{'' if self._is_open() else ', closed'}>"

    def _repr_svg_(self) -> str:
        state, vitals = "closed", {}
        if self._is_open():
            try:
                state, vitals = self._session.link.ask("vitals", silence=5.0)
            except RayparError as error:
                state = "closed" if isinstance(error, WorldClosed) else "broken"
        return world_picture(self.name, self.layout, self.ranks, state, vitals)

    def _is_open(self) -> bool:
        return not self._closed and self._session.link.is_open()

    def _require_open(self) -> None:
        self._session.require_usable()
        if self._closed:
            raise WorldClosed(f"This {self.layout} view of world {self.name!r} is closed.")

    def _on_all(self, verb: str) -> Any:
        self._require_open()
        spread = Spread(self._session, self._shape, verb, Mark(), verb, (), {})
        collect = spread.result if verb == Verb.END_TRACE else len
        return self._session.dispatcher.run(Call(verb, spread.tasks(verb, None), collect))

    def _callee(self, fn: Any, mark: Mark | None = None) -> Callee:
        if self._closed:
            self._require_open()
        if isinstance(fn, Callee):
            raise UsageError(f"{fn._name} is a handle's method. Call it directly, or through its .submit or .stream.")
        if not callable(fn):
            raise UsageError(f"Expected a function or class to run on the ranks, not a {type(fn).__name__}.")
        return Callee(self._session, self._shape, name_of(fn), mark or mark_of(fn), fn)
