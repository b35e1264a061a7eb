"""Moving blocks of tensors straight from the ranks that hold them to those that need them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raypar.errors import UsageError
from raypar.nn.core import ops
from raypar.nn.core.inventory import Held, rank_of
from raypar.nn.core.replicas import agree
from raypar.nn.models.lora import is_peft
from raypar.nn.weights import adapters
from raypar.nn.weights.state import MODEL, Form, State, require_fit
from raypar.rank.settling import settle
from raypar.rank.state import current

Box = tuple[tuple[int, int], ...]  # A start and a stop in each dimension.
Side = nn.Module | tuple[nn.Module, torch.optim.Optimizer] | None
ROUND_BYTES = 32 << 20  # About the most that a rank holds in buffers, unless one block is larger.
ALIGNMENT = 16  # Bytes. The largest element of any type.


class Move(NamedTuple):
    key: str
    box: Box
    source: int
    target: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size(stop - start for start, stop in self.box)


def reshard(source: Side, target: Side, *, link: str | None = None, merge: bool = False) -> None:
    """Copy one model's weights into another that is sharded differently. Call it on every rank.

    The two are on the same ranks, under layouts from `with_layout`. Or they are in two connected worlds: then both
    name the `link`, and each passes None for the other's side. `(model, optimizer)` pairs move the optimizer's too.
    With `merge`, a PEFT source gives a plain target its weights with the adapter added in.
    """
    if (source is None) + (target is None) != (link is not None):
        raise UsageError("Pass a source and a target; or across a link, this world's side and None for the other's.")
    group = current().link(link) if link is not None else current().group()
    old, new = _state(source), _state(target)
    if merge and old:
        if not is_peft(old.module) or old.has_optimizer:
            raise UsageError("merge=True is for a model from peft.get_peft_model, without its optimizer.")
        old.held = {MODEL + name: each for name, each in adapters.merged(old.module).items()}
    own = (old.describe(), old.extra_states()) if old else ({}, {})
    told = ops.all_objects(own, group)[::-1]
    settings = {key: value for each, _ in told for key, value in each.items()}
    extra_states = {key: value for _, each in told for key, value in each.items()}
    offer = Offer(agree(old.held, rank_of(old.module)).held if old else {}, group)
    answers = ops.all_objects(new and (new.mismatch(offer.forms, settings), list(new.held)), group)
    if not offer.forms or not any(answers):
        raise UsageError(f"Both worlds of link {link!r} passed the same side. One passes the source, one the target.")
    require_fit("The source", offer.forms, filter(None, answers))
    if new:
        new.expect(offer.forms)
    offer.deliver(new.held if new else {})
    if new:
        new.adopt(settings)
        new.set_extra_states(extra_states)


class Offer:
    """What the ranks of a group hold between them. All of them make it, and deliver it, together."""

    def __init__(self, held: Mapping[str, Held], group: ProcessGroup) -> None:
        self._group = group
        self._own = boxes_of(held, owned=True)
        listed = {key: (Form(each.shape, each.tensor.dtype), list(self._own[key])) for key, each in held.items()}
        self.forms: dict[str, Form] = {}
        self._holders: defaultdict[str, defaultdict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, theirs in enumerate(ops.all_objects(listed, group)):
            for key, (form, boxes) in theirs.items():
                self.forms[key] = form
                for box in boxes:
                    self._holders[key][box].append(rank)

    def deliver(self, wanted: Mapping[str, Held]) -> None:
        """Fill this rank's `wanted` tensors. Every rank works out the same moves, in the same order."""
        me = self._group.rank()
        room = boxes_of(wanted, owned=False)
        needs = ops.all_objects({key: list(boxes) for key, boxes in room.items()}, self._group)
        for moves in self._rounds(needs):
            for key, box, source, target in moves:
                if source == target == me:
                    view_of(room[key], box).copy_(view_of(self._own[key], box))
            if remote := [each for each in moves if each.source != each.target]:
                self._exchange(remote, room)

    def _exchange(self, moves: Sequence[Move], room: Mapping[str, Mapping[Box, Tensor]]) -> None:
        """One all-to-all of bytes. Sends and receives would take an NCCL communicator for each pair."""
        group = self._group
        me = self._group.rank()
        device = current().device if dist.get_backend(group) == "nccl" else torch.device("cpu")
        going, sent, leaving = self._buffer([(each.target, each) for each in moves if each.source == me], device)
        coming, received, arriving = self._buffer([(each.source, each) for each in moves if each.target == me], device)
        for move, slot in leaving:
            slot.copy_(view_of(self._own[move.key], move.box))
        dist.all_to_all_single(coming, going, received, sent, group=group)
        settle(current()._process)  # So that an abort leaves no garbage in the weights.
        for move, slot in arriving:
            view_of(room[move.key], move.box).copy_(slot)

    def _buffer(
        self, by_peer: Sequence[tuple[int, Move]], device: torch.device
    ) -> tuple[Tensor, list[int], list[tuple[Move, Tensor]]]:
        """Room for these moves in the order of their peers: all of it, each peer's bytes, and each move's place."""
        ordered = sorted(by_peer, key=lambda each: each[0])
        sizes = [-(-self._bytes(move) // ALIGNMENT) * ALIGNMENT for _, move in ordered]
        whole = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        totals = [0] * self._group.size()
        slots = []
        for (peer, move), part in zip(ordered, whole.split(sizes), strict=True):
            totals[peer] += len(part)
            slots.append((move, part[: self._bytes(move)].view(self.forms[move.key].dtype).view(move.shape)))
        return whole, totals, slots

    def _bytes(self, move: Move) -> int:
        return move.shape.numel() * self.forms[move.key].dtype.itemsize

    def _rounds(self, needs: Sequence[Mapping[str, Sequence[Box]]]) -> Iterator[list[Move]]:
        moves: list[Move] = []
        load = [0] * len(needs)
        for key in self.forms:
            for move in plan_moves(key, self._holders[key], [each.get(key, ()) for each in needs]):
                size = self._bytes(move)
                if moves and max(load[move.source], load[move.target]) + size > ROUND_BYTES:
                    yield moves
                    moves = []
                    load = [0] * len(needs)
                moves.append(move)
                load[move.source] += size
                load[move.target] += size
        yield moves


def plan_moves(key: str, holders: Mapping[Box, Sequence[int]], needs: Sequence[Iterable[Box]]) -> Iterator[Move]:
    """A rank takes what it can from itself, and replicas share the rest of the sending."""
    for target, boxes in enumerate(needs):
        for needed in boxes:
            for held, ranks in holders.items():
                common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(needed, held, strict=True))
                if all(start < stop for start, stop in common):
                    yield Move(key, common, target if target in ranks else ranks[target % len(ranks)], target)


def _state(side: Side) -> State | None:
    return None if side is None else State(*side) if isinstance(side, tuple) else State(side)


def boxes_of(held: Mapping[str, Held], owned: bool) -> dict[str, dict[Box, Tensor]]:
    def box(offsets: Any, data: Tensor) -> Box:
        return tuple((start, start + size) for start, size in zip(offsets, data.shape, strict=True))

    return {key: {box(*block): block.data for block in each.blocks(owned)} for key, each in held.items()}


def view_of(blocks: Mapping[Box, Tensor], box: Box) -> Tensor:
    outer = next(each for each in blocks if all(o[0] <= b[0] and b[1] <= o[1] for o, b in zip(each, box, strict=True)))
    return blocks[outer][tuple(slice(b[0] - o[0], b[1] - o[0]) for o, b in zip(outer, box, strict=True))]
