"""How each kind of Python object shows what it holds, and takes that back.

An object's *contents* are a dict of slots, one level deep. Slots that are no attribute have names in angle brackets.
"""

from __future__ import annotations

import array
import contextlib
import copyreg
import enum
import functools
import inspect
import itertools
import pathlib
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from raypar.data import loaders
from raypar.data.distributed_sampler import Sampler
from raypar.nn.inference.engine import Engine
from raypar.nn.training.pipeline import Pipeline
from raypar.nn.training.wide_gradients import set_gradient
from raypar.nn.weights.saver import Saving
from raypar.nn.weights.state import holder_of_state
from raypar.patches.torch_internals import (
    MultiProcessingDataLoaderIter,
    SingleProcessDataLoaderIter,
    WrappedHook,
    mesh_of,
)
from raypar.rank.state import current
from raypar.rows.columns import is_a
from raypar.util.sources import Origin, origin_of

Contents = dict[Hashable, Any]

ITEMS, VALUES, GRAD, STATE, STATE_DICT = "<items>", "<values>", "<grad>", "<state>", "<state_dict>"
HOOKS, HOOK_IDS, TRAINING, DRAWS, NUMBER = "<hooks>", "<hook ids>", "<training>", "<draws>", "<number>"
REQUESTS = "<requests>"
# These are stored, but say nothing of whether two states are the same.
UNDIGESTED = frozenset((HOOK_IDS, TRAINING, NUMBER, REQUESTS))
TABLES = "_modules", "_parameters", "_buffers"
HOOK_TABLES = tuple(name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict))

_MODULES_OWN = frozenset((*TABLES, *HOOK_TABLES, "training", "_non_persistent_buffers_set", "_is_full_backward_hook"))
# What libraries note on a module for this process alone.
_NOTES = "__composable", "_dynamo"
_LOCAL_HOOKS = "raypar.rank.ddp_reset", "raypar.nn.models.fsdp_hooks", "torch.distributed."
# Objects of these packages are made once, and calls do not change them.
_CONSTANT = (
    *("datasets.", "logging.", "pyarrow.", "ray.", "raypar.", "re.", "sentencepiece.", "tiktoken.", "tokenizers."),
    *("torch._dynamo.", "torch._C._distributed_c10d.", "torch.distributed."),
)
# Objects of these are made of attributes alone, as a user's are.
_OPEN = (
    *("argparse.", "types.", "raypar.data.", "raypar.nn.inference.engine.", "raypar.serve.openai.model_worker."),
    *("torch.amp.", "torch.cpu.amp.", "torch.cuda.amp.", "torch.optim.", "torch.utils.data."),
)
_SYMBOLS = enum.Enum, pathlib.PurePath, range, slice, np.dtype, torch.device, torch.dtype, torch.layout, torch.Size
_NAMED = type, ModuleType, BuiltinFunctionType
_FORM = "<shape>", "<dtype>", "<device>", "<requires_grad>"
_dtype_name = functools.cache(str)


@dataclass(frozen=True, eq=False)
class ObjectKind:
    """How the objects of some classes are read and written."""

    name: str
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], None] | None = None  # None if the object itself never changes.
    has_identity: bool = True  # If the constructor has made it, a restore keeps it, and does not make a copy.
    is_inner: bool = False  # What it holds is a library's affair. See `object_graph.Section`.

    def __reduce__(self) -> str:
        return self.name


def kind_of(value: Any) -> ObjectKind:
    """Return the kind of any Python value."""
    kind = _kind_of_class(type(value))  # type: ignore[arg-type]
    if kind is ARRAY and value.dtype.hasobject:
        return REDUCED
    if kind is ARRAY and not value.flags.writeable:
        return LEAF
    return OBJECT if kind is OPTIMIZER and "state" not in vars(value) else kind  # That one wraps an optimizer.


def is_open(cls: type) -> bool:
    """Whether its objects are sure to be no more than their attributes. A library's may stand for a file or a thread."""
    return f"{cls.__module__}.".startswith(_OPEN) or _origin_of(cls) is Origin.USER


def has_state_dict(cls: type) -> bool:
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


def hidden_state_of(value: Any) -> object:
    """Something that changes with the part of this object that cannot be stored. For most that is None."""
    if isinstance(value, GeneratorType):
        return inspect.getgeneratorstate(value)
    if isinstance(value, nn.Module):
        return type(value)  # FSDP, parametrizations and lazy modules change it.
    if isinstance(value, Optimizer):
        return len(value.param_groups) if _shares_out(value) else None
    if isinstance(value, Tensor):
        return [key for table in hook_tables_of(value) for key, hook in table.items() if not _is_raypars(hook)] or None
    return len(value.get_added_tokens_decoder()) if is_a(value, "tokenizers", "Tokenizer") else None


def slots_of(optimizer: Optimizer) -> Any:
    """Return an optimizer's `state`, by parameter."""
    return (holder_of_state(optimizer) or optimizer).state


def hook_tables_of(tensor: Tensor) -> list[dict[int, Any]]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def drop_stray_slots(optimizer: Optimizer) -> None:
    """Remove an optimizer's state for the parameters that are no longer in its groups."""
    holder = holder_of_state(optimizer) or optimizer
    trained = {parameter for group in holder.param_groups for parameter in group["params"]}
    for parameter in [tensor for tensor in holder.state if isinstance(tensor, Tensor) and tensor not in trained]:
        del holder.state[parameter]


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of torch's, numpy's or Python's."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


@functools.lru_cache(maxsize=4096)
def _kind_of_class(cls: type) -> ObjectKind:
    """Choose a kind by a class's bases, its package, and how it pickles."""
    if issubclass(cls, (*_SYMBOLS, *_NAMED, Saving)):
        return SYMBOL
    if issubclass(cls, random.SystemRandom | np.memmap | GeneratorType | weakref.ref):
        return LEAF
    if kind := next((kind for base, kind in _BY_BASE if issubclass(cls, base)), None):
        return kind
    if f"{cls.__module__}.".startswith(_CONSTANT) and not is_open(cls):
        return LEAF
    if has_state_dict(cls):
        is_torchs = getattr(cls.state_dict, "__module__", "").startswith(("torch.", "raypar."))  # type: ignore[attr-defined]
        return BY_STATE_DICT if not is_open(cls) else OBJECT if is_torchs else OBJECT_AND_STATE_DICT
    is_python = all(base.__flags__ & (1 << 9) for base in cls.__mro__[:-1]) and cls.__new__ is object.__new__
    pickles_itself = any(
        getattr(cls, name) is not getattr(object, name) for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    return OBJECT if (is_python and not pickles_itself) or cls.__name__ == "SimpleNamespace" else REDUCED


def _origin_of(cls: type) -> Origin:
    """Return whose code a class is. One of the caller's script has no file here."""
    top = cls.__module__.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    return (
        Origin.PYTHON
        if top in sys.stdlib_module_names
        else origin_of(file)
        if file and top != "__main__"
        else Origin.USER
    )


def _read_object(value: Any) -> Contents:
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _write_object(value: Any, contents: Contents) -> None:
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    for name in slots:
        if name in contents:
            object.__setattr__(value, name, contents[name])
        elif hasattr(value, name):
            object.__delattr__(value, name)
    if hasattr(value, "__dict__"):
        _refill(vars(value), {key: value for key, value in contents.items() if key not in (*slots, ITEMS, STATE_DICT)})


def _read_with_state_dict(value: Any) -> Contents:
    """Return an object's attributes and its `state_dict()`, unless it holds a model, whose tensors that would only repeat."""
    contents = _read_object(value)
    holds_model = any(isinstance(value, nn.Module | Optimizer) for value in contents.values())
    return contents if holds_model else contents | {STATE_DICT: value.state_dict()}


def _read_container(value: Any) -> Contents:
    items = dict(value) if isinstance(value, dict) else set(value) if isinstance(value, set) else list(value)
    return {ITEMS: items} | ({} if getattr(value, "__dict__", value) is value else vars(value))


def _write_container(value: Any, contents: Contents) -> None:
    if getattr(value, "__dict__", value) is not value:
        _write_object(value, contents)
    if isinstance(value, dict):
        _refill(value, contents[ITEMS])
    elif isinstance(value, set):
        value.clear()
        value.update(contents[ITEMS])
    else:
        value.clear() if isinstance(value, deque) else value.__delitem__(slice(None))
        value.extend(contents[ITEMS])


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    for key, value in items.items():
        table[key] = value


def _read_module(module: nn.Module) -> Contents:
    """Return a module's children, tensors, attributes and hooks.

    DDP's attributes describe its buckets in this process, and are left out.
    """
    own = vars(module)
    contents: Contents = {TRAINING: module.training}
    for table in TABLES:
        for name, value in own[table].items():
            contents[table, name] = value
    if not isinstance(module, DistributedDataParallel):
        for name in itertools.filterfalse(_MODULES_OWN.__contains__, own):
            if not name.startswith(_NOTES):
                contents[name] = own[name]
    if module._non_persistent_buffers_set:
        contents["<not persistent>"] = tuple(sorted(module._non_persistent_buffers_set))
    hooks = {(table, key): hook for table in filter(own.get, HOOK_TABLES) for key, hook in own[table].items()}
    local = hooks and _local_ids(module)
    if hooks := {place: hook for place, hook in hooks.items() if place[1] not in local}:
        contents |= {HOOK_IDS: (*hooks, module._is_full_backward_hook), HOOKS: tuple(hooks.values())}
    return contents


def _write_module(module: nn.Module, contents: Contents) -> None:
    """Make a module hold these contents, and keep the hooks and notes that belong to this process."""
    own = vars(module)
    if not own:
        nn.Module.__init__(module)
    *ids, own["_is_full_backward_hook"] = contents.get(HOOK_IDS, [None])
    tables: dict[str, list[tuple[Any, Any]]] = {table: [] for table in (*TABLES, *HOOK_TABLES)}
    for key, value in (contents | dict(zip(ids, contents.get(HOOKS, ()), strict=True))).items():
        if isinstance(key, tuple):
            tables[key[0]].append((key[1], value))
    local = _local_ids(module)
    for table, items in tables.items():
        for at, item in enumerate(own[table].items() if table in HOOK_TABLES else ()):
            if item[0] in local:
                items.insert(at, item)
        _refill(own[table], dict(items))
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for _, key in ids)])
    own.update(training=contents[TRAINING], _non_persistent_buffers_set=set(contents.get("<not persistent>", ())))
    if not isinstance(module, DistributedDataParallel):
        kept = {name: value for name, value in own.items() if name in _MODULES_OWN or name.startswith(_NOTES)}
        _refill(own, kept | {key: value for key, value in contents.items() if isinstance(key, str) and key[0] != "<"})


def _local_ids(module: nn.Module) -> set[int]:
    """Return the ids of this process's hooks. torch keeps a hook's options in other tables, under the same id."""
    return {key for table in HOOK_TABLES for key, hook in vars(module)[table].items() if _is_local(hook)}


def _is_local(hook: Any) -> bool:
    """Whether it belongs to this process. FSDP adds some at its first pass, and raypar one after a failure."""
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_LOCAL_HOOKS)


def _is_raypars(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("raypar.")


def form_of(tensor: Tensor) -> tuple[tuple[int, ...], str, str, bool]:
    """The values of the slots in `_FORM`."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return tuple(tensor.shape), _dtype_name(tensor.dtype), device, tensor.requires_grad and tensor.is_leaf


def attributes_of(tensor: Tensor) -> Contents:
    """Return the attributes that the program has set on a tensor, or a DTensor's mesh."""
    if type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh"):
        return {"<mesh>": mesh_of(tensor)}
    attributes = tensor.__dict__
    return {name: value for name, value in attributes.items() if name[0] != "_"} if attributes else {}


def _read_tensor(tensor: Tensor) -> Contents:
    contents: Contents = dict(zip(_FORM, form_of(tensor), strict=True))
    return (
        contents | {GRAD: tensor.grad if tensor.is_leaf else None, VALUES: TensorValues(tensor)} | attributes_of(tensor)
    )


def _write_tensor(tensor: Tensor, contents: Contents) -> None:
    """Give a tensor its stored form, values and gradient, in place if the form is the same."""
    form = tuple(contents[key] for key in _FORM[:3])
    if tensor.is_leaf:
        tensor.grad = None
    if form != form_of(tensor)[:3]:
        device = current().device if form[2] == "cuda" else form[2]
        tensor.requires_grad = False
        tensor.data = torch.empty(form[0], dtype=getattr(torch, form[1].removeprefix("torch.")), device=device)
    if tensor.is_leaf and tensor.requires_grad != contents["<requires_grad>"]:
        tensor.requires_grad = contents["<requires_grad>"]
    saved = contents.get(VALUES)
    # One that has not changed may be a file's, which is mapped for reading only.
    if isinstance(saved, Tensor) and not tensor.is_meta and not _has_values(tensor, saved):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(saved)
    if contents[GRAD] is not None:
        set_gradient(tensor, contents[GRAD])
    vars(tensor).update({key: value for key, value in contents.items() if isinstance(key, str) and key[0] != "<"})


def _has_values(tensor: Tensor, saved: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and (not tensor.is_floating_point() or 0 in tensor.stride()) and tensor.equal(saved)


class TensorValues:
    """A tensor's elements. They come back as a read-only view of the snapshot, on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _shares_out(optimizer: Optimizer) -> bool:
    """Whether an optimizer's state is shared among the replicas, as with `nn.optimizer` and ZeRO."""
    return hasattr(optimizer, "_slicings") or holder_of_state(optimizer) is not optimizer


def _read_optimizer(optimizer: Optimizer) -> Contents:
    """Return an optimizer's attributes and state. The attributes of one that shares its state out follow from the layout."""
    own: dict[Any, Any] = {"param_groups": optimizer.param_groups} if _shares_out(optimizer) else dict(vars(optimizer))
    own.pop("state", None)
    return own | {"<model>": getattr(optimizer, "_model", None), STATE: dict(slots_of(optimizer))}


def _write_optimizer(optimizer: Optimizer, contents: Contents) -> None:
    kept = vars(optimizer) if _shares_out(optimizer) else {"state": optimizer.state}
    _refill(vars(optimizer), kept | {key: value for key, value in contents.items() if str(key)[0] != "<"})
    if STATE in contents:
        _refill(slots_of(optimizer), contents[STATE])


def _read_draws(generator: Any) -> Contents:
    if isinstance(generator, np.random.Generator):
        return {DRAWS: generator.bit_generator.state}
    if isinstance(generator, torch.Generator):
        return {DRAWS: generator.get_state().numpy().tobytes()}
    return {DRAWS: generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)}


def _write_draws(generator: Any, contents: Contents) -> None:
    state = contents[DRAWS]
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)


def _read_function(function: Any) -> Contents:
    """Return a function's closure and defaults if it is the user's, also where a library's decorator has wrapped it."""
    code = function.__code__
    contents: Contents = {"<code>": (code.co_name, code.co_firstlineno), "<wrapped>": vars(function).get("__wrapped__")}
    if origin_of(code.co_filename) is Origin.USER:
        contents |= zip(code.co_freevars, function.__closure__ or (), strict=True)
        contents |= {"<defaults>": (function.__defaults__, function.__kwdefaults__)}
    return contents


def _read_partial(call: Any) -> Contents:
    return {} if _is_raypars(call.func) else {"func": call.func, "args": call.args, "keywords": call.keywords}


def _write_partial(call: Any, contents: Contents) -> None:
    if contents:
        call.__setstate__((contents["func"], contents["args"], contents["keywords"], vars(call)))


def _read_cell(cell: CellType) -> Contents:
    with contextlib.suppress(ValueError):  # It is empty.
        return {"cell_contents": cell.cell_contents}
    return {}


def _write_cell(cell: CellType, contents: Contents) -> None:
    for value in contents.values():
        cell.cell_contents = value


def _read_reduced(value: Any) -> Contents:
    """The parts that pickle would take. One that has none is found when it is pickled."""
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        return {}
    items = (list(part or ()) for part in parts[3:5])
    return {"<name>": parts} if isinstance(parts, str) else {"<parts>": (*parts[1:3], *items)}


def _read_engine(engine: Engine) -> Contents:
    """Return an engine's arguments and requests. Its cache is left out, so unfinished requests are read again."""
    if not vars(engine):  # It is yet to be started.
        return {}
    tokens = [tuple(request.tokens) for request in engine._requests.values()]
    return {
        "<made of>": engine._arguments,
        "<tokens>": tokens,
        REQUESTS: dict(engine._requests),
        NUMBER: engine._next_id,
    }


def _write_engine(engine: Engine, contents: Contents) -> None:
    engine._requests, engine._next_id = contents[REQUESTS], contents[NUMBER]
    engine._is_stale = engine._has_new_requests = True


def _read_symbol(value: Any) -> Contents:
    return {"<name>": getattr(value, "__name__", "") if isinstance(value, (*_NAMED, Saving)) else repr(value)}


LEAF = ObjectKind("LEAF", lambda value: {})  # It stays as the constructor has made it.
SYMBOL = ObjectKind("SYMBOL", _read_symbol, has_identity=False)
REDUCED = ObjectKind("REDUCED", _read_reduced, has_identity=False)
TUPLE = ObjectKind("TUPLE", lambda value: {}, has_identity=False)
CONTAINER = ObjectKind("CONTAINER", _read_container, _write_container)
OBJECT = ObjectKind("OBJECT", _read_object, _write_object)
INNER_OBJECT = ObjectKind("INNER_OBJECT", _read_object, _write_object, is_inner=True)
OBJECT_AND_STATE_DICT = ObjectKind("OBJECT_AND_STATE_DICT", _read_with_state_dict, _write_object)
BY_STATE_DICT = ObjectKind(
    "BY_STATE_DICT", lambda holder: {STATE_DICT: holder.state_dict()}, lambda holder, contents: None
)
MODULE = ObjectKind("MODULE", _read_module, _write_module)
OPTIMIZER = ObjectKind("OPTIMIZER", _read_optimizer, _write_optimizer)
OPTIMIZER_SETTINGS = ObjectKind("OPTIMIZER_SETTINGS", lambda optimizer: {"param_groups": optimizer.param_groups})
TENSOR = ObjectKind("TENSOR", _read_tensor, _write_tensor)
ARRAY = ObjectKind(
    "ARRAY", lambda array: {VALUES: array.copy()}, lambda array, contents: np.copyto(array, contents[VALUES])
)
RANDOM = ObjectKind("RANDOM", _read_draws, _write_draws)
FUNCTION = ObjectKind("FUNCTION", _read_function)
METHOD = ObjectKind(
    "METHOD", lambda method: {"__self__": method.__self__, "__func__": method.__func__}, has_identity=False
)
PARTIAL = ObjectKind("PARTIAL", _read_partial, _write_partial)
CELL = ObjectKind("CELL", _read_cell, _write_cell)
WRAPPED_HOOK = ObjectKind("WRAPPED_HOOK", lambda wrapper: {"hook": wrapper.hook}, has_identity=False)
HANDLE = ObjectKind(
    "HANDLE", lambda handle: {NUMBER: handle.id}, lambda handle, contents: setattr(handle, "id", contents[NUMBER])
)
PIPELINE = ObjectKind("PIPELINE", lambda pipeline: {"model": pipeline.model, "_loss": pipeline._loss})
ENGINE = ObjectKind("ENGINE", _read_engine, _write_engine, is_inner=True)
SAMPLER = ObjectKind(
    "SAMPLER",
    lambda sampler: {"<place>": sampler._place()},
    lambda sampler, contents: sampler._set_place(contents["<place>"]),
    is_inner=True,
)
LOADER_ITERATOR = ObjectKind("LOADER_ITERATOR", lambda iterator: loaders.describe(iterator), has_identity=False)

_BY_BASE: tuple[tuple[Any, ObjectKind], ...] = (
    (Tensor, TENSOR),
    (nn.Module, MODULE),
    (Optimizer, OPTIMIZER),
    (dict | list | set | deque | bytearray | array.array, CONTAINER),
    (tuple | frozenset, TUPLE),
    (np.ndarray, ARRAY),
    ((torch.Generator, random.Random, np.random.Generator, np.random.RandomState), RANDOM),
    (FunctionType, FUNCTION),
    (MethodType, METHOD),
    (functools.partial, PARTIAL),
    (CellType, CELL),
    (WrappedHook, WRAPPED_HOOK),
    (RemovableHandle, HANDLE),
    (Pipeline, PIPELINE),
    (Engine, ENGINE),
    (Sampler, SAMPLER),
    (SingleProcessDataLoaderIter | MultiProcessingDataLoaderIter, LOADER_ITERATOR),
)

MAY_HIDE_STATE = GeneratorType, nn.Module, Optimizer, Tensor
MAY_NOT_PICKLE = LEAF, REDUCED, MODULE, OPTIMIZER, FUNCTION, BY_STATE_DICT, LOADER_ITERATOR


def is_loader(value: Any) -> bool:
    """Whether this is a DataLoader.

    A pass over it in a readonly call changes its sampler, and nothing that a later pass depends on.
    """
    return isinstance(value, DataLoader)
