"""A rank with no peers, on which the real sharding code runs in the caller's own process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.comm.groups import Groups
from raypar.comm.work import FinishedWork
from raypar.layout.geometry import Geometry
from raypar.rank.context import Rank
from raypar.rank.process import RankProcess

if TYPE_CHECKING:
    _ProcessGroup = Any  # torch's stubs overload every method.
else:
    _ProcessGroup = dist.ProcessGroup

OnSend = Callable[[str, Tensor, float], None]  # An axis, a tensor, and how many times its size leaves the rank.


def all_reduce_factor(size: int) -> float:
    """How many times its tensor each member of a ring sends."""
    return 2 * (size - 1) / size


class _EchoGroup(_ProcessGroup):  # type: ignore[misc]
    """A process group in which every peer seems to have sent what this rank has."""

    def __init__(self, label: str, size: int, groups: EchoGroups) -> None:
        super().__init__(0, size)
        self._label = label
        self._groups = groups

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        return self._sent(tensors[0], all_reduce_factor(self.size()))

    def broadcast(self, tensors: Any, opts: Any = None) -> dist.Work:
        return self._sent(tensors[0], 1)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        for output in outputs[0]:
            output.detach().copy_(inputs[0].detach())
        return self._sent(inputs[0], self.size() - 1)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        output.detach().view(self.size(), -1).copy_(input.detach())
        return self._sent(input, self.size() - 1)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        output.detach().copy_(input.detach()[: len(output)])
        return self._sent(output, self.size() - 1)

    def alltoall_base(self, output: Tensor, input: Tensor, *args: Any) -> dist.Work:
        output.zero_()
        return self._sent(input, 1 - 1 / self.size())

    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base
    all_to_all_single = alltoall_base

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _sent(self, tensor: Tensor, times: float) -> dist.Work:
        self._groups.on_send(self._label, tensor, times)
        return FinishedWork(())


class EchoGroups:
    """As much of `Groups` as `raypar.nn` uses."""

    fabric = None
    backend = "gloo"

    def __init__(self) -> None:
        self.on_send: OnSend = lambda axis, tensor, times: None

    def rank_in(self, layout: Geometry) -> Rank:
        """Return the layout's first rank, which has the largest share of whatever does not divide."""
        return Rank(RankProcess(0, [0], 0, torch.device("cpu"), 0, cast(Groups, self)), layout)

    def get(self, label: str, members: Sequence[int], on_host: bool = False) -> dist.ProcessGroup:
        return _EchoGroup(label, len(members), self)

    def first(self, size: int) -> dist.ProcessGroup:
        return self.get("world", range(size))

    def is_alive(self, group: dist.ProcessGroup | None) -> bool:
        return group is not None

    def reveal(self) -> None:
        pass
