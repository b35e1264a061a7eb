"""Tasks and replies as frames. A payload in shared memory goes beside the frame's data, as a descriptor."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raypar.protocol.calls import Outcome, Reply, Task
from raypar.protocol.payloads import AnyPayload, Payload, SharedPayload
from raypar.rpc.connection import Frame, NeedsRay


class _InSegment(NamedTuple):
    """Stands for a payload in the frame's next descriptor."""

    spans: Sequence[tuple[int, int]]


def pack_task(number: int, task: Task) -> Frame:
    descriptors: list[int] = []
    arguments = [_detach(each, descriptors) for each in task.arguments]
    fields = number, task.name, task.layout, task.action, arguments, task.wants_result, task.store_result
    return Frame(pickle.dumps(fields, 5), descriptors)


def unpack_task(frame: Frame) -> tuple[int, Task]:
    number, name, layout, action, arguments, wants_result, store_result = pickle.loads(frame.data)
    descriptors = iter(frame.descriptors)
    arguments = [_attach(each, descriptors) for each in arguments]
    return number, Task(name, layout, action, arguments, wants_result, store_result)


def pack_reply(reply: Reply) -> Frame:
    descriptors: list[int] = []
    result = None if reply.result is None else _detach(reply.result, descriptors)
    fields = str(reply.outcome), result, reply.balance, reply.output, reply.problem
    return Frame(pickle.dumps(fields, 5), descriptors)


def unpack_reply(frame: Frame) -> Reply:
    outcome, result, balance, output, problem = pickle.loads(frame.data)
    result = None if result is None else _attach(result, iter(frame.descriptors))
    return Reply(Outcome(outcome), result, balance, output, problem)


def _detach(payload: AnyPayload, descriptors: list[int]) -> Payload | _InSegment:
    if isinstance(payload, Payload) and not payload.refs:
        return payload
    if isinstance(payload, SharedPayload):
        descriptors.append(payload.descriptor)
        return _InSegment(payload.spans)
    raise NeedsRay


def _attach(packed: Payload | _InSegment, descriptors: Iterator[int]) -> AnyPayload:
    return SharedPayload(next(descriptors), packed.spans) if isinstance(packed, _InSegment) else packed
