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
        self._held = held
        self._blocks = _indexed(held, owned=True)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, block in self._blocks.items():
            whole = torch.Size(self._held[index.fqn].shape)
            described = TensorWriteData(_chunk(block), TensorProperties(block.data.dtype), whole)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=described))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index].data


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, held: Mapping[str, Held]) -> None:
        super().__init__()
        self.blocks = _indexed(held, owned=False)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.blocks[index].data


def write(folder: Path, held: Mapping[str, Held], group: ProcessGroup) -> set[str]:
    """On every rank of `group`. Replicas share the work. Returns the files that this rank wrote."""
    writer = _Writer(folder)
    planner = _Saving(held)
    rank = group.rank()
    writer.set_up_storage_writer(rank == 0)
    plans, metadata = planner.create_global_plan(
        ops.all_objects(writer.prepare_local_plan(planner.create_local_plan()), group)
    )
    plan = writer.prepare_global_plan(plans)[rank]
    results = writer.write_data(plan, planner).wait() if plan.items else []
    everyones = ops.all_objects(results, group)
    if rank == 0:
        writer.finish(metadata, everyones)
    return {each.storage_data.relative_path for each in results} | ({METADATA} if rank == 0 else set())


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
