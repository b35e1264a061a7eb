"""Counting what some code holds, launches and sends."""

import collections
import contextlib
import re
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raypar


def _storages(values):
    tensors = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors}


class Memory(TorchDispatchMode):
    """The bytes of the tensors that are made in a block: those that are `live`, and their `peak`."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._counted = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)) - set(self._counted):
            self._counted.add(storage)
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class Operations(TorchDispatchMode):
    """By name, the `counts` of the operations in a block that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and func.namespace != "profiler":
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def traffic():
    """Yields a counter that gets, from the flight recorder, the bytes that this rank's rings would send, by operation."""
    recorder, sent = raypar.current().process.groups.fabric.epoch.recorder, collections.Counter()
    recorder.trace = trace = []
    try:
        yield sent
    finally:
        recorder.trace = None
    for record, _ in trace:
        sent[record.op] += _sent(record)


def _sent(record):
    members = record.group.members
    sides = [re.findall(r"(\w+)(?:\[(\d+)\])?(?:×(\d+))?", side) for side in record.signature.split(" into ")]
    sides = [[(getattr(torch, name, None), *numbers) for name, *numbers in side] for side in sides]
    size = max(
        sum(
            kind.itemsize * int(count or 1) * int(times or 1)
            for kind, count, times in side
            if type(kind) is torch.dtype
        )
        for side in sides
    )
    if record.splits:
        return size * (sum(record.splits[0]) - record.splits[0][members.index(raypar.current().rank)])
    share = 1 - 1 / len(members)
    return size * {"all_reduce": 2 * share, "send": 1, "recv": 0}.get(record.op, share)
