"""A replica's world, and the object on its ranks."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray import serve

from raypar.errors import CollectiveMismatch, RankDied, RankError, RankTimeout, RayparError, StateLost, WorldClosed
from raypar.layout.model import Layout
from raypar.patches import ray_internals
from raypar.serve.loopback import keep_on_loopback
from raypar.serve.meters import Meters
from raypar.util.messages import headline
from raypar.world.calls import RemoteMethod
from raypar.world.launch import launch

LOST = (RankDied, WorldClosed)
HEALTH_TIMEOUT_SECONDS = 30.0
# Serve sends requests where the queue is shortest, so a replica that refuses at once would draw them all.
LOST_SECONDS = 1.0


class Blueprint(NamedTuple):
    """What a Serve replica needs to launch its world."""

    layout: Layout
    options: Mapping[str, Any]  # For `launch`.


def world_prefix(app: str, deployment: str) -> str:
    """How the names of a deployment's worlds start."""
    title = re.sub(r"[^\w.-]", "_", f"{app}.{deployment}")[:80]
    return f"serve.{title}."


class Host:
    """Launches a Serve replica's world, passes calls to the object on its ranks, and notes when the world is lost."""

    def __init__(
        self, blueprint: Blueprint, kind: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Returns once the object is built on every rank. Until then Serve does not call the replica ready."""
        keep_on_loopback()
        context = serve.get_replica_context()
        name = world_prefix(context.app_name, context.deployment) + context.replica_id.unique_id
        group = ray.util.get_current_placement_group()
        self.world = launch(blueprint.layout, name=name, placement_group=group, **blueprint.options)
        try:
            self.handle = self.world.spawn(kind, *args, **kwargs)
        except BaseException:
            self.world.close()
            raise
        self.meters = Meters()
        self._patience = (
            getattr(ray_internals.deployment_config(context), "health_check_timeout_s", HEALTH_TIMEOUT_SECONDS) / 3
        )
        self._heals = self.world._session.options.heals
        self._lost: RayparError | None = None

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method on the ranks. Cancelling this stops the call on every rank."""
        try:
            return await self._method(method).submit(*args, **kwargs)
        except RayparError as error:
            raise self.noted(error) from error.__cause__

    async def stream(self, method: str, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        steps = None
        try:
            async for value in (steps := self._method(method).stream(*args, **kwargs)):
                yield value
        except RayparError as error:
            raise self.noted(error) from error.__cause__
        finally:
            if steps is not None:
                steps._free()

    @contextlib.asynccontextmanager
    async def request(self, method: str) -> AsyncIterator[None]:
        """Count and time one request. It is refused if the world is lost."""
        meters = self.meters
        began = time.monotonic()
        outcome = "cancelled"
        meters.requests += 1
        try:
            if self._lost is not None:
                await asyncio.sleep(LOST_SECONDS)
                raise self._lose(self._lost)
            yield
            outcome = "ok"
        except Exception:
            outcome = "failed"
            raise
        finally:
            meters.requests -= 1
            meters.latencies.append((method, outcome, time.monotonic() - began))

    async def check(self) -> bool:
        """Ranks answer from a thread of their own, so a long request passes and a frozen process does not.

        Returns False while the world is healing, which may take longer than Serve waits.
        """
        self.meters.report()
        if self._lost is None:
            checking = asyncio.to_thread(self.world._session.client.check, self._patience, self._heals)
            try:
                await asyncio.wait_for(checking, 2 * self._patience if self._heals else None)
                return True
            except TimeoutError:
                return False
            except RayparError as error:
                self._lose(error)
                await self.close()  # This fails every request in flight.
        assert self._lost is not None
        raise self._lost.with_traceback(None)

    async def close(self) -> None:
        await asyncio.to_thread(self.world.close)

    def _method(self, name: str) -> RemoteMethod:
        return vars(self.handle).get(name) or self.handle.__getattr__(name)  # `getattr` would miss "__call__".

    def noted(self, error: RayparError) -> RayparError:
        """Count a failed call, and return the error to raise for it."""
        if isinstance(
            error, (WorldClosed, StateLost) if self._heals else LOST
        ):  # If healing fails, the next check finds out.
            return self._lose(error)
        self.meters.recoveries += isinstance(error, RankError | CollectiveMismatch | RankTimeout)
        return error

    def _lose(self, error: RayparError) -> RayparError:
        """Mark the world as lost. Returns a new error each time, all with the first cause."""
        first = self._lost = self._lost or error
        reason = headline(first)
        fields = {"rank": getattr(first, "rank", None), "node": getattr(first, "node", ""), "reason": reason}
        return RankDied(f"{reason}\nServe is replacing this replica. Send the request again.", **fields)
