"""The places where torch works only with its own ProcessGroup class, and what stands in for them."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from raypar.comm.durable import DurableGroup


def replace(name: str, function: Any) -> None:
    """Replace one of torch.distributed's public functions."""
    function = functools.wraps(getattr(dist, name))(function)
    setattr(dist, name, function)
    setattr(distributed_c10d, name, function)


def admit_links() -> None:
    """`get_rank(group)` goes by this process's global rank, which means nothing in a group that joins two worlds."""
    original = inspect.unwrap(dist.get_rank)

    def get_rank(group: Any = None) -> int:
        if isinstance(group, DurableGroup):
            return int(group.rank())
        return int(original(group))

    replace("get_rank", get_rank)


def admit_durable_groups() -> None:
    one_by_one = dist.batch_isend_irecv

    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        # Torch coalesces only when the group's type is exactly ProcessGroup. Uncoalesced, 1F1B deadlocks on NCCL.
        distributed_c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if not isinstance(group, DurableGroup) or not group._get_backend(device).supports_coalescing:
            return one_by_one(p2p_op_list)
        group._start_coalescing(device)
        one_by_one(p2p_op_list)
        return [group._end_coalescing(device)]

    def all_gather_into_tensor_out(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        # The one functional collective whose C++ calls a method that a Python subclass cannot override.
        group = group if isinstance(group, dist.ProcessGroup) else native._resolve_process_group(group)
        native._register_work(out, group._allgather_base(out, input.contiguous(), native.AllgatherOptions()))
        return out

    replace("batch_isend_irecv", batch_isend_irecv)
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", all_gather_into_tensor_out, device)
    batch_isend_irecv.library = library  # type: ignore[attr-defined]  # The kernels last as long as it does.
    if torch.__version__ < "2.13":
        _DynamoPatch().install()


class _DynamoPatch:
    """Before 2.13, torch.compile knows a group by its exact type. Dynamo is slow to import, so patch it when it is."""

    MODULE = "torch._dynamo.variables.distributed"

    def install(self) -> None:
        if self.MODULE in sys.modules:
            self._patch(sys.modules[self.MODULE])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            self._patch(module)

        spec.loader.exec_module = load_and_patch
        return spec

    def _patch(self, module: Any) -> None:
        if variable := getattr(module, "ProcessGroupVariable", None):
            known = variable.is_process_group
            variable.is_process_group = staticmethod(lambda value: isinstance(value, DurableGroup) or known(value))
