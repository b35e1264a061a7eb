"""Tasks and replies as frames. A payload in shared memory goes beside the frame's data, as a descriptor."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raypar.protocol.calls import Access, Action, Argument, Outcome, Reply, Task
from raypar.protocol.payloads import AnyPayload, Payload, SharedPayload
from raypar.rpc.connection import Frame, NeedsRay

MOST_HEADS = 256


class _InSegment(NamedTuple):
    """Stands for a payload in the frame's next descriptor."""

    spans: Sequence[tuple[int, int]]


def pack_task(number: int, task: Task) -> Frame:
    descriptors: list[int] = []
    arguments = [_detach(argument, descriptors) for argument in task.arguments]
    head = _pack_head(task.name, task.layout, task.action, task.wants_result, task.store_result, task.access)
    return Frame(pickle.dumps((number, head, arguments), 5), descriptors)


def unpack_task(frame: Frame) -> tuple[int, Task]:
    number, head, arguments = pickle.loads(frame.data)
    task = _unpack_head(head)
    if arguments:
        descriptors = iter(frame.descriptors)
        task = task._replace(arguments=[_attach(argument, descriptors) for argument in arguments])
    return number, task


def pack_reply(reply: Reply) -> Frame:
    descriptors: list[int] = []
    result = None if reply.result is None else _detach(reply.result, descriptors)
    fields = str(reply.outcome), result, reply.balance, reply.output, reply.problem, reply.change
    return Frame(pickle.dumps(fields, 5), descriptors)


def unpack_reply(frame: Frame) -> Reply:
    outcome, result, balance, output, problem, change = pickle.loads(frame.data)
    result = None if result is None else _attach(result, iter(frame.descriptors))
    return Reply(Outcome(outcome), result, balance, output, problem, change)


@functools.lru_cache(maxsize=MOST_HEADS, typed=True)  # Actions of different types can be equal as tuples.
def _pack_head(name: str, layout: str, action: Action, wants_result: bool, store_result: bool, access: Access) -> bytes:
    """A task without its arguments. A program repeats a few of these, and each takes long to pickle for its size."""
    return pickle.dumps(Task(name, layout, action, (), wants_result, store_result, access), 5)


@functools.lru_cache(maxsize=MOST_HEADS)
def _unpack_head(head: bytes) -> Task:
    task: Task = pickle.loads(head)
    return task


def _detach(payload: Argument, descriptors: list[int]) -> Payload | _InSegment:
    """Move a shared payload's descriptor to the frame. Raises `NeedsRay` for one that only Ray can carry."""
    if isinstance(payload, Payload) and not payload.refs:
        return payload
    if isinstance(payload, SharedPayload):
        descriptors.append(payload.descriptor)
        return _InSegment(payload.spans)
    raise NeedsRay


def _attach(packed: Payload | _InSegment, descriptors: Iterator[int]) -> AnyPayload:
    return SharedPayload(next(descriptors), packed.spans) if isinstance(packed, _InSegment) else packed
