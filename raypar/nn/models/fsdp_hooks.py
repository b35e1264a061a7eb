"""What a model needs on top of FSDP2 to behave as it does in one process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar import patches
from raypar.nn.shards.inventory import is_dtensor
from raypar.patches import torch_internals


def add(unit: Any, places: Mapping[nn.Parameter, tuple[nn.Module, str]], may_branch: bool) -> None:
    """Hook a new unit. `places` has the parameters that it has taken, each with the module and name of its shard."""
    shards = [(getattr(module, name), module, name) for module, name in places.values()]
    for original, (shard, _, _) in zip(places, shards, strict=True):
        if original._backward_hooks:
            shard._backward_hooks = original._backward_hooks
    own = {shard for shard, _, _ in shards}
    for module in unit.modules():
        if not own.isdisjoint(module.parameters(recurse=False)):
            module.register_load_state_dict_pre_hook(_share_loaded)
    # FSDP sends only the gradients that this replica has. Those of another replica may be of other weights.
    sends_zeros = may_branch and hasattr(unit, "set_reduce_scatter_unused_params")
    if sends_zeros:
        unit.set_reduce_scatter_unused_params(True, recurse=False)

    def on_gathered(unit: nn.Module, args: Any) -> None:
        for shard, module, name in shards:
            whole = getattr(module, name)  # Autograd sees this one. FSDP keeps the same object for every pass.
            if shard._backward_hooks is not whole._backward_hooks:
                whole._backward_hooks = shard._backward_hooks
            if sends_zeros and whole.requires_grad and not whole._post_accumulate_grad_hooks:
                whole.register_post_accumulate_grad_hook(functools.partial(_note_use, shard))
                vars(shard)["_is_idle"] = True

    unit.register_forward_pre_hook(torch_internals.disable_dynamo(on_gathered))


def add_to_root(model: nn.Module) -> None:
    model.register_forward_pre_hook(torch_internals.disable_dynamo(_forget_casts))
    _patch_dtensor()


def was_idle(shard: Tensor) -> bool:
    """Whether no backward pass here has reached a parameter since the last call, so FSDP has sent zeros for it."""
    notes = vars(shard)
    if "_is_idle" not in notes:
        return False
    answer: bool = notes["_is_idle"]
    notes["_is_idle"] = True
    return answer


def _note_use(shard: Tensor, whole: Tensor) -> None:
    vars(shard)["_is_idle"] = False


def _forget_casts(model: nn.Module, args: Any) -> None:
    """A gradient through a cast that autocast has kept from an earlier pass would come after FSDP has sent the rest."""
    torch.clear_autocast_cache()


def _share_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Have `load_state_dict` take this replica's share of a whole tensor."""
    from torch.distributed.tensor import distribute_tensor

    shard: Any
    for name, shard in module.named_parameters(recurse=False):
        given = state.get(prefix + name)
        if is_dtensor(shard) and isinstance(given, Tensor) and not is_dtensor(given) and given.shape == shard.shape:
            spread = distribute_tensor(given.detach(), shard.device_mesh, shard.placements, src_data_rank=None)
            state[prefix + name] = spread


@functools.cache
def _patch_dtensor() -> None:
    patches.wrap("torch.distributed.tensor._api:DTensor.item", _on_all_shares)
    patches.wrap("torch.distributed.tensor._api:DTensor.__float__", _on_all_shares)
    patches.wrap("torch.distributed.tensor._api:DTensor.__int__", _on_all_shares)
    patches.wrap("torch.distributed.tensor._api:DTensor.__bool__", _on_all_shares)
    patches.wrap("torch.distributed.tensor._api:DTensor.data", _assigning_in_place)


def _on_all_shares(original: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    """Wrap a conversion to a Python number, which would give a sum or a norm of this replica's share alone."""

    def convert(tensor: Any) -> Any:
        return original(tensor.full_tensor() if any(each.is_partial() for each in tensor.placements) else tensor)

    return convert


def _assigning_in_place(original: Any) -> property:
    """Wrap `.data`. Assigning to it would leave the tensor inside a DTensor, and so its values, as they were."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
            tensor.detach().copy_(value.detach())
        else:
            original.__set__(tensor, value)

    return property(original.__get__, assign)
