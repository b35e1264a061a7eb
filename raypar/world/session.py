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
from typing import Any, NamedTuple

import ray

from raypar.coordinator.actor import Coordinator
from raypar.errors import RayparError, UsageError
from raypar.ipc.interrupts import redeliver_lost_interrupts
from raypar.protocol.calls import Drop, Task
from raypar.protocol.leases import Summary
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor
from raypar.protocol.registry import Published, Recipe, Registry, SpawnKind
from raypar.protocol.startup import RankInfo
from raypar.rank.state import current_or_none
from raypar.rpc.functions import FunctionPickler
from raypar.rpc.segment_pool import SegmentPool
from raypar.util.tracebacks import current_shell
from raypar.world.autoreload import Reloads
from raypar.world.coordinator_client import CoordinatorClient
from raypar.world.dispatch.dispatcher import Dispatcher
from raypar.world.dispatch.job import Alike, Job
from raypar.world.dispatch.shape import Shape
from raypar.world.dispatch.transactions import CallerTransactions
from raypar.world.display.progress import Tell, progress

log = logging.getLogger(__name__)

_sessions: weakref.WeakValueDictionary[str, Session] = weakref.WeakValueDictionary()  # By their worlds' identities.
_lately_joined: deque[Session] = deque(maxlen=8)  # So that a session lasts from one Ray task to the next.
_joining = threading.RLock()


class Remote:
    """The base of handles: what tells one from any other argument of a call."""

    __slots__ = ("_raypar_key", "_raypar_kind", "_raypar_world")
    _raypar_key: str
    _raypar_kind: SpawnKind
    _raypar_world: str  # Its identity.


class Session:
    """The queue of calls, the lease and the coordinator's client, for one world in one process."""

    def __init__(self, client: CoordinatorClient, infos: Sequence[RankInfo]) -> None:
        self.client = client
        self.pool = SegmentPool()
        self.functions = FunctionPickler()
        self.transactions = CallerTransactions(client, infos)
        self.dispatcher = Dispatcher(self.transactions)
        self._registry = Registry()  # This process's own entries, for a coordinator that replaces a dead one.
        self._pid = os.getpid()
        self._reloads = Reloads(shell) if (shell := current_shell()) else None
        redeliver_lost_interrupts()

    @property
    def options(self) -> LaunchOptions:
        return self.client.options

    @property
    def infos(self) -> Sequence[RankInfo]:
        return self.transactions.infos

    @property
    def shape(self) -> Shape:
        """The world's own layout, as this process last heard of it."""
        return self.transactions.shape

    def learn(self, summary: Summary) -> Summary:
        self.transactions.learn(summary.options.layout, summary.ranks)
        return summary

    def require_usable(self) -> None:
        """Raise unless this process may call the world, and queue any reload that is due."""
        self.client.require_open()
        if os.getpid() != self._pid:
            raise UsageError("A world cannot be used in a forked process. Pass it to a Ray task or actor instead.")
        if (rank := current_or_none()) and rank.process.world_identity == self.options.identity:
            raise UsageError(
                "A rank cannot call its own world: the call would wait for itself. Call the function directly."
            )
        if self._reloads and (job := self._reloads.due()):
            self.dispatcher.submit(job)

    def key_of(self, value: Any) -> str | None:
        """The key of the object that a handle stands for, if it is on these ranks."""
        return value._raypar_key if isinstance(value, Remote) and value._raypar_world == self.options.identity else None

    def shares_memory(self) -> bool:
        """Whether all ranks are on this node, so that arguments can go through shared memory."""
        return self.options.channel == "auto" and all(info.node_id == self.client.node for info in self.infos)

    def remember(self, key: str, recipe: Recipe) -> None:
        """Keep a spawned object's recipe, here and in the coordinator."""
        self._registry.recipes[key] = recipe
        if not recipe.stateful:  # The commit of its spawning has brought that.
            self.client.remember(key, recipe)

    def publish(self, name: str, published: Published) -> None:
        self.client.publish(name, published)
        self._registry.published[name] = published

    def drop(self, key: str, job: Job, may_be_known: bool = False) -> None:
        """Free an object or stream on the ranks, after the calls queued so far. A finalizer may call this.

        After a spawn that was cut short, the coordinator `may_be_known` to have the object, though this process has not.
        """

        def forget() -> None:
            if key in self._registry.recipes or may_be_known:
                self._registry.forget(key)
                self.client.forget(key)

        if self.client.closed:
            return
        # A drop that is still queued just before this one need not collect garbage: this one will, for both.
        earlier = self.dispatcher.last_queued()
        if earlier and isinstance(tasks := earlier.tasks, Alike) and isinstance(action := tasks.task.action, Drop):
            earlier.tasks = tasks._replace(task=tasks.task._replace(action=action._replace(more_follow=True)))
        self.dispatcher.later(forget)
        self.dispatcher.submit(job)

    def restart(self) -> None:
        """Start new ranks, with a new coordinator if that has died, and build the objects again."""
        self.require_usable()
        log.info("Restarting world %r", self.options.name)
        is_alive = self.client.is_alive()
        with self.client.after_saves() if is_alive else contextlib.nullcontext():
            with progress(f"Restarting {self.options.layout}") as tell:
                if is_alive:
                    self.learn(self.client.restart(tell))
                else:
                    ray.kill(self.client.coordinator)
                    self.learn(self.client.start(self._registry, tell))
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
        """Run the constructors of the objects that are not stateful, after a restart."""
        builder = CallerTransactions(
            self.client, self.infos
        )  # Not the queue's: a call there may be stuck until this is done.
        recipes = self.client.recipes()
        builder.calls = 1 + sum(1 + recipe.dropped for recipe in recipes.values())
        builder.run(Job("restart", Alike(Task("restart", "", None))))  # The stateful objects are restored first.
        errors = []
        for recipe in recipes.values():
            try:
                builder.run(Job(recipe.name, _Rebuilding(recipe)))
            except RayparError as error:
                error.add_note(f"This happened while restart() built {recipe.name} again. Other objects are usable.")
                errors.append(error)
        for key, recipe in recipes.items():
            if recipe.dropped:
                with contextlib.suppress(RayparError):
                    builder.run(Job("drop", Alike(Task("drop", "", Drop(key)))))
        if errors:
            raise errors[0]


class _Rebuilding(NamedTuple):
    """The tasks of a constructor that runs again."""

    recipe: Recipe

    def under(self, world: Shape) -> Sequence[Task]:
        return [self.recipe.task_for(rank, world.layout) for rank in range(world.size)]

    def portable(self) -> Task | None:
        return self.recipe.portable


def start(options: LaunchOptions, tell: Tell | None) -> Session:
    """Start a world, which this process then owns."""
    client = CoordinatorClient(options)
    session = _sessions[options.identity] = Session(client, client.start(Registry(), tell).ranks)
    log.info("World %r is ready, with %s", options.name, options.layout)
    if not options.detached:
        atexit.register(session.close)
    return session


def join(options: LaunchOptions, coordinator: Actor[Coordinator], infos: Sequence[RankInfo]) -> Session:
    """This process's one session with a running world, so that all its calls share one queue and one lease."""
    with _joining:
        session = _sessions.get(options.identity)
        if session is None or session._pid != os.getpid() or not session.client.is_open():
            session = _sessions[options.identity] = Session(CoordinatorClient(options, coordinator), infos)
            _lately_joined.append(session)
        return session
