"""A running layout, from the caller's side."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from ray import cloudpickle

from raypar.comm.usage import HISTORY_SECONDS
from raypar.errors import RayparError, UsageError, WorldClosed
from raypar.layout.model import Layout, as_layout
from raypar.protocol.calls import Access, SetTracing, Span, Task
from raypar.protocol.commands import Vitals
from raypar.protocol.leases import Event
from raypar.protocol.registry import Published
from raypar.protocol.startup import RankInfo
from raypar.rank.marks import CallMark, mark_of, name_of, stateful_of
from raypar.storage.paths import local_path
from raypar.world.calls import RemoteMethod, RemoteObject, Stream, drop_job
from raypar.world.dispatch.call import Call, result_in
from raypar.world.dispatch.job import Alike, Job
from raypar.world.dispatch.shape import Shape
from raypar.world.display.console import Console
from raypar.world.display.echo import Echo
from raypar.world.display.picture import world_picture
from raypar.world.display.timeline import timeline
from raypar.world.future import Future
from raypar.world.handle import Handle
from raypar.world.reports import Reports
from raypar.world.session import Session
from raypar.world.stats import Stats, summarise
from raypar.world.stragglers import PERIODS


class World:
    """Rank processes arranged by a layout. Made by `raypar.launch`.

    Every rank runs calls in one order, whichever threads, tasks or processes make them.
    """

    def __init__(self, session: Session, layout: Layout, is_view: bool = False) -> None:
        self._session = session
        # Only a view keeps its layout. The world's own is the session's, which a resize changes.
        self._view = Shape(layout, is_view=True) if is_view else None
        self._closed = False

    @property
    def name(self) -> str:
        """The name that `raypar status` lists it under."""
        return self._session.options.name

    @property
    def layout(self) -> Layout:
        """How its ranks are arranged."""
        if self._session.options.on_death == "shrink":
            self._refresh()
        return self._shape.layout

    @property
    def ranks(self) -> list[RankInfo]:
        """Each rank's `.rank`, `.coords`, `.node`, `.device` and `.pid`."""
        if self._session.options.heals:
            self._refresh()
        layout = self._shape.on(self._session.shape).layout
        return [dataclasses.replace(info, coords=layout.coords(info.rank)) for info in self._session.infos]

    @property
    def events(self) -> list[Event]:
        """Its latest deaths, replacements, resizes and restarts, with `.time`, `.kind`, `.ranks` and `.description`."""
        self._require_open()
        return list(self._session.learn(self._session.client.summary()).events)

    @property
    def reports(self) -> Reports:
        """What the ranks have sent with `raypar.report` in this process's calls. In a notebook it draws live curves."""
        return self._session.transactions.reports

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn` on every rank. The result is a list in rank order, unless `fn` is marked `split` or `one_result`."""
        return self._session.dispatcher.run(self._call(fn, args, kwargs).waited_for())

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Queue `fn` as `run` would, and return a future that has `result(timeout)` and `cancel()` and can be awaited."""
        return self._session.dispatcher.submit(self._call(fn, args, kwargs).submitted())

    def stream(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Stream:
        """Run a generator on every rank, and yield each of its steps."""
        return Stream(self._session, self._shape, self._call(fn, args, kwargs))

    def spawn(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Handle:
        """Build an object on every rank, and return a handle to them. They are freed when the handle is."""
        call = self._call(cls, args, kwargs, spawns=True)
        session = self._session
        key = uuid.uuid4().hex
        job = call.spawning(key)
        describe = job.result_of
        job.result_of = lambda replies: (*describe(replies), session.transactions.recipe(job))
        try:
            methods, kind, stateful, recipe = session.dispatcher.run(job)
            session.remember(key, dataclasses.replace(recipe, stateful=stateful))
        except BaseException:
            # Some ranks may have built theirs.
            session.drop(
                key, drop_job(key, self._shape, Access.WRITE if stateful_of(cls) else Access.NONE), may_be_known=True
            )
            raise
        remote = RemoteObject(session, self._shape, call.name, key, kind)
        remote.own(drop_job(key, self._shape, Access.WRITE if stateful else Access.NONE))
        return Handle(remote, methods)

    def resize(self, layout: Layout | str) -> None:
        """Go on under another layout, with more processes or fewer. Stateful objects keep their state and handles.

        Other objects are gone afterwards. If there is no room, or the state cannot be mapped, it raises, and the world
        goes on under its old layout.
        """
        self._require_open()
        if self._view:
            raise UsageError("This is a view from with_layout. Resize the world that it was made from.")
        self._session.dispatcher.resize(as_layout(layout)._plain())

    def with_layout(self, layout: Layout | str) -> World:
        """Return a second world on the same processes, with its own groups. Both stay usable."""
        self._require_open()
        view = World(self._session, as_layout(layout), is_view=True)
        view.layout._require_size(self._session.shape.size, f"World {self.name!r}")
        view._session.dispatcher.run(Job("with_layout", Alike(Task("with_layout", "", None), view._shape)))
        return view

    def publish(self, name: str, handle: Handle) -> None:
        """Keep a spawned object alive for as long as the world, for `get(name)` in any job."""
        self._require_open()
        if self._session.key_of(handle) is None:
            raise UsageError(f"Only a handle from this world's spawn can be published, not {handle!r}.")
        remote = handle._raypar_object
        methods = cloudpickle.dumps(handle._raypar_methods)
        view = remote.shape.text if remote.shape.is_view else None
        self._session.publish(name, Published(remote.key, remote.name, view, methods, remote.kind))
        remote.keep()

    def get(self, name: str) -> Handle:
        """Return the handle that was published under `name`."""
        self._require_open()
        published = self._session.client.published(name)
        shape = Shape(Layout.parse(published.view), is_view=True) if published.view else self._session.shape
        remote = RemoteObject(self._session, shape, published.name, published.key, published.kind)
        return Handle(remote, pickle.loads(published.methods))

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write the calls and collectives of all ranks, during this block, as one timeline for ui.perfetto.dev."""
        with open(local_path(path), "w") as file:  # First, so that a bad path costs no run.
            self._set_tracing(True)
            try:
                yield
            except BaseException:
                with contextlib.suppress(RayparError):  # What led up to a failure is worth having.
                    json.dump(timeline(self._set_tracing(False), self.ranks), file)
                raise
            json.dump(timeline(self._set_tracing(False), self.ranks), file)

    def check(self, timeout: float = 5.0) -> None:
        """Raise unless the world can work: every rank is alive and answers within `timeout` seconds."""
        self._require_open()
        self._session.client.check(timeout)

    def stacks(self) -> list[str]:
        """Return every rank's Python stack, even while they are stuck."""
        self._require_open()
        return self._session.client.stacks()

    def stats(self, seconds: float = 10.0) -> Stats:
        """Return each rank's computing, waiting and memory, and who holds the others up. It answers during a call too.

        It covers the `seconds` up to the end of the latest call, or up to now. Constructors do not count.
        """
        self._require_open()
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= HISTORY_SECONDS:
            raise UsageError(f"The ranks keep {HISTORY_SECONDS} s of figures. Give up to that, not {seconds!r}.")
        if not self._session.options.recover:
            raise UsageError("With recover=False the groups are torch's own, and no wait is recorded. Leave it out.")
        summary, vitals, periods = self._session.client.times(seconds, PERIODS)
        self._session.learn(summary)
        return summarise(self.name, self._shape.on(self._session.shape).layout, self._session.infos, vitals, periods)

    def debug(self, rank: int | None = None) -> None:
        """After a failed call, open pdb on its frames: by default on the rank that raised. The next call frees them."""
        self._require_open()
        Console(self._session.client, self._session.shape.size, Echo()).post_mortem(rank)

    def restart(self) -> None:
        """Start new processes, and build the spawned objects again, stateful ones with their state. Handles stay valid."""
        self._require_open()
        self._session.restart()

    def close(self) -> None:
        """End the processes and free their resources. On a world from `with_layout`, this closes only that view."""
        self._closed = True
        if not self._view:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World {self.name!r}: {self._shape.layout}{'' if self._is_open() else ', closed'}>"

    def _repr_svg_(self) -> str:
        state = "closed"
        vitals: dict[int, Vitals] = {}
        events: Sequence[Event] = ()
        if self._is_open():
            try:
                summary, vitals = self._session.client.vitals()
                state, events = self._session.learn(summary).status, summary.events
            except RayparError as error:
                state = "closed" if isinstance(error, WorldClosed) else "broken"
        return world_picture(self.name, self._shape.layout, self._session.infos, state, vitals, events)

    @property
    def _shape(self) -> Shape:
        return self._view or self._session.shape

    def _refresh(self) -> None:
        """Ranks may have been replaced since this process's last call."""
        with contextlib.suppress(RayparError):
            self._session.learn(self._session.client.summary())

    def _is_open(self) -> bool:
        return not self._closed and self._session.client.is_open()

    def _require_open(self) -> None:
        self._session.require_usable()
        if self._closed:
            raise WorldClosed(f"This {self._shape.text} view of world {self.name!r} is closed.")

    def _set_tracing(self, on: bool) -> list[list[Span]]:
        """Returns each rank's spans so far."""
        self._require_open()
        tasks = Alike(Task("trace", "", SetTracing(on), wants_result=True))
        job = Job("trace", tasks, lambda replies: [result_in(reply) for reply in replies])
        spans: list[list[Span]] = self._session.dispatcher.run(job)
        return spans

    def _call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], spawns: bool = False) -> Call:
        self._require_open()
        if isinstance(fn, RemoteMethod):
            raise UsageError(f"{fn._name} is a handle's method. Call it directly, or through its .submit or .stream.")
        if not callable(fn):
            raise UsageError(f"Expected a function or class to run on the ranks, not a {type(fn).__name__}.")
        mark = CallMark("one") if spawns else mark_of(fn)  # One rank lists the new object's methods.
        return Call(self._session, self._shape, name_of(fn), mark, fn, args, kwargs, lasting=spawns)


def world_of(handle: Handle) -> World:
    """Return the world, or the view, that an object was spawned in."""
    remote = handle._raypar_object
    return World(remote.session, remote.shape_now().layout, remote.shape.is_view)
