"""Sending any amount of tensors between ranks through buffers of a fixed size.

All that one rank sends to another counts as one stream of bytes, and each round carries the same share of every stream.
So all pairs move at once, and there are only as many rounds as the busiest rank needs.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raypar.nn.collectives import mappings
from raypar.rank.cuda_sync import settle
from raypar.rank.state import current

ROUND_BYTES = 32 << 20  # What a rank sends in one round at most, and also what it receives.
ALIGNMENT = 16  # Bytes. The largest element of any type.


class Transfer(NamedTuple):
    """One tensor that is sent or received."""

    view: Tensor  # What is read, or written.
    dtype: torch.dtype  # In which its elements travel.


def exchange(
    sent: Mapping[int, Sequence[Transfer]], received: Mapping[int, Sequence[Transfer]], group: ProcessGroup
) -> None:
    """Send and receive tensors, in rounds of a bounded size.

    Call it on every rank, with transfers by peer. Their two ends must agree in shape, type and order. A round is one
    all-to-all. Sends and receives would take an NCCL communicator for each pair.
    """
    going, coming = ({peer: _ByteStream(by_peer[peer]) for peer in sorted(by_peer)} for by_peer in (sent, received))
    own_bytes = max(sum(stream.size for stream in streams.values()) for streams in (going, coming))
    rounds = -(-max(mappings.all_objects(own_bytes, group)) // ROUND_BYTES)
    device = current().device if dist.get_backend(group) == "nccl" else torch.device("cpu")
    for number in range(rounds):
        outbox, sent_bytes, leaving = _buffer(going, number, rounds, group.size(), device)
        inbox, received_bytes, arriving = _buffer(coming, number, rounds, group.size(), device)
        for view, slot in leaving:
            slot.copy_(view)
        dist.all_to_all_single(inbox, outbox, received_bytes, sent_bytes, group=group)
        settle(current().process)  # So that an abort leaves no garbage in the weights.
        for view, slot in arriving:
            view.copy_(slot)


class _ByteStream:
    """Tensors end to end, each in the order of its rows and from an aligned byte on."""

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self._transfers = transfers
        units = (-(-view.numel() * dtype.itemsize // ALIGNMENT) for view, dtype in transfers)
        self._starts = [0, *itertools.accumulate(count * ALIGNMENT for count in units)]
        self.size = self._starts[-1]

    def share(self, number: int, rounds: int) -> range:
        """The bytes that go in one round."""
        units = self.size // ALIGNMENT
        return range(units * number // rounds * ALIGNMENT, units * (number + 1) // rounds * ALIGNMENT)

    def slots(self, share: range, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of what lies in `share`, each with its place in `buffer`, which is as long as that."""
        at = bisect.bisect_right(self._starts, share.start) - 1
        while self._starts[at] < share.stop:
            view, dtype = self._transfers[at]
            start = (share.start - self._starts[at]) // dtype.itemsize  # The element that is first in the buffer.
            stop = min((share.stop - self._starts[at]) // dtype.itemsize, view.numel())
            place = max(-start, 0)
            for part in elements_of(view, max(start, 0), stop):
                yield part, buffer.view(dtype).narrow(0, place, part.numel()).view(part.shape)
                place += part.numel()
            at += 1


def elements_of(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together are `tensor.flatten()[start:stop]`.

    >>> [piece.tolist() for piece in elements_of(torch.arange(9).view(3, 3).T, 2, 7)]
    [[6], [[1, 4, 7]], [2]]
    """
    if start == stop:
        return
    if tensor.ndim <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    width = tensor.numel() // len(tensor)
    first, skipped = divmod(start, width)
    last, rest = divmod(stop, width)
    if first == last:
        yield from elements_of(tensor[first], skipped, rest)
        return
    if skipped:
        yield from elements_of(tensor[first], skipped, width)
        first += 1
    if first < last:
        yield tensor[first:last]
    if rest:
        yield from elements_of(tensor[last], 0, rest)


def _buffer(
    streams: Mapping[int, _ByteStream], number: int, rounds: int, ranks: int, device: torch.device
) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
    """Room for one round: all of it, each rank's bytes, and each view of a tensor with its slot there."""
    shares = {peer: stream.share(number, rounds) for peer, stream in streams.items()}
    buffer = torch.empty(sum(map(len, shares.values())), dtype=torch.uint8, device=device)
    sizes = [0] * ranks
    slots: list[tuple[Tensor, Tensor]] = []
    offset = 0
    for peer, share in shares.items():
        slots += streams[peer].slots(share, buffer.narrow(0, offset, len(share)))
        sizes[peer] = len(share)
        offset += len(share)
    return buffer, sizes, slots
