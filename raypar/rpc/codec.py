"""Pickling for calls and results: only a tensor's own bytes travel, and arrays arrive writable and on the CPU."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.actor import ActorHandle

from raypar.protocol.payloads import AnyPayload, Payload, SharedPayload
from raypar.rows.columns import is_a
from raypar.rpc import actors


class SpawnedObject(NamedTuple):
    """In a call's arguments, stands for the rank's own instance."""

    key: str


class PerRankValue(NamedTuple):
    """In a call's arguments, stands for the payload at this index of the rank's task."""

    position: int


Placeholder = SpawnedObject | PerRankValue
Substitute = Callable[[Any], Placeholder | None]
Resolve = Callable[[Placeholder], Any]


def encode(value: Any, substitute: Substitute | None = None) -> Payload:
    """Pickle `value`. The payload shares its arrays' memory. `substitute` may swap any object for a placeholder."""
    file = io.BytesIO()
    pickler = _PayloadPickler(file, substitute)
    pickler.dump(value)
    return Payload(file.getvalue(), pickler.buffers, pickler.refs)


def decode(payload: AnyPayload, resolve: Resolve | None = None) -> Any:
    """Unpickle a payload. Arrays are copied, since its memory is read-only and is used again."""
    if isinstance(payload, SharedPayload):
        payload = payload.open()
    elif not isinstance(payload, Payload):
        payload = actors.get(payload)
    return _PayloadUnpickler(payload, resolve).load()


def fetch(value: Any) -> Any:
    """The value behind an object ref, writable if it is an array. Anything else is returned as it is."""
    return decode(encode(actors.get(value))) if isinstance(value, ray.ObjectRef) else value


class SelfDecoding:
    """A result for Ray's object store: `ray.get` of it gives the value itself."""

    def __init__(self, payload: AnyPayload) -> None:
        self.payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (self.payload,)


class _PayloadPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Leaves arrays, Ray's references and substituted objects out. In the place of each it puts a call of `_restore`."""

    def __init__(self, file: io.BytesIO, substitute: Substitute | None) -> None:
        super().__init__(file, 5)
        self.buffers: list[memoryview] = []
        self.refs: list[Any] = []
        self._substitute = substitute

    def reducer_override(self, obj: Any) -> Any:
        if obj is _restore:
            return NotImplemented
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj, torch)
        if numpy and type(obj) is numpy.ndarray and not obj.dtype.hasobject and obj.nbytes:
            self.buffers.append(memoryview(numpy.ascontiguousarray(obj).reshape(-1).view(numpy.uint8)))
            return _restore, ("array", len(self.buffers) - 1, obj.dtype, obj.shape)
        if isinstance(obj, ray.ObjectRef | ActorHandle):
            self.refs.append(obj)
            return _restore, ("ref", len(self.refs) - 1)
        if self._substitute and (placeholder := self._substitute(obj)):
            return _restore, ("placeholder", placeholder)
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        """Put a tensor's bytes among the buffers, and return how to rebuild it on the CPU."""
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            if type(tensor).__name__ == "DTensor":
                raise TypeError("a DTensor belongs to its ranks; send its .full_tensor() or .to_local()")
            if type(tensor).__name__ == "AsyncCollectiveTensor":
                return _same, (tensor.wait(),)
            if is_a(tensor, "raypar.rank.partial_tensor", "Part"):
                return type(tensor).of, (tensor.plain(), tensor.axis)
            return NotImplemented  # A Parameter's own reduction comes back here with its data.
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented if tensor.is_cpu else (_same, (tensor.detach().cpu(),))
        self.buffers.append(_tensors().bytes_of(tensor))
        dtype = str(tensor.dtype).removeprefix("torch.")
        trainable = tensor.requires_grad and tensor.is_leaf
        return _restore, ("tensor", len(self.buffers) - 1, dtype, tuple(tensor.shape), trainable, vars(tensor))


class _PayloadUnpickler(pickle.Unpickler):
    """Rebuilds arrays from a payload's buffers, and swaps placeholders for what they stand for."""

    def __init__(self, payload: Payload, resolve: Resolve | None) -> None:
        super().__init__(io.BytesIO(payload.data))
        self._restore = functools.partial(_restore, payload, resolve)

    def find_class(self, module: str, name: str) -> Any:
        return self._restore if name == "_restore" and module == __name__ else super().find_class(module, name)


def _restore(payload: Payload, resolve: Resolve | None, *description: Any) -> Any:
    """Rebuild one thing that the pickler has left out.

    The pickle has only the description. `_PayloadUnpickler` adds the other arguments.
    """
    match description:
        case "tensor", index, dtype, shape, trainable, attributes:
            tensor = _tensors().filled(payload.buffers[index], dtype, shape)
            vars(tensor).update(attributes)
            return tensor.requires_grad_() if trainable else tensor
        case "array", index, dtype, shape:
            import numpy

            return numpy.frombuffer(payload.buffers[index], dtype).reshape(shape).copy()
        case "ref", index:
            return payload.refs[index]
        case "placeholder", placeholder if resolve is not None:
            return resolve(placeholder)
    raise pickle.UnpicklingError(f"only a rank can read {description}")


@functools.cache
def _tensors() -> Any:
    """Torch is imported only when a tensor travels."""
    from raypar.ipc import tensors

    return tensors


def _same(value: Any) -> Any:
    return value
