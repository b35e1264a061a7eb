"""The collectives of torch's ProcessGroup, as an interface that raypar's own transports implement too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from raypar.patches.torch_internals import c10d


class Collectives(ABC):
    """The collectives that a transport offers.

    A subclass writes the abstract methods, and gets the others from them. Ranks count within the group. The names and
    arguments are torch's, so its own groups fit as they are: see `plain_group`. Only those return work.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._me = rank
        self._size = size

    @abstractmethod
    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> dist.Work | None: ...

    @abstractmethod
    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> dist.Work | None: ...

    @abstractmethod
    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> dist.Work | None: ...

    @abstractmethod
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> dist.Work | None: ...

    @abstractmethod
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> dist.Work | None: ...

    @abstractmethod
    def _exchange(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor]) -> None:
        """Send to, and receive from, these ranks at once. Every member calls it, and may name itself."""

    def allreduce_coalesced(self, tensors: list[Tensor], opts: c10d.AllreduceCoalescedOptions) -> dist.Work | None:
        return self.allreduce(tensors, cast(c10d.AllreduceOptions, opts))  # They have the same fields.

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> dist.Work | None:
        for index, input in enumerate(inputs):
            self.allgather([[output[index] for output in outputs]], [input], opts)
        return None

    def _allgather_base(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> dist.Work | None:
        return self.allgather([self._shares(output.data.view(-1))], [input.data.reshape(-1)], opts)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> dist.Work | None:
        for output, input in zip(outputs, inputs, strict=True):
            self._allgather_base(output, input, opts)
        return None

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions) -> dist.Work | None:
        return self.reduce_scatter([output.data.view(-1)], [self._shares(input.data.reshape(-1))], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.ReduceScatterOptions
    ) -> dist.Work | None:
        for output, input in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base(output, input, opts)
        return None

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.GatherOptions) -> dist.Work | None:
        parts = self._equal_parts(outputs[0], inputs[0]) if opts.rootRank == self._me else {}
        self._exchange(parts, {opts.rootRank: inputs[0]})
        return None

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ScatterOptions) -> dist.Work | None:
        parts = self._equal_parts(inputs[0], outputs[0]) if opts.rootRank == self._me else {}
        self._exchange({opts.rootRank: outputs[0]}, parts)
        return None

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllToAllOptions) -> dist.Work | None:
        self._require(inputs, outputs[self._me])
        self._exchange(dict(enumerate(outputs)), dict(enumerate(inputs)))
        return None

    def alltoall_base(
        self, output: Tensor, input: Tensor, rows_in: list[int], rows_out: list[int], opts: c10d.AllToAllOptions
    ) -> dist.Work | None:
        received = output.data.view(-1).split(split_elements(output, rows_in, self._size))
        sent = input.data.reshape(-1).split(split_elements(input, rows_out, self._size))
        return self.alltoall(list(received), list(sent), opts)

    def _shares(self, flat: Tensor) -> list[Tensor]:
        """Cut a flat tensor into one equal view for each rank."""
        if flat.numel() % self._size:
            raise ValueError(f"{flat.numel()} elements cannot be shared equally among {self._size} ranks.")
        return list(flat.tensor_split(self._size))

    def _require(self, parts: Sequence[Tensor], own: Tensor) -> None:
        """Check the list of tensors that an operation was given.

        There must be a part for each rank, of `own`'s type, and this rank's must have `own`'s size.
        """
        if (
            len(parts) != self._size
            or parts[self._me].numel() != own.numel()
            or any(part.dtype != own.dtype for part in parts)
        ):
            found = f"{len(parts)} parts of {[part.numel() for part in parts]} {parts[0].dtype}"
            raise ValueError(
                f"Each of {self._size} ranks needs a part, and this one's {own.numel()} {own.dtype}; got {found}."
            )

    def _equal_parts(self, parts: Sequence[Tensor], own: Tensor) -> dict[int, Tensor]:
        self._require(parts, own)
        if any(part.numel() != own.numel() for part in parts):
            raise ValueError(f"Every part must have {own.numel()} elements, not {[part.numel() for part in parts]}.")
        return dict(enumerate(parts))


def plain_group(
    store: dist.Store, backend: c10d.Backend, kind: dist.ProcessGroup.BackendType, devices: tuple[str, ...]
) -> dist.ProcessGroup:
    """Put a backend in one of torch's own groups, which has the coalesced operations that a backend lacks."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    return group


def copy_elements(target: Tensor, source: Tensor) -> None:
    """Copy whatever the shapes, and hidden from autograd, as a collective does."""
    target.data.copy_(source.data.reshape(target.shape))


def split_elements(tensor: Tensor, rows: Sequence[int], parts: int) -> list[int]:
    """How many elements go to, or come from, each rank in `all_to_all_single`."""
    if not rows:
        return [tensor.numel() // parts] * parts
    return [count * tensor.shape[1:].numel() for count in rows]
