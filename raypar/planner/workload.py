"""What is to be planned for."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch

from raypar.layout.geometry import Geometry
from raypar.nn.models.pretrained import skeleton_of


class Workload(NamedTuple):
    """A model, the size of its steps, and the memory that it has to fit in."""

    config: Any  # transformers'.
    dtype: torch.dtype
    tokens: int  # In a sequence.
    batch: int  # Sequences in a step, over all replicas.
    memory: int  # Bytes on each device.
    host_memory: int  # Bytes on each node.
    train: bool
    checkpointing: bool
    fully_shard: bool = False
    offload: bool = False
    sequence_parallel: bool = False

    def skeleton(self, **options: Any) -> Any:
        """Build the model on the meta device. Its buffers are zeros, since no result counts."""
        with torch.device("meta"):
            model = skeleton_of(copy.deepcopy(self.config), None, self.dtype, **options)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        return model

    def sequences(self, layout: Geometry) -> int:
        """Return the number of sequences of the dp replica that has most."""
        return -(-self.batch // layout.dp)
