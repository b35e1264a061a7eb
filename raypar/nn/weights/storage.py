"""Blocks of tensors in torch's distributed checkpoint format.

This drives torch's planners, writer and reader itself: `dcp.save` and `dcp.load` would turn a rank's error, and even
an interrupt, into one BaseException on all ranks.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from raypar.nn.core import ops
from raypar.nn.core.inventory import Block, Held
from raypar.nn.weights.state import Form

METADATA = ".metadata"


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Torch's would be a pickled Path, which ties a checkpoint to some versions of Python."""


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, held: Mapping[str, Held]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shapes = {key: torch.Size(each.shape) for key, each in held.items()}
        self.blocks = _indexed(held, owned=True)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, block in self.blocks.items():
            whole = self._shapes[index.fqn]
            described = TensorWriteData(_chunk(block), TensorProperties(block.data.dtype), whole)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=described))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.blocks[index].data


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, held: Mapping[str, Held]) -> None:
        super().__init__()
        self.blocks = _indexed(held, owned=False)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.blocks[index].data


class Writing:
    """All ranks of `group` make it together, and replicas share the work. Its methods need no other rank."""

    def __init__(self, folder: Path, held: Mapping[str, Held], group: ProcessGroup) -> None:
        self._writer = _Writer(folder.absolute())
        self._planner = _Saving(held)
        self._writer.set_up_storage_writer(group.rank() == 0)
        own = self._writer.prepare_local_plan(self._planner.create_local_plan())
        plans, self._metadata = self._planner.create_global_plan(ops.all_objects(own, group))
        self._plan = self._writer.prepare_global_plan(plans)[group.rank()]

    def copy_to_host(self) -> None:
        """Keep copies of just the blocks that this rank writes, so that training may go on."""
        blocks = self._planner.blocks
        own = (item.index for item in self._plan.items)
        self._planner.blocks = {
            each: blocks[each]._replace(data=blocks[each].data.to("cpu", copy=True)) for each in own
        }
        self._writer.per_thread_copy_ahead = 0  # Else torch would use a CUDA stream from the writing thread.

    def write(self) -> list[WriteResult]:
        try:
            return self._writer.write_data(self._plan, self._planner).wait() if self._plan.items else []
        finally:
            self._planner.blocks = {}

    def finish(self, by_rank: list[list[WriteResult]]) -> None:
        """On any one rank, once all have written."""
        self._writer.finish(self._metadata, by_rank)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._reader = dcp.FileSystemReader(folder)
        metadata: Any = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, False)
        self._stored = metadata.state_dict_metadata
        self.forms = {key: Form(tuple(each.size), each.properties.dtype) for key, each in self._stored.items()}

    def fill(self, held: Mapping[str, Held]) -> None:
        planner = _Loading(held)
        items = [
            item
            for index, block in planner.blocks.items()
            for item in create_read_items_for_chunk_list(index.fqn, self._stored[index.fqn], [_chunk(block)])
        ]
        self._reader.read_data(dcp.LoadPlan(items), planner).wait()


def _indexed(held: Mapping[str, Held], owned: bool) -> dict[MetadataIndex, Block]:
    return {MetadataIndex(key, block.offsets): block for key, each in held.items() for block in each.blocks(owned)}


def _chunk(block: Block) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offsets), block.data.shape)
