"""Calls and replies as bytes. The usual ones have a short form, and the rest are pickled."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any

from raypar.protocol.calls import Head, Outcome, PlainReply, Reply, made
from raypar.rpc.connection import Line

HELLO = struct.Struct("!QQ?15x")  # The turn, the connection's number within it, and whether memory may be shared.
_SHORT = struct.Struct("=BQHI")  # A zero, which no pickle begins with; two numbers; the length of the value.
_pack, _unpack, _START, _RETURNED = _SHORT.pack, _SHORT.unpack_from, _SHORT.size, Outcome.RETURNED


def of_call(line: Line, number: int, index: int, head: Head | None, common: Any, own: Sequence[Any]) -> bytes:
    """`head` is None if the rank has it already, under `index`."""
    if head is None and not own:
        if common is None:
            return _pack(0, number, index, 0)
        if type(common) is bytes:
            return _pack(0, number, index, len(common)) + common
    return pickle.dumps((number, index, head, line.pack(common), [line.pack(each) for each in own]), 5)


def read_call(line: Line, frame: memoryview) -> tuple[int, int, Head | None, Any, Sequence[Any]]:
    pickled, number, index, size = _unpack(frame)
    if not pickled:
        return number, index, None, frame[_START : _START + size].tobytes() if size else None, ()
    number, index, head, common, own = pickle.loads(frame)
    return number, index, head, line.unpack(common), [line.unpack(each) for each in own]


def of_reply(line: Line, reply: PlainReply) -> bytes:
    outcome, value, balance, output = reply
    if outcome is _RETURNED and not output:
        if value is None:
            return _pack(0, balance, 0, 0)
        if type(value) is bytes:
            return _pack(0, balance, 0, len(value)) + value
    return pickle.dumps((outcome, line.pack(value), balance, output), 5)


def read_reply(line: Line, frame: memoryview) -> Reply:
    pickled, balance, _, size = _unpack(frame)
    if not pickled:
        return made(Reply, (_RETURNED, frame[_START : _START + size].tobytes() if size else None, balance, ()))
    outcome, value, balance, output = pickle.loads(frame)
    return Reply(outcome, line.unpack(value), balance, output)
