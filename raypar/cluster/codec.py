"""Pickling for calls and results: only a tensor's own bytes travel, and arrays arrive writable and on the CPU."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle
from ray.actor import ActorHandle

from raypar.cluster.protocol import Parcel

INLINE_BYTES = 64 * 1024

Substitute = Callable[[Any], tuple[str, Any] | None]
Resolve = Callable[[str, Any], Any]


def encode(value: Any, substitute: Substitute | None = None) -> Parcel:
    """Pickle `value`. The parcel shares its arrays' memory. `substitute` may swap an object for a (kind, key)."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.substitute, pickler.refs = substitute, []
    pickler.dump(value)
    return Parcel(file.getvalue(), buffers, pickler.refs)


def freeze(parcel: Parcel) -> Any:
    """Cut a parcel loose from the caller's arrays: by a copy if it is small, else into the object store, once."""
    if len(parcel.data) + sum(each.raw().nbytes for each in parcel.buffers) > INLINE_BYTES:
        return ray.put(parcel)
    return parcel._replace(buffers=[bytes(each.raw()) for each in parcel.buffers])


def decode(parcel: Any, resolve: Resolve | None = None) -> Any:
    if isinstance(parcel, ray.ObjectRef):
        parcel = ray.get(parcel)
    unpickler = _Unpickler(io.BytesIO(parcel.data), buffers=parcel.buffers)
    unpickler.stand_in = lambda kind, key: parcel.refs[key] if kind == "ref" or resolve is None else resolve(kind, key)
    return unpickler.load()


def fetch(value: Any) -> Any:
    """The value behind an object ref, writable if it is an array. Anything else is returned as it is."""
    return decode(encode(ray.get(value))) if isinstance(value, ray.ObjectRef) else value


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    substitute: Substitute | None
    refs: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ray.ObjectRef | ActorHandle):
            self.refs.append(obj)
            return _stand_in, ("ref", len(self.refs) - 1)
        if self.substitute and (key := self.substitute(obj)):
            return _stand_in, key
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and type(obj) is numpy.ndarray and not obj.dtype.hasobject and obj.nbytes:
            flat = numpy.ascontiguousarray(obj).reshape(-1).view(numpy.uint8)
            return _array, (pickle.PickleBuffer(flat), obj.dtype, obj.shape)
        if torch and isinstance(obj, torch.Tensor):
            return _reduce_tensor(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    stand_in: Resolve

    def find_class(self, module: str, name: str) -> Any:
        return self.stand_in if (module, name) == (__name__, "_stand_in") else super().find_class(module, name)


def _reduce_tensor(tensor: Any) -> Any:
    import torch

    from raypar.comm.memory import flat_bytes, memory_of

    if type(tensor).__name__ == "DTensor":
        raise TypeError("a DTensor belongs to its ranks; send its .full_tensor() or .to_local()")
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return _same, (tensor.wait(),)
    if type(tensor) is not torch.Tensor or tensor.is_meta:
        return NotImplemented  # A Parameter's own reduction comes back here with its data.
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return NotImplemented if tensor.is_cpu else (_same, (tensor.detach().cpu(),))
    data = pickle.PickleBuffer(memory_of(flat_bytes(tensor.detach().cpu())))
    trainable = tensor.requires_grad and tensor.is_leaf
    return _tensor, (data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), trainable, vars(tensor))


def _tensor(data: Any, dtype: str, shape: tuple[int, ...], trainable: bool, attributes: dict[str, Any]) -> Any:
    import torch

    from raypar.comm.memory import flat_bytes, memory_of

    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    memory_of(flat_bytes(tensor))[:] = memoryview(data).cast("B")
    vars(tensor).update(attributes)
    return tensor.requires_grad_() if trainable else tensor


def _array(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _same(value: Any) -> Any:
    return value


def _stand_in(kind: str, key: Any) -> Any:
    raise pickle.UnpicklingError("only raypar's decode() can read this")
