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

from raypar.cluster.parcels import Parcel, Shared
from raypar.comm.segments import AnyBytes

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
ADOPT_BYTES = 1 << 20  # From this size on, an array stays in the private mapping that it came in.

Substitute = Callable[[Any], tuple[str, Any] | None]
Resolve = Callable[[str, Any], Any]


def encode(value: Any, substitute: Substitute | None = None) -> Parcel:
    """Pickle `value`. The parcel shares its arrays' memory. `substitute` may swap an object for a (kind, key)."""
    if type(value) in ATOMS:
        return Parcel(pickle.dumps(value, 5), (), ())
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.substitute, pickler.refs = substitute, []
    pickler.dump(value)
    return Parcel(file.getvalue(), buffers, pickler.refs)


def decode(parcel: Any, resolve: Resolve | None = None) -> Any:
    """Unpickle a parcel in any of its forms."""
    if type(parcel) is bytes:
        return pickle.loads(parcel)
    if isinstance(parcel, ray.ObjectRef):
        parcel = ray.get(parcel)
    data, buffers, refs = parcel.open() if isinstance(parcel, Shared) else parcel
    if len(data) < 4096 and b"_stand_in" not in bytes(data):
        return pickle.loads(data, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.stand_in = lambda kind, key: refs[key] if kind == "ref" or resolve is None else resolve(kind, key)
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
    plain = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    data = pickle.PickleBuffer(memory_of(tensor if plain else flat_bytes(tensor.detach().cpu())))
    trainable = tensor.requires_grad and tensor.is_leaf
    return _tensor, (data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), trainable, vars(tensor))


def _tensor(data: Any, dtype: str, shape: tuple[int, ...], trainable: bool, attributes: dict[str, Any]) -> Any:
    import torch

    from raypar.comm.memory import memory_of

    if _is_ours(data):
        tensor = torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape).detach()
    else:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        memory_of(tensor)[:] = memoryview(data).cast("B")
    vars(tensor).update(attributes)
    return tensor.requires_grad_() if trainable else tensor


def _array(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import numpy

    array = numpy.frombuffer(data, dtype).reshape(shape)
    return array if _is_ours(data) else array.copy()


def _is_ours(data: Any) -> bool:
    return type(data) is memoryview and data.nbytes >= ADOPT_BYTES and not data.readonly and type(data.obj) is AnyBytes


def _same(value: Any) -> Any:
    return value


def _stand_in(kind: str, key: Any) -> Any:
    raise pickle.UnpicklingError("only raypar's decode() can read this")
