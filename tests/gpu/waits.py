"""Finding the places where the host waits for the device."""

import contextlib
import sys
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}
READS |= {"nonzero", "bincount", "masked_select", "unique"}  # Their results' shapes depend on the values.


@contextlib.contextmanager
def host_waits(model):
    """Yields a list that gets, for each wait, the innermost file of raypar's or transformers', and raypar's functions."""
    found = []

    def note():
        frames, frame = [], sys._getframe(1)
        while frame is not None:
            frames.append((frame.f_code.co_filename, frame.f_code.co_name))
            frame = frame.f_back
        if files := [file for file, _ in frames if "/raypar/nn/" in file or "/transformers/" in file]:
            file = "transformers" if "/transformers/" in files[0] else files[0].rpartition("/")[2]
            found.append((file, {name for file, name in frames if "/raypar/nn/" in file}))

    with _on_a_gpu(note) if next(model.parameters()).is_cuda else _OnTheStandIn(note, model):
        yield found


@contextlib.contextmanager
def _on_a_gpu(note):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "called a synchronizing" in str(message) and note()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _OnTheStandIn(TorchFunctionMode):
    """A tensor counts as the device's if it is a parameter, was put on a `torch.device`, or comes from one that was."""

    def __init__(self, note, model):
        super().__init__()
        self._note = note
        _mark([*model.parameters(), *model.buffers(), *(v for each in model.modules() for v in vars(each).values())])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = tree_leaves((args, kwargs))
        on_device = any(_is_marked(each) for each in given)
        placed = any(isinstance(each, torch.device) for each in given)
        uploads = placed and name in ("to", "tensor") and not on_device
        if (uploads and not kwargs.get("non_blocking")) or (on_device and _waits(name, args, kwargs)):
            self._note()
        result = func(*args, **kwargs)
        if name == "cpu" or uploads:
            result = result.clone()
        if name != "cpu" and (on_device or placed):
            _mark(tree_leaves(result))
        return result


def _waits(name, args, kwargs):
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(i, list) or (_is_marked(i) and (i.dtype is torch.bool or not i.ndim)) for i in indices)
    if name == "repeat_interleave":
        return isinstance(args[1], torch.Tensor) and "output_size" not in kwargs
    return name in READS


def _is_marked(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_device")


def _mark(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            value.untyped_storage().on_device = True
