"""The places where torch works only with its own ProcessGroup class, and what stands in for them."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from raypar.comm.durable import DurableGroup
from raypar.comm.work import Finished
from raypar.errors import UsageError
from raypar.importing import when_imported


@functools.cache
def original(name: str) -> Any:
    """One of torch.distributed's public functions, as it was before any `replace`."""
    return getattr(dist, name)


def replace(name: str, function: Any) -> None:
    function = functools.wraps(original(name))(function)
    setattr(dist, name, function)
    setattr(distributed_c10d, name, function)


@functools.cache
def admit_durable_groups() -> None:
    torchs_own = dist.batch_isend_irecv
    torchs_get_rank = dist.get_rank

    def get_rank(group: Any = None) -> int:
        # Torch's goes by this process's global rank, which means nothing in a group that joins two worlds.
        return int(group.rank()) if isinstance(group, DurableGroup) else torchs_get_rank(group)

    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        # Before 2.14 torch batches only for its own class. Later versions do not end a batch that raises.
        distributed_c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group
        if not isinstance(group, DurableGroup) or group.router.backend != "nccl":
            return torchs_own(p2p_op_list)
        group.router.start_batch()
        try:
            for each in p2p_op_list:
                peer = {"group_dst" if each.op is dist.isend else "group_src": each.group_peer}
                each.op(each.tensor, group=group, tag=each.tag, **peer)
            return [group.router.end_batch()]
        finally:
            group.router.drop_batch()

    def all_gather_into_tensor_out(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        # The one functional collective whose C++ calls a method that a Python subclass cannot override.
        group = group if isinstance(group, dist.ProcessGroup) else native._resolve_process_group(group)
        native._register_work(out, group._allgather_base(out, input.contiguous(), native.AllgatherOptions()))
        return out

    replace("get_rank", get_rank)
    replace("batch_isend_irecv", batch_isend_irecv)
    when_imported("torch.distributed._symmetric_memory", _refuse_symmetric_memory)
    # A durable group knows its device, though it does not tell torch, which would then split communicators.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", all_gather_into_tensor_out, device)
    batch_isend_irecv.library = library  # type: ignore[attr-defined]  # The kernels last as long as it does.
    _hide_from_dynamo(DurableGroup, Finished, *Finished.__subclasses__())
    if torch.__version__ < "2.13":
        when_imported("torch._dynamo.variables.distributed", _admit_to_dynamo)


def clear_mesh_caches() -> None:
    """DTensor and Dynamo keep meshes and groups, and find them again by their ranks, though they are destroyed."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def unbind_default_group() -> None:
    """The differentiable collectives take, as their default, the group that was the default when they were imported."""
    module = sys.modules.get("torch.distributed.nn.functional")
    for _, function in inspect.getmembers(module, inspect.isfunction) if module else ():
        if defaults := function.__defaults__:
            function.__defaults__ = tuple(None if isinstance(each, DurableGroup) else each for each in defaults)


def _refuse_symmetric_memory(module: ModuleType) -> None:
    """Its C++ reads the group's store, which a subclass in Python cannot set, and would crash."""

    def rendezvous(*args: object, **kwargs: object) -> NoReturn:
        raise UsageError("Symmetric memory works only with torch's own groups. Launch with recover=False.")

    vars(module)["rendezvous"] = rendezvous


def _hide_from_dynamo(*classes: type) -> None:
    """Under torch.compile, C++ such as DDP's reducer calls these methods, and Dynamo would try to compile them."""
    frames: Any = torch._C._dynamo.eval_frame  # Unlike `torch.compiler.disable`, this does not import Dynamo.
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kind in classes:
        for method in filter(inspect.isfunction, vars(kind).values()):
            frames.set_code_exec_strategy(method.__code__, skip)


def _admit_to_dynamo(module: ModuleType) -> None:
    """Before 2.13, torch.compile knows a group by its exact type."""
    if variable := getattr(module, "ProcessGroupVariable", None):
        known = variable.is_process_group
        variable.is_process_group = staticmethod(lambda value: isinstance(value, DurableGroup) or known(value))
