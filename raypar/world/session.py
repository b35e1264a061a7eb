"""One process's connection to a set of ranks, shared by all the worlds and handles that use them."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray

from raypar.errors import RankDied, RayparError, UsageError
from raypar.protocol.calls import RankInfo, Recipe, Task, Verb, forget
from raypar.protocol.options import Options
from raypar.rank.state import current_or_none
from raypar.rpc.functions import Pickled
from raypar.rpc.segment_pool import Pool
from raypar.tracebacks import current_shell
from raypar.world.autoreload import Reloads
from raypar.world.coordinator_client import Link
from raypar.world.dispatch.dispatcher import Call, Dispatcher
from raypar.world.dispatch.runner import Courier
from raypar.world.display.progress import Tell, progress

if TYPE_CHECKING:
    from raypar.world.calls import Kept


class Remote:
    """What a handle is to a call's arguments."""

    __slots__ = ("_raypar_object",)
    _raypar_object: Kept


class Session:
    def __init__(
        self, options: Options, coordinator: Any = None, infos: Sequence[RankInfo] = (), tell: Tell | None = None
    ) -> None:
        """Join the world of `coordinator`, or with none, start the world and own it."""
        self.options = options
        self.link = Link(options, coordinator, owner=coordinator is None)
        self._recipes: dict[str, Recipe] = {}  # The coordinator has them too. These outlive it.
        self._pid = os.getpid()
        self._reloads = Reloads(shell, options.layout) if (shell := current_shell()) else None
        self.pool = Pool()
        self.pickled_function = Pickled().get
        self._courier = Courier(self.link, infos if coordinator else self.link.start({}, tell))
        self.dispatcher = Dispatcher(self._courier)
        if self.link.owner and not options.detached:
            atexit.register(self.close)

    @property
    def infos(self) -> Sequence[RankInfo]:
        return self._courier.infos

    def require_usable(self) -> None:
        self.link.require_open()
        if os.getpid() != self._pid:
            raise UsageError("A world cannot be used in a forked process. Pass it to a Ray task or actor instead.")
        if (rank := current_or_none()) and rank._process.world_identity == self.options.identity:
            raise UsageError(
                "A rank cannot call its own world: the call would wait for itself. Call the function directly."
            )
        if self._reloads and (call := self._reloads.due()):
            self.dispatcher.enqueue(call)

    def key_of(self, value: Any) -> str | None:
        """The key of the object that a handle stands for, if it is on these ranks."""
        kept = value._raypar_object if isinstance(value, Remote) else None
        return kept.key if kept and kept.session.options.identity == self.options.identity else None

    def shares_memory(self) -> bool:
        return self.options.channel == "auto" and all(each.node_id == self.link.node for each in self.infos)

    def remember(self, key: str, recipe: Recipe) -> None:
        self._recipes[key] = recipe
        self.link.ask("remember", key, recipe)

    def dropping(self, key: str, layout: str) -> Call:
        return Call("drop", [Task(Verb.DROP, layout, key)] * self.options.layout.world_size, lambda replies: None)

    def drop(self, key: str, layout: str) -> None:
        """Free an object or stream on the ranks, after the calls queued so far. A finalizer may call this."""

        def unlist() -> None:
            if key in self._recipes:
                forget(self._recipes, key)
                self.link.tell("forget", key)

        if not self.link.closed:
            self.dispatcher.later(unlist)
            self.dispatcher.enqueue(self.dropping(key, layout))

    def restart(self) -> None:
        self.require_usable()
        builder = Courier(self.link, self.infos)  # Not the queue's: a call there may be stuck until this is done.
        try:
            self.link.ask("notices", silence=10.0)
        except RankDied:
            ray.kill(self.link.coordinator)
            with progress(f"Restarting {self.options.layout}") as tell:
                self.link.start(self._recipes, tell)
            grant, recipes = self.link.ask("rebuild", builder.name)
        else:
            with progress(f"Restarting {self.options.layout}") as tell:
                grant, recipes = self.link.ask("restart", builder.name, tick=self.link.reporter(tell), notices=True)
        builder.take(grant)
        self._courier.infos = grant.infos
        errors = []
        for recipe in recipes.values():
            try:
                builder.deliver(recipe.tasks)
            except RayparError as error:
                error.add_note(f"This happened while restart() built {recipe.name} again. Other objects are usable.")
                errors.append(error)
        for key, recipe in recipes.items():
            if recipe.dropped:
                with contextlib.suppress(RayparError):
                    builder.deliver(self.dropping(key, recipe.tasks[0].layout).tasks)
        if errors:
            raise errors[0]

    def close(self) -> None:
        if os.getpid() == self._pid:
            atexit.unregister(self.close)
            self.link.close()
            self._recipes.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        self.link.require_open()
        return Session, (self.options, self.link.coordinator, self.infos)
