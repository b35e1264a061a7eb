"""Blocks of tensors in torch's distributed checkpoint format.

`dcp.save` would plan for all ranks on each, and keep a pinned copy of every tensor until the last is written. It and
`dcp.load` would also turn a rank's error, and even an interrupt, into one BaseException on all ranks, and its reader
would make many small requests of an object store. So the files are written and read here.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from raypar.errors import CheckpointError, describe_exception
from raypar.nn.collectives import plain_data
from raypar.nn.shards.inventory import Block, LocalShard
from raypar.nn.weights.catalog import Catalog
from raypar.nn.weights.state import TensorMeta
from raypar.patches import torch_internals
from raypar.storage.folders import read_range, sync, write_durably
from raypar.storage.paths import AnyPath

METADATA = ".metadata"
CHUNK_BYTES = 64 << 20  # The most of a tensor that is on the host at once, in writing it and in reading it back.


class Written(NamedTuple):
    """One rank's file."""

    file: str
    # Each has its key, its offsets and sizes in the whole tensor, and its first byte and length in the file.
    chunks: list[tuple[str, tuple[int, ...], tuple[int, ...], int, int]]
    size: int
    crc32: int


class _SummedStream:
    """Writes to a file, and keeps its size and CRC-32, so that it need not be read back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc32 = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32 = zlib.crc32(data, self.crc32)

    def flush(self) -> None:
        """Closing the file does that."""


class DcpWriter:
    """Writes one rank's share of a save's tensors.

    All ranks of `group` make it together, and replicas share the work. Its methods need no other rank.
    """

    def __init__(self, folder: AnyPath, held: Mapping[str, LocalShard], group: ProcessGroup) -> None:
        catalog = Catalog(held, group, owned=True)
        self._folder = folder.absolute()
        self._file = f"__{group.rank()}_0.distcp"
        self._forms = catalog.forms
        self._chunks = own_chunks(catalog, group.rank())

    def copy_to_host(self) -> None:
        """Keep copies of just the blocks that this rank writes, so that training may go on."""
        self._chunks = [(key, chunk._replace(data=_copy_on_host(chunk.data))) for key, chunk in self._chunks]

    def write(self) -> Written:
        """Write this rank's file, and return where each chunk is in it."""
        chunks, self._chunks = self._chunks[::-1], []
        places = []
        with (self._folder / self._file).open("wb") as file:
            stream: Any = _SummedStream(file)
            while chunks:
                key, (offsets, data) = chunks.pop()
                start = stream.size
                is_alone = data.is_cpu and data.is_contiguous() and data.nbytes == data.untyped_storage().nbytes()
                torch.save(data if is_alone else _copy_on_host(data), stream)  # It writes a view's whole storage.
                places.append((key, offsets, tuple(data.shape), start, stream.size - start))
        sync(self._folder / self._file)
        return Written(self._file, places, stream.size, stream.crc32)

    def finish(self, by_rank: Iterable[Written]) -> None:
        """Write the metadata that lists all chunks. Any one rank does this, once all have written."""
        tensors: dict[str, Any] = {
            key: dcp.TensorStorageMetadata(TensorProperties(form.dtype), torch.Size(form.shape), [])
            for key, form in self._forms.items()
        }
        places, storage_info = {}, torch_internals.checkpoint_classes()[0]
        for file, chunks, *_ in by_rank:
            for key, offsets, sizes, start, length in chunks:
                index = MetadataIndex(key, offsets, len(tensors[key].chunks))
                tensors[key].chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
                places[index] = storage_info(file, start, length)
        metadata = dcp.Metadata(tensors, storage_data=places, version=CURRENT_DCP_VERSION)
        write_durably(self._folder / METADATA, pickle.dumps(metadata))


class DcpReader:
    """Reads any blocks of a save's tensors, whichever layout wrote them."""

    def __init__(self, folder: AnyPath) -> None:
        metadata = _read_metadata(folder / METADATA)
        self._folder = folder
        self._places = metadata.storage_data
        self._stored = metadata.state_dict_metadata
        self.forms = {
            key: TensorMeta(tuple(stored.size), stored.properties.dtype) for key, stored in self._stored.items()
        }

    def fill(self, held: Mapping[str, LocalShard]) -> None:
        for key, block in ((key, block) for key, shard in held.items() for block in shard.blocks()):
            for item in create_read_items_for_chunk_list(key, self._stored[key], [_chunk(block)]):
                place = self._places[item.storage_index]
                data = io.BytesIO(read_range(self._folder / place.relative_path, place.offset, place.length))
                stored = torch.load(data, map_location="cpu", weights_only=True)
                _box(block.data, item.dest_offsets, item.lengths).copy_(
                    _box(stored, item.storage_offsets, item.lengths)
                )


def own_chunks(catalog: Catalog, rank: int) -> list[tuple[str, Block]]:
    """By key, the pieces that `rank` is to store, of those that it holds."""
    return [
        (key, chunk)
        for key, blocks in catalog.own.items()
        for box, data in blocks.items()
        if _writer_of(key, catalog.holders[key][box]) == rank
        for chunk in _chunks_of(Block(tuple(start for start, _ in box), data))
    ]


def _read_metadata(file: AnyPath) -> Any:
    """Read a save's metadata, allowing only the classes that it should have.

    Torch's reader would unpickle whatever the file names, and so run a stranger's code.
    """
    classes = (
        *(dcp.Metadata, dcp.TensorStorageMetadata, ChunkStorageMetadata, MetadataIndex, TensorProperties),
        *torch_internals.checkpoint_classes(),
    )
    try:
        metadata = plain_data.unpack(
            file.read_bytes(), {f"{allowed.__module__}.{allowed.__name__}": allowed for allowed in classes}
        )
        if outside := [
            location.relative_path for location in metadata.storage_data.values() if "/" in location.relative_path
        ]:
            raise ValueError(f"it names a file in another folder, {outside[0]}")
    except Exception as error:
        raise CheckpointError(f"{file} is not one that nn.save wrote: {describe_exception(error)}.") from None
    return metadata


def _writer_of(key: str, holders: Sequence[int]) -> int:
    """Choose which of a block's holders writes it, so that replicas share the work."""
    return holders[zlib.crc32(key.encode()) % len(holders)]


def _chunks_of(block: Block) -> Iterator[Block]:
    """Cut along its first dimensions, into pieces of at most `CHUNK_BYTES`."""
    offsets, data = block
    if data.nbytes <= CHUNK_BYTES:
        yield block
        return
    dim = next(dim for dim, size in enumerate(data.shape) if size > 1)
    rows = max(1, CHUNK_BYTES * data.size(dim) // data.nbytes)
    for number, piece in enumerate(data.split(rows, dim)):
        yield from _chunks_of(Block((*offsets[:dim], offsets[dim] + number * rows, *offsets[dim + 1 :]), piece))


def _copy_on_host(data: Tensor) -> Tensor:
    return data.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _chunk(block: Block) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offsets), block.data.shape)


def _box(tensor: Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))]
