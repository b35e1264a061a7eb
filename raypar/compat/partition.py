"""Lists of ranks by group, as in Ascend's msprof-analyze. Needs no torch."""

from __future__ import annotations

import logging
import numbers
from abc import ABC, abstractmethod
from typing import Any

from raypar.errors import LayoutError
from raypar.layout.model import Layout


class PartitionError(LayoutError, RuntimeError):
    """The sizes do not make a layout."""


class ParallelAlgorithm(ABC):
    @abstractmethod
    def partition(self) -> None:
        """Work out the groups."""


class MegatronAlgorithm(ParallelAlgorithm):
    """Megatron's groups. `data_parallel_size` includes the context size, so the world is tp·pp·dp."""

    def __init__(
        self,
        world_size: int = 1,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        data_parallel_size: int = 1,
        context_parallel_size: int = 1,
        expert_model_parallel_size: int = 1,
        **kwargs: Any,
    ) -> None:
        self.world_size = _size("world_size", world_size, zero_is_one=False)
        self.tensor_model_parallel_size = _size("tensor_model_parallel_size", tensor_model_parallel_size)
        self.pipeline_model_parallel_size = _size("pipeline_model_parallel_size", pipeline_model_parallel_size)
        self.data_parallel_size = _size("data_parallel_size", data_parallel_size)
        self.context_parallel_size = _size("context_parallel_size", context_parallel_size, zero_is_one=False)
        self.expert_model_parallel_size = _size("expert_model_parallel_size", expert_model_parallel_size)
        self._layout()
        self.num_tensor_model_parallel_groups = self.world_size // self.tensor_model_parallel_size
        self.num_pipeline_model_parallel_groups = self.world_size // self.pipeline_model_parallel_size
        self.num_data_parallel_groups = self.world_size // self.data_parallel_size
        self.all_tensor_model_parallel_ranks: list[list[int]] = []
        self.all_pipeline_model_parallel_ranks: list[list[int]] = []
        self.all_data_parallel_group_ranks: list[list[int]] = []
        self.all_data_parallel_group_ranks_with_cp: list[list[int]] = []
        self.all_model_parallel_group_ranks: list[list[int]] = []
        self.all_expert_parallel_ranks: list[list[int]] = []

    def partition(self) -> None:
        layout = self._layout()
        self.all_tensor_model_parallel_ranks = layout.groups("tp")
        self.all_pipeline_model_parallel_ranks = layout.groups("pp")
        self.all_data_parallel_group_ranks = layout.groups("dp")
        self.all_data_parallel_group_ranks_with_cp = layout.groups("dp", "cp")
        self.all_model_parallel_group_ranks = layout.groups("tp", "pp")
        # The same groups as layout.groups("ep"), listed one dp-with-cp group after another.
        self.all_expert_parallel_ranks = layout.grid("dp", "cp").reshape(-1, layout.ep).tolist()

    def _layout(self) -> Layout:
        tp, pp, dp = self.tensor_model_parallel_size, self.pipeline_model_parallel_size, self.data_parallel_size
        cp, ep = self.context_parallel_size, self.expert_model_parallel_size
        for name, size in (("expert_model_parallel_size", ep), ("context_parallel_size", cp)):
            if dp % size:
                raise PartitionError(
                    f"data_parallel_size ({dp}) is not divisible by {name} ({size}), which it includes."
                )
        if tp * pp * dp != self.world_size:
            raise PartitionError(
                f"tp·pp·dp = {tp}·{pp}·{dp} = {tp * pp * dp}, which is not world_size ({self.world_size})."
            )
        try:
            return Layout(tp=tp, cp=cp, dp=dp // cp, pp=pp, ep=ep)
        except LayoutError as error:
            raise PartitionError(str(error)) from None


def _size(name: str, value: Any, zero_is_one: bool = True) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < (0 if zero_is_one else 1):
        raise PartitionError(f"{name} must be an integer of at least 1, not {value!r}.")
    if value == 0:
        logging.getLogger(__name__).warning("%s is 0, and is taken as 1.", name)
    return int(value) or 1
