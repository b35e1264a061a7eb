"""Pickling for calls and results: only a tensor's own bytes travel, and arrays arrive writable and on the CPU."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle
from ray.actor import ActorHandle

from raypar.rpc import simple
from raypar.rpc.segment_pool import INLINE_BYTES, Parcel, Shared

_BY_RAY = (ray.ObjectRef, ActorHandle)

Substitute = Callable[[Any], tuple[str, Any] | None]
Resolve = Callable[[str, Any], Any]


def encode(value: Any, substitute: Substitute | None = None) -> Parcel | bytes:
    """Pickle `value`. A parcel shares its arrays' memory. `substitute` may swap an object for a (kind, key).

    What is small and simple comes out as plain bytes.
    """
    try:
        if len(data := simple.encode(value)) <= INLINE_BYTES:
            return data
        if type(value) in simple.ATOMS:
            return Parcel(data, (), ())
    except simple.NotSimple:
        pass
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.substitute, pickler.buffers, pickler.refs = substitute, [], []
    pickler.dump(value)
    return Parcel(file.getvalue(), pickler.buffers, pickler.refs)


def borrow(parcel: Any) -> Any:
    """A result that is one tensor in shared memory, without a copy, for joining at once. Anything else as `decode`."""
    if isinstance(parcel, Shared) and len(parcel.spans) == 2:
        parcel = parcel.open()
        unpickler = _Unpickler(io.BytesIO(parcel.data))
        unpickler.stand_in = lambda *description: _Described(description)
        with contextlib.suppress(Exception):  # Whatever holds the tensor cannot be built on a description.
            found = unpickler.load() if len(parcel.data) < 256 else None
            if type(found) is _Described and found[0] == "tensor" and not any(found[4:]) and all(found[3]):
                return simple.memory().view_of(parcel.buffers[0], *found[2:4])
    return decode(parcel)


class _Described(tuple[Any, ...]):
    pass


def decode(parcel: Any, resolve: Resolve | None = None) -> Any:
    """Unpickle a parcel in any of its forms."""
    if type(parcel) is bytes:
        return simple.decode(parcel)
    if parcel is None:
        return None
    if isinstance(parcel, ray.ObjectRef):
        parcel = ray.get(parcel)
    data, buffers, refs = parcel.open() if isinstance(parcel, Shared) else parcel
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.stand_in = functools.partial(_restore, buffers, refs, resolve)
    return unpickler.load()


class Packed:
    """A result for Ray's object store: `ray.get` of it gives the value itself."""

    def __init__(self, parcel: Any) -> None:
        self.parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (self.parcel,)


def fetch(value: Any) -> Any:
    """The value behind an object ref, writable if it is an array. Anything else is returned as it is."""
    return decode(encode(ray.get(value))) if isinstance(value, ray.ObjectRef) else value


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Puts a stand-in where an array, a Ray reference or a substituted object was."""

    substitute: Substitute | None
    buffers: list[pickle.PickleBuffer]
    refs: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if obj is _stand_in:
            return NotImplemented
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj, torch)
        if numpy and type(obj) is numpy.ndarray and not obj.dtype.hasobject and obj.nbytes:
            self.buffers.append(pickle.PickleBuffer(numpy.ascontiguousarray(obj).reshape(-1).view(numpy.uint8)))
            return _stand_in, ("array", len(self.buffers) - 1, obj.dtype, obj.shape)
        if isinstance(obj, _BY_RAY):
            self.refs.append(obj)
            return _stand_in, ("ref", len(self.refs) - 1)
        if self.substitute and (key := self.substitute(obj)):
            return _stand_in, key
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            if type(tensor).__name__ == "DTensor":
                raise TypeError("a DTensor belongs to its ranks; send its .full_tensor() or .to_local()")
            if type(tensor).__name__ == "AsyncCollectiveTensor":
                return _same, (tensor.wait(),)
            return NotImplemented  # A Parameter's own reduction comes back here with its data.
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented if tensor.is_cpu else (_same, (tensor.detach().cpu(),))
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("a tensor's memory has been freed, as FSDP does between passes")
        memory = simple.memory()
        plain = memory.is_dense(tensor)
        self.buffers.append(pickle.PickleBuffer(memory.memory_of(tensor if plain else memory.flat_bytes(tensor.cpu()))))
        form = str(tensor.dtype)[len("torch.") :], tuple(tensor.shape), tensor.requires_grad and tensor.is_leaf
        return _stand_in, ("tensor", len(self.buffers) - 1, *form, vars(tensor))


class _Unpickler(pickle.Unpickler):
    stand_in: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.stand_in if name == "_stand_in" and module == __name__ else super().find_class(module, name)


def _restore(buffers: Any, refs: Any, resolve: Resolve | None, kind: str, key: Any, *form: Any) -> Any:
    """Arrays are always copied: the buffers are read-only, and their memory is used again."""
    if kind == "tensor":
        dtype, shape, trainable, attributes = form
        tensor = simple.memory().filled(buffers[key], dtype, shape)
        if attributes:
            vars(tensor).update(attributes)
        return tensor.requires_grad_() if trainable else tensor
    if kind == "array":
        import numpy

        return numpy.frombuffer(buffers[key], form[0]).reshape(form[1]).copy()
    return refs[key] if kind == "ref" or resolve is None else resolve(kind, key)


def _same(value: Any) -> Any:
    return value


def _stand_in(*description: Any) -> Any:
    raise pickle.UnpicklingError("only raypar's decode() can read this")
