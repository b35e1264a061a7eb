"""A rank's tensors as parts of the whole model's."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raypar.nn.shards.info import info_of, shards_of
from raypar.nn.shards.spans import Shard
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


class Block(NamedTuple):
    """A box of the whole tensor that starts at `offsets`, as a view of this rank's."""

    offsets: tuple[int, ...]
    data: Tensor

    @property
    def place(self) -> tuple[slice, ...]:
        """The block's index in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.data.shape, strict=True))


class LocalShard(NamedTuple):
    """A rank's tensor, with what is needed to place it in the whole model's."""

    tensor: Tensor
    shard: Shard | None = None
    names: tuple[str, ...] = ()  # More than one if it is tied. The first is the one that it is stored under.
    is_expert: bool = False
    within: Block | None = None  # For a slice of a parameter, as an optimizer holds: where it starts, and in what.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self.shard.shape if self.shard else tuple((self.within.data if self.within else self.tensor).shape)

    def blocks(self, owned: bool = False) -> list[Block]:
        """Return this rank's data as boxes of the whole tensor.

        With `owned`, the blocks of any two ranks are either the same or apart.
        """
        data = self.tensor.detach()
        offsets = self.within.offsets if self.within else (0,) * self.tensor.ndim
        if is_dtensor(data):
            offsets, data = torch_internals.local_offsets(data), local_part(data)
        if self.shard is None:
            return [Block(tuple(offsets), data)] if data.numel() or 0 in self.shape else []
        if self.shard.experts:
            offsets = (self.shard.experts[0] + offsets[0], *offsets[1:])
        dim = self.shard.dim
        found = []
        for (start, stop), at in self.shard.pieces(owned):
            first, end = max(at, offsets[dim]), min(at + stop - start, offsets[dim] + data.size(dim))
            if first < end and data.numel():
                place = (*offsets[:dim], start + first - at, *offsets[dim + 1 :])
                found.append(Block(place, data.narrow(dim, first - offsets[dim], end - first)))
        return found


def inventory(model: nn.Module) -> dict[str, LocalShard]:
    """Parameters and persistent buffers, under the names that they have in the whole model."""
    model = unwrapped(model)
    tied = _tied_over_stages(model)
    experts = {id(module) for parent in model.modules() if info_of(parent).holds_experts for module in parent.modules()}
    found = {}
    for tensor, places in slots_by_tensor(model).items():
        path, module, name = places[0]
        names = tied.get(path) or tuple(place[0] for place in places)
        found[names[0]] = LocalShard(tensor, shards_of(module).get(name), names, id(module) in experts)
    return found


def _tied_over_stages(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """All the names that each tied tensor had before the model was cut, by any of them. PEFT puts a prefix before them."""
    for path, module in model.named_modules():
        if stages := info_of(module).stages:
            prefix = without_wrappers(f"{path}." if path else "")
            return {prefix + name: tuple(prefix + name for name in names) for name, names in stages.names.items()}
    return {}


def slots_by_tensor(model: nn.Module) -> dict[Tensor, list[tuple[str, nn.Module, str]]]:
    """Everywhere that each tensor is registered: its path, its module and its name there."""
    slots = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = without_wrappers(f"{path}." if path else "")
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                slots[tensor].append((prefix + name, module, name))
    return slots


def without_wrappers(path: str) -> str:
    """A path as it is in the model before `torch.compile` or activation checkpointing."""
    for wrapper in _WRAPPERS:
        path = path.replace(wrapper, "")
    return path


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP and `torch.compile`."""
    while (
        inner := model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    ) is not None:
        model = inner
    return model


def is_fsdp(module: nn.Module) -> bool:
    """Whether torch's `fully_shard` has been applied to this module itself."""
    return hasattr(type(module), "_get_fsdp_state")


def class_of(module: nn.Module) -> type:
    """Return a module's class as it was before `fully_shard`."""
    return type(module).__bases__[-1] if is_fsdp(module) else type(module)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)
