"""Making torch accept a durable group, in the few places where it works only with its own ProcessGroup class."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from raypar import patches
from raypar.comm.durable import DurableGroup
from raypar.comm.work import FinishedWork
from raypar.errors import UsageError
from raypar.patches import torch_internals
from raypar.patches.torch_internals import c10d

_libraries: list[torch.library.Library] = []  # Their kernels last as long as they do.


@functools.cache
def admit_durable_groups() -> None:
    """Patch torch for durable groups, once. `raypar/patches/table.py` has the reasons."""
    patches.wrap("torch.distributed.distributed_c10d:get_rank", _asking_the_group)
    patches.wrap("torch.distributed.distributed_c10d:batch_isend_irecv", _batching)
    patches.wrap("torch.distributed._symmetric_memory:rendezvous", lambda original: _refuse_symmetric_memory)
    if torch.__version__ < "2.13":
        patches.wrap("torch._dynamo.variables.distributed:ProcessGroupVariable.is_process_group", _recognising)
    # A durable group knows its device, though it does not tell torch, which would then split communicators.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    _libraries.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, device)
    torch_internals.hide_from_dynamo(DurableGroup, FinishedWork, *FinishedWork.__subclasses__())


def unbind_default_group() -> None:
    """Take a destroyed group out of the differentiable collectives, whose default is the one at their import."""
    module = sys.modules.get("torch.distributed.nn.functional")
    for _, function in inspect.getmembers(module, inspect.isfunction) if module else ():
        if defaults := function.__defaults__:
            function.__defaults__ = tuple(None if isinstance(value, DurableGroup) else value for value in defaults)


def _asking_the_group(original: Any) -> Any:
    return lambda group=None: group.rank() if isinstance(group, DurableGroup) else original(group)


def _batching(original: Any) -> Any:
    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        torch_internals.distributed._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group
        if not isinstance(group, DurableGroup) or group.router.backend != "nccl":
            return list(original(p2p_op_list))
        group.router.start_batch()
        try:
            for message in p2p_op_list:
                peer = {"group_dst" if message.op is dist.isend else "group_src": message.group_peer}
                message.op(message.tensor, group=group, tag=message.tag, **peer)
            return [group.router.end_batch()]
        finally:
            group.router.drop_batch()

    return batch_isend_irecv


def _recognising(original: Any) -> Any:
    return staticmethod(lambda value: isinstance(value, DurableGroup) or original(value))


def _refuse_symmetric_memory(*args: object, **kwargs: object) -> NoReturn:
    raise UsageError("Symmetric memory works only with torch's own groups. Launch with recover=False.")


def _all_gather_into_tensor_out(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
    """The kernel of the one functional collective whose C++ calls a method that a Python subclass cannot override."""
    group = group if isinstance(group, dist.ProcessGroup) else c10d._resolve_process_group(group)
    c10d._register_work(out, group._allgather_base(out, input.contiguous(), c10d.AllgatherOptions()))
    return out
