"""Pickling state. Tensors' memory is kept apart, so that it is copied once, and what outlives a restore goes by name."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Container, Hashable, Mapping
from types import CellType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch
from ray import cloudpickle
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from raypar.data import loaders
from raypar.errors import UsageError
from raypar.ipc import tensors
from raypar.nn.inference.engine import Answer, Engine
from raypar.nn.weights.saver import EarlierSaving, Saving
from raypar.patches.torch_internals import DisableTorchFunction, local_part
from raypar.rank.partial_tensor import Part
from raypar.rank.state import current
from raypar.rows.columns import is_a
from raypar.rpc.functions import ATOMS
from raypar.worker.state import kinds, numpy_views

WHY_NO_GENERATOR = (
    "it is a generator, whose position cannot be stored. An iterator of a DataLoader's or of a list's can"
)


class StoredTensor(NamedTuple):
    """A tensor, as a view of one of a snapshot's storages."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    on_device: bool


class PickleScope(NamedTuple):
    """What a pickle refers to, and does not hold. Objects are known by their ids."""

    names: Mapping[int, Hashable]
    tensors: Mapping[torch.UntypedStorage, Tensor] = {}  # Those with names, by their storages.
    objects: Mapping[int, Any] = {}  # All that the state holds, in case a dict is keyed by their ids.
    cut_anew: Container[int] = ()  # Parameters and optimizers whose tensors are stored as shards.


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a view of a storage, and no more."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_ordinary and not (tensor.is_meta or tensor.is_quantized)


def has_ordinary_gradient(tensor: Tensor) -> bool:
    """Whether it has one in its own form, if perhaps of a wider type."""
    grad = tensor.grad if tensor.is_leaf else None
    forms = [(tensor.layout, getattr(tensor, "placements", None)) for tensor in (tensor, grad) if tensor is not None]
    return len(forms) == 2 and forms[0] == forms[1]


def is_importable(value: Any) -> bool:
    """Whether it is a function that its module has under its name."""
    if not isinstance(value, FunctionType):
        return False
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


class StorageCollector:
    """Collects the storages of all that it pickles. Tensors that share one do so again when they are read."""

    def __init__(self) -> None:
        self.storages: dict[torch.UntypedStorage, int] = {}  # Torch has one such object for each storage.

    def add(self, tensor: Tensor) -> StoredTensor:
        with DisableTorchFunction():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        index = self.storages.setdefault(tensor.untyped_storage(), len(self.storages))
        offset = int(tensor.storage_offset())
        return StoredTensor(index, tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), not tensor.is_cpu)


class StorageReader:
    """Turns stored tensors back into real ones."""

    def __init__(self, bytes_of: Callable[[int], Any], device: torch.device) -> None:
        """`bytes_of` gives a storage's, as a read-only array."""
        self._bytes_of = bytes_of
        self._device = device
        self._copies: dict[int, Tensor] = {}

    def view(self, stored: StoredTensor) -> Tensor:
        """Return a read-only tensor on the snapshot's own memory."""
        return _view(self._raw(stored.storage), *stored[1:5])

    def copy(self, stored: StoredTensor) -> Tensor:
        """Return a tensor of its own, on its device. Those that shared a storage share one again."""
        if stored.storage not in self._copies:
            raw = self._raw(stored.storage)
            copy = raw.to(self._device) if stored.on_device else tensors.empty(raw.shape, raw.dtype).copy_(raw)
            self._copies[stored.storage] = copy
        return _view(self._copies[stored.storage], *stored[1:5])

    def _raw(self, storage: int) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(self._bytes_of(storage))


class StatePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles a stateful object's contents. Several values may be dumped in turn, and then share what they have in common."""

    def __init__(self, writer: StorageCollector, scope: PickleScope) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.reached: dict[int, Any] = {}  # The objects that it has referred to by name.
        # It has "groups" or "optimizer" if the pickle holds one, and "shards" if anything else of `raypar.nn`'s.
        self.depends_on: set[str] = set()
        self.shapes: list[tuple[int, ...]] = []  # Of the tensors and arrays whose values it has stored.
        self._writer = writer
        self._scope = scope
        self._templates: set[FunctionType] = set()

    def stored(self) -> StoredTensor:
        """Return the pickle as one more stored tensor, since it may hold a dataset."""
        return self._writer.add(torch.frombuffer(self._file.getbuffer(), dtype=torch.uint8))

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in ATOMS:
            return _IdOf(self._scope.objects[obj]) if type(obj) is int and obj in self._scope.objects else None
        if (name := self._scope.names.get(id(obj))) is None:
            return None
        self.reached[id(obj)] = obj
        if isinstance(obj, ProcessGroup):
            self.depends_on.add("groups")
        return name, type(obj) if type(obj) in _MAY_BE_MADE_EMPTY else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) or obj is _call_reader:
            return super().reducer_override(obj)
        if type(obj).__module__.startswith("raypar.nn.") and not isinstance(obj, Saving | Engine | Answer):
            self.depends_on.add("shards")
        if isinstance(obj, nn.parallel.DistributedDataParallel) or hasattr(type(obj), "_get_fsdp_state"):
            raise UsageError("DDP and FSDP cannot be stored. Apply them in the constructor")
        match obj:
            case kinds.TensorValues():
                return self._tensor(obj.tensor, "view")
            case Tensor():
                return self._tensor(obj, "copy")
            case Optimizer() if kinds.kind_of(obj) is kinds.OPTIMIZER:
                self.depends_on.add("optimizer")
                # Its own pickle leaves out its hooks, and what a scheduler has added.
                attributes = vars(obj) | (
                    {"state": _without_items(obj.state)} if id(obj) in self._scope.cut_anew else {}
                )
                return _empty_optimizer, (type(obj),), attributes, None, None, kinds.OBJECT.write
            case FunctionType() if obj.__closure__ and obj not in self._templates and not is_importable(obj):
                return self._closure(obj)
            case GeneratorType():
                raise UsageError(WHY_NO_GENERATOR)
            case CellType():
                return _cell, (), kinds.CELL.read(obj), None, None, kinds.CELL.write
            case weakref.ref():
                return (weakref.ref, (target,)) if (target := obj()) is not None else (_dead_reference, ())
            case Saving():
                return EarlierSaving, (obj._folder, obj._save.name)
            case Engine():
                return self._started_later(obj, _start_engine, kinds.ENGINE.read(obj))
        if numpy_views.is_ordinary(obj):
            self.shapes.append(obj.shape)
            return self._anchors.reduced(obj)
        if kinds.kind_of(obj) is kinds.LOADER_ITERATOR:
            return self._started_later(obj, loaders.resume, loaders.start_of(obj))
        if kinds.kind_of(obj) is kinds.SAMPLER:
            return object.__new__, (type(obj),), (vars(obj) | {"_pass": None}, obj._place()), None, None, _start_sampler
        if kinds.has_state_dict(type(obj)) and type(obj).__module__.startswith("torch.amp"):  # It refuses in mid-step.
            return object.__new__, (type(obj),), vars(obj), None, None, kinds.OBJECT.write
        return super().reducer_override(obj)

    def _tensor(self, tensor: Any, how: str) -> Any:
        """Reduce a tensor to its place among the storages. It comes back as a "view" of the snapshot, or as a "copy"."""
        wrap = kinds.TensorValues if how == "view" else lambda value: value
        if isinstance(tensor, Part):
            return Part.of, (wrap(tensor.plain()), tensor.axis)
        contents = kinds.TENSOR.read(tensor) | {kinds.VALUES: None}
        rest = (contents, None, None, kinds.TENSOR.write) if how == "copy" else ()
        if is_a(tensor, "torch.distributed.tensor", "DTensor"):
            self.depends_on.add("groups")
            local = wrap(tensor._local_tensor.detach())
            return (
                _dtensor,
                (local, kinds.attributes_of(tensor)["<mesh>"], tensor.placements, tensor.shape, tensor.stride()),
                *rest,
            )
        if not is_plain(tensor):
            return NotImplemented if how == "copy" else (_same, (tensor.detach(),))
        stored = self._writer.add(tensor)
        self.shapes.append(stored.shape)
        base = self._base_of(tensor.untyped_storage()) if how == "copy" else None
        data = _DeferredCall(_call_reader, how, stored) if base is None else _DeferredCall(_view, base, *stored[1:5])
        return _as_class, (type(tensor) if how == "copy" else Tensor, data), *rest

    def _base_of(self, storage: torch.UntypedStorage) -> Any:
        """The tensor with a name, or the part of a numpy array, whose memory this is."""
        if storage in self._scope.tensors or storage.resizable():
            return self._scope.tensors.get(storage)
        start, size = storage.data_ptr(), storage.nbytes()
        anchor = self._anchors.around(start, start + size)
        return (
            None if anchor is None else _DeferredCall(numpy_views.tensor_in, anchor, start - anchor.ctypes.data, size)
        )

    @functools.cached_property
    def _anchors(self) -> numpy_views.Anchors:
        return numpy_views.Anchors(self._scope.objects.values(), self._scope.names)

    def _closure(self, function: Any) -> Any:
        """Reduce a closure so that it keeps its cells, which others may share, and its module's globals. cloudpickle
        would copy both.
        """
        self._templates.add(
            template := FunctionType(
                function.__code__, function.__globals__, closure=tuple(CellType(None) for _ in function.__closure__)
            )
        )
        name = function.__globals__.get("__name__", "__main__")
        is_imported = name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
        rest = {key: getattr(function, key) for key in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__")}
        arguments = function.__code__, name if is_imported else template, function.__closure__
        return _function, arguments, rest, None, None, _set_attributes

    def _started_later(self, obj: Any, start: Callable[[Any, Any], None], state: Any) -> Any:
        """Reduce an object that can be built only once what it is made of has been restored."""
        return object.__new__, (type(obj),), (start, state), None, None, _start_later


class StateUnpickler(pickle.Unpickler):
    """Reads what a `StatePickler` wrote."""

    def __init__(self, stored: StoredTensor, reader: StorageReader, resolve: Callable[[Any, type | None], Any]) -> None:
        """`resolve` is given a name, and the class of which an empty object would do in its place."""
        super().__init__(io.BytesIO(tensors.memory_of(reader.view(stored))))
        self.starts: list[Callable[[], None]] = []  # To be called once all else is restored.
        self._resolve = resolve
        self._bound: dict[str, Any] = {
            _call_reader.__name__: lambda how, stored: getattr(reader, how)(stored),
            _start_later.__name__: lambda obj, state, starts=self.starts: starts.append(
                functools.partial(state[0], obj, state[1])
            ),
        }

    def persistent_load(self, pid: Any) -> Any:
        return id(pid.value) if isinstance(pid, _IdOf) else self._resolve(*pid)

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._bound.get(name)) or super().find_class(module, name)


def empty(cls: type) -> Any:
    """Make an empty object in the place of one that the constructor has not made this time."""
    return _as_class(cls, torch.empty(0)) if issubclass(cls, Tensor) else cls()


_MAY_BE_MADE_EMPTY = dict, list, set, Tensor, nn.Parameter


class _IdOf(NamedTuple):
    value: Any


class _DeferredCall:
    """Stands for the result of a call, which is made as it is unpickled."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def _call_reader(how: str, stored: StoredTensor) -> Tensor:
    raise NotImplementedError("An `StateUnpickler` puts its own in this one's place.")


def _start_later(obj: Any, state: Any) -> None:
    raise NotImplementedError("An `StateUnpickler` puts its own in this one's place.")


def _start_engine(engine: Engine, contents: kinds.Contents) -> None:
    Engine.__init__(engine, *contents["<made of>"])
    assert kinds.ENGINE.write is not None
    kinds.ENGINE.write(engine, contents)


def _start_sampler(sampler: Any, state: Any) -> None:
    vars(sampler).update(state[0], num_replicas=current().geometry.dp, rank=current().coords.dp)
    sampler._set_place(state[1])


def _empty_optimizer(cls: type[Optimizer]) -> Optimizer:
    """A class's `step` runs no hooks until this process has made one of its objects."""
    optimizer = object.__new__(cls)
    optimizer._patch_step_function()
    return optimizer


def _without_items(table: Any) -> Any:
    return type(table)(table.default_factory) if hasattr(table, "default_factory") else {}


def _function(code: Any, home: str | FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(
        code, vars(importlib.import_module(home)) if isinstance(home, str) else home.__globals__, closure=cells
    )


def _set_attributes(obj: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)


def _cell() -> CellType:
    return CellType()


def _dead_reference() -> Any:
    return weakref.ref(set[None]())


def _same(value: Any) -> Any:
    return value


def _as_class(cls: type, data: Tensor) -> Tensor:
    return nn.Parameter(data, False) if cls is nn.Parameter else data


def _dtensor(local: Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _view(base: Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    return torch.empty(0, dtype=dtype, device=base.device).set_(
        local_part(base).untyped_storage(), offset, shape, stride
    )
