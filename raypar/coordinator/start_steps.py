"""Waiting for a step of a start on many actors at once, and saying why it failed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import ray

from raypar.errors import RankDied, RankTimeout, RayparError, describe_exception
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Ref
from raypar.protocol.startup import Location
from raypar.util.messages import rank_list

T = TypeVar("T")


class StartSteps:
    """Waits for each step of a start, and can say meanwhile how far that has come."""

    def __init__(self, options: LaunchOptions) -> None:
        self._timeout = options.start_timeout
        self._name = ""
        self._futures: list[asyncio.Future[Any]] = []  # Of the step that is under way.

    def progress(self) -> str:
        done = sum(future.done() for future in self._futures)
        return f"{done} of {len(self._futures)} ranks {self._name}" if self._futures else "reserving resources"

    async def from_all(
        self, name: str, refs: Sequence[Ref[T]], deadline: float, locations: Sequence[Location] = ()
    ) -> list[T]:
        """Return all actors' results, or raise as soon as one fails or the `deadline` passes."""
        self._name = name
        futures = self._futures = [asyncio.wrap_future(ref.future()) for ref in refs]
        await asyncio.wait(futures, timeout=max(0.0, deadline - time.monotonic()), return_when=asyncio.FIRST_EXCEPTION)
        for future in futures:  # Else asyncio would log each error that is not raised below.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        for rank, future in enumerate(futures):
            if future.done() and (error := future.exception()):
                raise _failure(rank, locations[rank].address if locations else "unknown", error)
        if late := [rank for rank, future in enumerate(futures) if not future.done()]:
            message = (
                f"Ranks {rank_list(late)} did not start within {self._timeout:g} s. If a runtime_env is being "
                "installed, raise start_timeout. Otherwise check that the nodes can reach each other's ports."
            )
            raise RankTimeout(message, rank=late[0], missing=late, stacks={})
        return [future.result() for future in futures]


def _failure(rank: int, node: str, error: BaseException) -> RayparError:
    if isinstance(error, ray.exceptions.RayTaskError):
        return RayparError(f"Rank {rank} (node {node}) could not start: {describe_exception(error.cause)}")
    return RankDied(f"Rank {rank} (node {node}) died as it started: {error}", rank=rank, node=node, reason=str(error))
