"""Sharing a model's weights out over its replicas, with torch's FSDP2."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from raypar.errors import UsageError
from raypar.nn.collectives.host import device_group
from raypar.nn.models import fsdp_hooks
from raypar.nn.models.families import is_plain_decoder
from raypar.nn.models.transformers_plans import is_transformers_own
from raypar.nn.shards.info import info_of
from raypar.nn.shards.inventory import LocalShard, is_dtensor, is_fsdp, slots_by_tensor
from raypar.rank.context import Rank


def shard_units(model: nn.Module, layers: list[nn.Module], me: Rank, offload: bool) -> None:
    """Make FSDP units of a model's experts, of each of its layers, and of the rest.

    A parameter on the meta device is given memory just before its unit is made, so a rank never holds all of them.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    policy = CPUOffloadPolicy(pin_memory=me.device.type == "cuda") if offload else OffloadPolicy()
    experts = [_outermost(model, path) for path, module in model.named_modules() if info_of(module).holds_experts]
    may_branch = not (is_plain_decoder(model) and is_transformers_own(model))
    over_edp, over_dp = (_mesh(device_group(me, *axes), me) for axes in (("edp",), ("dp", "cp")))
    units = [(module, over_edp) for module in experts] + [(module, over_dp) for module in (*layers, model)]
    owners = {place[1:]: len(places) for places in slots_by_tensor(model).values() for place in places}
    whole: set[nn.Parameter] = set()  # Those that FSDP does not take. They stay on every replica.
    for unit, mesh in dict.fromkeys(units):
        own: dict[nn.Parameter, tuple[nn.Module, str]] = {}
        shared = set()
        for parameter, places in slots_by_tensor(unit).items():
            if not isinstance(parameter, nn.Parameter) or is_dtensor(parameter) or parameter in whole:
                continue
            # One that is tied to another unit's, and the experts' adapters, are left to a unit further out.
            if len(places) < owners[places[0][1:]] or (unit in experts and "lora_" in places[0][0]):
                shared.add(parameter)
                continue
            if parameter.is_meta:
                parameter = nn.Parameter(torch.empty_like(parameter, device=me.device), parameter.requires_grad)
                for _, module, name in places:
                    setattr(module, name, parameter)
            own[parameter] = places[0][1:]
        taken = _takeable(list(own)) if mesh.size() > 1 or offload else set()
        for parameter in set(own) - taken:
            parameter.data = parameter.data.to(me.device)
            whole.add(parameter)
        if taken or unit is model:
            is_narrow = any(parameter.itemsize < 4 for parameter in taken)
            precision = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_narrow else None)
            # The outermost unit would by default stay gathered after a forward pass, and then miss a later update.
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=precision,
                offload_policy=policy,
                ignored_params=whole | shared,
            )
            fsdp_hooks.add(unit, {parameter: own[parameter] for parameter in taken}, may_branch)
    fsdp_hooks.add_to_root(model)


def make_whole(model: nn.Module, known: set[nn.Parameter], me: Rank) -> None:
    """Gather the copies that have been made of FSDP's parameters, which it does not know of. `known` are no copies."""
    for parameter, places in slots_by_tensor(model).items():
        if is_dtensor(parameter) and parameter not in known:
            whole = nn.Parameter(parameter.detach().to(me.device).full_tensor(), parameter.requires_grad)  # type: ignore[attr-defined]
            for _, module, name in places:
                setattr(module, name, whole)


def reshard(model: nn.Module) -> None:
    """Have a model's parameters be FSDP's shards, and not the whole ones that a forward pass may have left."""
    if "torch.distributed.fsdp" in sys.modules:
        for module in filter(is_fsdp, model.modules()):
            module.reshard()  # type: ignore[operator]


def require_over_replicas(held: LocalShard, replicas: ProcessGroup) -> None:
    """Raise unless a DTensor is spread over just the replicas, as FSDP's must be for raypar to reduce its gradient."""
    spread: Any = held.tensor
    ranks, wanted = sorted(spread.device_mesh.mesh.flatten().tolist()), dist.get_process_group_ranks(replicas)
    if ranks != sorted(wanted):
        raise UsageError(
            f"{held.names[0]} is a DTensor over ranks {ranks}, but its replicas are ranks {wanted}. Shard the model with "
            "raypar.nn.fully_shard, or reduce its gradients yourself."
        )


def _outermost(model: nn.Module, path: str) -> nn.Module:
    """Return the module at a path, or the outermost of PEFT's around it, since those read its weights."""
    while path.endswith(".base_layer"):
        path = path.removesuffix(".base_layer")
    return model.get_submodule(path)


def _takeable(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """Return the parameters that one unit can hold: those of its commonest type, and no scalars."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {parameter for parameter in parameters if parameter.dtype == usual and parameter.ndim}


def _mesh(group: ProcessGroup, me: Rank) -> DeviceMesh:
    return DeviceMesh.from_group(group, me.device.type, mesh_dim_names=("replicas",))
