"""TensorRT-LLM's `WorldConfig`."""

from __future__ import annotations

from typing import Self

from raypar.layout.fields import whole_number
from raypar.layout.model import Layout
from raypar.rank import standalone


class WorldConfig:
    """One rank's place in a world of tensor and pipeline parallelism."""

    def __init__(
        self, tensor_parallelism: int = 1, pipeline_parallelism: int = 1, rank: int = 0, gpus_per_node: int = 8
    ) -> None:
        self._layout = layout = Layout(tp=tensor_parallelism, pp=pipeline_parallelism)
        self.rank = layout._rank(rank)
        self.size = layout.world_size
        self.gpus_per_node = whole_number("gpus_per_node", gpus_per_node)
        self.tensor_parallelism = layout.tp
        self.pipeline_parallelism = layout.pp
        self.tensor_parallel_rank = layout.coords(rank).tp
        self.pipeline_parallel_rank = layout.coords(rank).pp
        self.tensor_parallel_group = layout.group_of(rank, "tp")
        self.pipeline_parallel_group = layout.group_of(rank, "pp")

    @staticmethod
    def valid_config(tensor_parallelism: int, pipeline_parallelism: int) -> bool:
        """Whether the launcher has started tp·pp ranks."""
        return tensor_parallelism > 0 and standalone.place()[1] == tensor_parallelism * pipeline_parallelism

    @classmethod
    def mpi(
        cls, gpus_per_node: int = 8, tensor_parallelism: int | None = None, pipeline_parallelism: int | None = None
    ) -> Self:
        """This process's place, under any launcher. By default pp is 1, and tp is the rest."""
        rank, size = standalone.place()
        tp = -1 if tensor_parallelism is None else tensor_parallelism
        layout = Layout.fit(size, tp=tp, pp=1 if pipeline_parallelism is None else pipeline_parallelism, dp=1)
        return cls(layout.tp, layout.pp, rank, gpus_per_node)

    @property
    def device(self) -> int:
        """The GPU's index. Ray's nodes may be uneven, so there it is the one that this rank is bound to."""
        me = standalone.live_rank()
        if me and me.process.world_identity and me.rank == self.rank:
            return me.local_rank
        return self.rank % self.gpus_per_node

    def __repr__(self) -> str:
        return f"WorldConfig({self.tensor_parallelism}, {self.pipeline_parallelism}, {self.rank}, {self.gpus_per_node})"
