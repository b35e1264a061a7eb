"""One process's connection to a set of ranks, shared by all the worlds and handles that use them."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import ray

from raypar.coordinator.actor import Coordinator
from raypar.errors import RayparError, UsageError
from raypar.ipc.interrupts import redeliver_lost_interrupts
from raypar.protocol.calls import Drop, Task
from raypar.protocol.options import Options
from raypar.protocol.refs import Actor
from raypar.protocol.registry import Published, Recipe, Registry
from raypar.protocol.startup import RankInfo
from raypar.rank.state import current_or_none
from raypar.rpc.functions import FunctionPickler
from raypar.rpc.segment_pool import SegmentPool
from raypar.tracebacks import current_shell
from raypar.world.autoreload import Reloads
from raypar.world.coordinator_client import CoordinatorClient
from raypar.world.dispatch.dispatcher import Dispatcher, Job
from raypar.world.dispatch.runner import CallRunner
from raypar.world.display.progress import Tell, progress

log = logging.getLogger(__name__)

_sessions: weakref.WeakValueDictionary[str, Session] = weakref.WeakValueDictionary()  # By their worlds' identities.
_lately_joined: deque[Session] = deque(maxlen=8)  # So that a session lasts from one Ray task to the next.
_joining = threading.RLock()


class Remote:
    """The base of handles: what tells one from any other argument of a call."""

    __slots__ = ("_raypar_key", "_raypar_world")
    _raypar_key: str
    _raypar_world: str  # Its identity.


class Session:
    def __init__(self, client: CoordinatorClient, infos: Sequence[RankInfo]) -> None:
        self.client = client
        self.options = client.options
        self.pool = SegmentPool()
        self.functions = FunctionPickler()
        self._runner = CallRunner(client, infos)
        self.dispatcher = Dispatcher(self._runner)
        self._registry = Registry()  # This process's own entries, for a coordinator that replaces a dead one.
        self._pid = os.getpid()
        self._reloads = Reloads(shell, self.options.layout) if (shell := current_shell()) else None
        redeliver_lost_interrupts()

    @property
    def infos(self) -> Sequence[RankInfo]:
        return self._runner.infos

    @infos.setter
    def infos(self, infos: Sequence[RankInfo]) -> None:
        self._runner.infos = infos

    def require_usable(self) -> None:
        self.client.require_open()
        if os.getpid() != self._pid:
            raise UsageError("A world cannot be used in a forked process. Pass it to a Ray task or actor instead.")
        if (rank := current_or_none()) and rank._process.world_identity == self.options.identity:
            raise UsageError(
                "A rank cannot call its own world: the call would wait for itself. Call the function directly."
            )
        if self._reloads and (job := self._reloads.due()):
            self.dispatcher.submit(job)

    def key_of(self, value: Any) -> str | None:
        """The key of the object that a handle stands for, if it is on these ranks."""
        return value._raypar_key if isinstance(value, Remote) and value._raypar_world == self.options.identity else None

    def shares_memory(self) -> bool:
        return self.options.channel == "auto" and all(each.node_id == self.client.node for each in self.infos)

    def remember(self, key: str, recipe: Recipe) -> None:
        self._registry.recipes[key] = recipe
        self.client.remember(key, recipe)

    def publish(self, name: str, published: Published) -> None:
        self.client.publish(name, published)
        self._registry.published[name] = published

    def drop_tasks(self, key: str, layout: str) -> list[Task]:
        return [Task("drop", layout, Drop(key))] * self.options.layout.world_size

    def drop(self, key: str, layout: str) -> None:
        """Free an object or stream on the ranks, after the calls queued so far. A finalizer may call this."""

        def forget() -> None:
            if key in self._registry.recipes:
                self._registry.forget(key)
                self.client.forget(key)

        if self.client.closed:
            return
        # A drop that is still queued just before this one need not collect garbage: this one will, for both.
        if (earlier := self.dispatcher.last_queued()) and isinstance(action := earlier.tasks[0].action, Drop):
            earlier.tasks = [earlier.tasks[0]._replace(action=action._replace(more_follow=True))] * len(earlier.tasks)
        self.dispatcher.later(forget)
        self.dispatcher.submit(Job(self.drop_tasks(key, layout)))

    def restart(self) -> None:
        self.require_usable()
        log.info("Restarting world %r", self.options.name)
        with progress(f"Restarting {self.options.layout}") as tell:
            if self.client.is_alive():
                self.infos = self.client.restart(tell)
            else:
                ray.kill(self.client.coordinator)
                self.infos = self.client.start(self._registry, tell)
        self._rebuild_objects()

    def close(self) -> None:
        if os.getpid() == self._pid:
            log.info("Closing world %r", self.options.name)
            atexit.unregister(self.close)
            self.client.close()
            self._registry = Registry()

    def __reduce__(self) -> tuple[Any, ...]:
        self.client.require_open()
        return join, (self.options, self.client.coordinator, self.infos)

    def _rebuild_objects(self) -> None:
        builder = CallRunner(self.client, self.infos)  # Not the queue's: a call there may be stuck until this is done.
        lease, recipes = self.client.rebuild(builder.name)
        builder.hold(lease)
        errors = []
        for recipe in recipes.values():
            try:
                builder.run(recipe.tasks)
            except RayparError as error:
                error.add_note(f"This happened while restart() built {recipe.name} again. Other objects are usable.")
                errors.append(error)
        for key, recipe in recipes.items():
            if recipe.dropped:
                with contextlib.suppress(RayparError):
                    builder.run(self.drop_tasks(key, recipe.tasks[0].layout))
        if errors:
            raise errors[0]


def start(options: Options, tell: Tell | None) -> Session:
    """Start a world, which this process then owns."""
    client = CoordinatorClient(options)
    session = _sessions[options.identity] = Session(client, client.start(Registry(), tell))
    log.info("World %r is ready, with %s", options.name, options.layout)
    if not options.detached:
        atexit.register(session.close)
    return session


def join(options: Options, coordinator: Actor[Coordinator], infos: Sequence[RankInfo]) -> Session:
    """This process's one session with a running world, so that all its calls share one queue and one lease."""
    with _joining:
        session = _sessions.get(options.identity)
        if session is None or session._pid != os.getpid() or not session.client.is_open():
            session = _sessions[options.identity] = Session(CoordinatorClient(options, coordinator), infos)
            _lately_joined.append(session)
        return session
