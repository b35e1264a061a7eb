"""A call, ready to be run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raypar.protocol.calls import Reply, Task
from raypar.protocol.refs import Ref
from raypar.world.dispatch.shape import Shape
from raypar.world.display.echo import Sink
from raypar.world.future import Future


class Tasks(Protocol):
    """What the ranks are to do. The world's layout may have changed since the call was made."""

    def under(self, world: Shape) -> Sequence[Task]:
        """By rank, for a world whose own layout is now this."""

    def portable(self) -> Task | None:
        """The task for any rank of any layout, if there can be one."""


class Alike(NamedTuple):
    """The same task for every rank. With no `view`, it runs under the world's own layout."""

    task: Task
    view: Shape | None = None

    def under(self, world: Shape) -> Sequence[Task]:
        return [self.task._replace(layout=(self.view.on(world) if self.view else world).text)] * world.size

    def portable(self) -> Task | None:
        return None if self.view and self.view.is_view else self.task


@dataclass(eq=False, slots=True)
class Job:
    """The tasks of one call, with what must be known to order it, commit it and make its result."""

    name: str
    tasks: Tasks
    result_of: Callable[[list[Reply]], Any] = lambda replies: None
    objects: frozenset[str] = frozenset()  # The keys of the spawned objects that it uses.
    refs: Sequence[Ref[Any]] = ()  # Arguments that must be ready first.
    futures: Sequence[Future] = ()  # Those among its arguments. They must have succeeded first.
    sink: Sink | None = None  # For its output, in place of this process's own.
    release: Callable[[], None] = lambda: None  # Lets its arguments go, once it counts.
    repeatable: bool = False  # All that it works on outlives a rank, so after a death it can run again.
    replayable: bool = False  # Its arguments last too, so the log can hold it.
    size: int = 0  # Of its arguments, in bytes.
    stream: str | None = None  # The key of the stream that it starts, advances or closes.
