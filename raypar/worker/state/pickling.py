"""Pickling state with its tensors' memory apart, so that all that is copied only once, in large pieces."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from ray import cloudpickle
from torch import Tensor

from raypar.ipc import tensors
from raypar.rank.part import Part
from raypar.rows.columns import is_a


class Stored(NamedTuple):
    """A tensor, as a view of one of a snapshot's storages."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    on_device: bool


class Borrowed:
    """A tensor that will only be copied from. It comes back as a read-only view of the snapshot, on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def local_part(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


class Writer:
    """Collects the storages of all that it pickles. Tensors that share one do so again when they are read."""

    def __init__(self) -> None:
        self.storages: dict[torch.UntypedStorage, int] = {}  # Torch has one such object for each storage.

    def dumps(self, value: Any, references: Mapping[Hashable, Any]) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self, references).dump(value)
        return file.getvalue()

    def add(self, tensor: Tensor) -> Stored:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        index = self.storages.setdefault(tensor.untyped_storage(), len(self.storages))
        offset = int(tensor.storage_offset())
        return Stored(index, tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), not tensor.is_cpu)


class Reader:
    def __init__(self, bytes_of: Callable[[int], Any], device: torch.device) -> None:
        """`bytes_of` gives a storage's, as a read-only array."""
        self._bytes_of = bytes_of
        self._device = device
        self._copies: dict[int, Tensor] = {}

    def loads(self, data: bytes, references: Mapping[Hashable, Any]) -> Any:
        return _Unpickler(data, self, references).load()

    def view(self, stored: Stored) -> Tensor:
        return _as_stored(self._raw(stored.storage), stored)

    def copy(self, stored: Stored) -> Tensor:
        if stored.storage not in self._copies:
            raw = self._raw(stored.storage)
            copy = raw.to(self._device) if stored.on_device else tensors.empty(raw.shape, raw.dtype).copy_(raw)
            self._copies[stored.storage] = copy
        return _as_stored(self._copies[stored.storage], stored)

    def _raw(self, storage: int) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(self._bytes_of(storage))


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, writer: Writer, references: Mapping[Hashable, Any]) -> None:
        super().__init__(file, 5)
        self._writer = writer
        self._names = {id(each): name for name, each in references.items()}

    def reducer_override(self, obj: Any) -> Any:
        if obj is _resolve:
            return NotImplemented
        if id(obj) in self._names:
            return _resolve, ("reference", self._names[id(obj)])
        tensor: Any = obj.tensor if type(obj) is Borrowed else obj
        if isinstance(tensor, Part):
            return Part.of, (tensor.plain() if tensor is obj else Borrowed(tensor.plain()), tensor.axis)
        if is_a(tensor, "torch.distributed.tensor", "DTensor"):
            local = tensor._local_tensor if tensor is obj else Borrowed(tensor._local_tensor)
            return _dtensor, (local, tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())
        if type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized):
            how = "view" if tensor is not obj else "leaf" if tensor.requires_grad and tensor.is_leaf else "copy"
            return _resolve, (how, self._writer.add(tensor))
        return super().reducer_override(obj) if tensor is obj else (_resolve, ("value", tensor))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, reader: Reader, references: Mapping[Hashable, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = lambda how, what: _resolve(reader, references, how, what)

    def find_class(self, module: str, name: str) -> Any:
        return self._resolve if (module, name) == (__name__, "_resolve") else super().find_class(module, name)


def _resolve(reader: Reader, references: Mapping[Hashable, Any], how: str, what: Any) -> Any:
    """The pickle has only the last two arguments. `_Unpickler` adds the others."""
    match how:
        case "reference":
            return references[what]
        case "view":
            return reader.view(what)
        case "copy" | "leaf":
            return reader.copy(what).requires_grad_(how == "leaf")
    return what


def _dtensor(local: Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _as_stored(raw: Tensor, stored: Stored) -> Tensor:
    empty = torch.empty(0, dtype=stored.dtype, device=raw.device)
    return empty.set_(raw.untyped_storage(), stored.offset, stored.shape, stored.stride)
