"""An `Accelerator` that tells a Trainer that it is one process, whose batches are those of all replicas together."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin, prepare_data_loader, skip_first_batches
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from raypar.errors import UsageError
from raypar.rank.context import Rank


class OneProcessAccelerator(Accelerator):  # type: ignore[misc]
    """Every rank has the whole batch and all outputs already, so nothing is wrapped, shared out or gathered."""

    num_processes = 1

    def __init__(self, me: Rank, **options: Any) -> None:
        super().__init__(**options)
        self._me = me

    def prepare(self, *given: Any, device_placement: Any = None) -> Any:
        prepared = tuple(self.prepare_data_loader(one) if isinstance(one, DataLoader) else one for one in given)
        return prepared if len(prepared) > 1 else prepared[0]

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        return model

    def prepare_data_loader(self, data_loader: Any, device_placement: Any = None, **unused: Any) -> SharedLoader:
        replicas = 1 if self.split_batches else self._me.size("dp")
        if isinstance(data_loader.sampler, DistributedSampler) or (replicas > 1 and data_loader.batch_size is None):
            raise UsageError(
                "raypar's Trainer reads one batch for all replicas, and shares it out itself. Give the DataLoader a "
                "batch_size, which is each replica's, and neither a batch_sampler nor a DistributedSampler."
            )
        if replicas > 1:
            size = data_loader.batch_size * replicas
            data_loader = copy.copy(data_loader)
            vars(data_loader).update(
                batch_size=size, batch_sampler=BatchSampler(data_loader.sampler, size, data_loader.drop_last)
            )
        seeding = {"use_seedable_sampler": self.use_seedable_sampler, "data_seed": self.dataloader_config.data_seed}
        return SharedLoader(prepare_data_loader(data_loader, num_processes=1, process_index=0, **seeding), self._me)

    def gather(self, tensor: Any) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Only cut the losses that a Trainer has repeated to a full batch back to the last batch's rows."""
        rows = self.gradient_state.remainder if self.gradient_state.end_of_dataloader else 0
        return input_data[:rows] if rows > 0 and getattr(input_data, "ndim", 0) else input_data

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor if scale == 1 else tensor * scale


class SharedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Rank 0 reads, and all ranks get its batches, so that a collator which draws at random gives all the same."""

    def __init__(self, loader: Any, me: Rank) -> None:
        self._loader = loader
        self._me = me
        self.gradient_state = GradientState()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader if self._me.rank == 0 else ())
        self.begin()
        try:
            while True:
                told = [next(batches, None), self._loader.end_of_dataloader]
                if self._me.world_size > 1:
                    dist.broadcast_object_list(told, group=self._me.host_group(), group_src=0)
                batch, self.end_of_dataloader = told
                if batch is None:
                    return
                yield send_to_device(batch, self._me.device)
        finally:
            self.end()

    def after(self, batches: int) -> SharedLoader:
        """Return a loader that leaves the first batches out."""
        return SharedLoader(skip_first_batches(self._loader, batches), self._me)
