"""A few numbers for each attribute, which show whether a call has changed it, and whether a replay has reached it."""

from __future__ import annotations

import itertools
import marshal
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.ipc.tensors import wait_for_copy
from raypar.nn.checks.fingerprints import are_alike, read_together, sketch, strongly_folded
from raypar.patches import torch_internals
from raypar.patches.torch_internals import DisableTorchFunction, local_part
from raypar.rank.partial_tensor import Part
from raypar.worker.state.object_graph import LEAST_ADDRESS, ObjectGraph

WHOLE_BYTES = 64 << 20  # A model's tensors are read whole up to this size in all, and so are the others.
WINDOW = 1024  # Otherwise so many elements of each are.
MOST_NODES = 16
SLACK = 10  # A replayed step that rounds differently may be off by so many times `fingerprints.ROUNDING`.

Key = tuple[str, str]  # A section's attribute and part.


class Digest(NamedTuple):
    """The digest of one section of an object."""

    plain: int  # Of all but the tensors' values.
    values: int | None  # None if it has no tensors, or they were not read.
    sketches: dict[str, list[float]]  # By role. Empty if a replay must be exact.
    floats: dict[int, Any]  # Those that the call has changed, by their number in the section.


class ObjectDigests:
    """The digests of one object at one moment. It keeps nothing of that object alive."""

    def __init__(
        self, survey: ObjectGraph, with_values: bool, may_round: bool = False, most_bytes: float = WHOLE_BYTES
    ) -> None:
        sections = survey.sections
        self.is_whole = survey.is_whole  # Whether any change would show, given the next.
        self.samples_weights = False  # Then a write to a part of one shows only if torch has counted it.
        tokens = {key: _without_addresses(section.tokens) for key, section in sections.items()}
        self.marks = {key: hash((*section.marks, *tokens[key][1])) for key, section in sections.items()}
        self.floats = {key: [value for _, _, value in section.floats] for key, section in sections.items()}
        tensors = [pair for section in sections.values() for pair in section.tensors]
        self.weights = {id(tensor) for role, tensor in tensors if role == "weights"}
        self.awaits_backward = any(_awaits_backward(tensor) for role, tensor in tensors if not role and tensor.grad_fn)
        values, sketches = self._read_tensors(survey, may_round, most_bytes) if with_values else ({}, {})
        self.digests = {
            key: Digest(zlib.crc32(marshal.dumps(plain, 2)), values.get(key), sketches.get(key, {}), {})
            for key, (plain, _) in tokens.items()
        }

    def since(self, earlier: ObjectDigests) -> dict[Key, Digest]:
        """Return the digests for the log, with the floats that differ from the `earlier` ones."""
        found = {}
        for key, digest in self.digests.items():
            before = dict(enumerate(earlier.floats.get(key, ())))
            changed = {at: value for at, value in enumerate(self.floats[key]) if before.get(at) != value}
            found[key] = digest._replace(floats=changed)
        return found

    def adopt(self, key: Key, later: ObjectDigests) -> None:
        """Take a section from a `later` reading, which may have read no values."""
        if key in later.digests:
            self.digests[key], self.marks[key], self.floats[key] = (
                later.digests[key],
                later.marks[key],
                later.floats[key],
            )
        else:
            del self.digests[key]

    def changes(self, earlier: ObjectDigests) -> Iterator[Key]:
        """Yield the sections that differ. Values count only where both have read them."""
        for key in {**earlier.digests, **self.digests}:
            old, new = earlier.digests.get(key), self.digests.get(key)
            if (
                not old
                or not new
                or old.plain != new.plain
                or earlier.marks[key] != self.marks[key]
                or (new.values is not None and old.values != new.values)
            ):
                yield key

    def _read_tensors(
        self, survey: ObjectGraph, may_round: bool, most_bytes: float
    ) -> tuple[dict[Key, int], dict[Key, Any]]:
        """Return each section's checksum of its tensors, and their sketches if a replay may round differently."""
        with torch.no_grad(), DisableTorchFunction():
            found = [
                (key, role, local)
                for key, section in survey.sections.items()
                for role, tensor in section.tensors
                if (local := self._plain(tensor)) is not None
            ]
            self.samples_weights = sum(tensor.nbytes for _, role, tensor in found if role) > most_bytes
            samples_others = sum(tensor.nbytes for _, role, tensor in found if not role) > most_bytes
            self.is_whole &= not samples_others
            groups: defaultdict[tuple[Key, str, Any, bool], list[Tensor]] = defaultdict(list)
            for key, role, candidate in found:
                is_sampled = (self.samples_weights if role else samples_others) and candidate.numel() > WINDOW
                groups[key, role, candidate.dtype, candidate.is_cpu].append(
                    _window(candidate) if is_sampled else candidate
                )
            folds, drawn = [], []
            for tensors in groups.values():
                folds.append(strongly_folded(flat := torch_internals.flatten_dense_tensors(tensors)))
                drawn += [sketch(flat if flat.is_complex() else flat.float())] if may_round else []
            values: dict[Key, int] = {}
            for (key, *_), fold in zip(groups, read_together(folds), strict=True):
                values[key] = zlib.crc32(bytes(fold), values.get(key, 0))
            sketches: defaultdict[Key, dict[str, list[float]]] = defaultdict(dict)
            for (key, role, dtype, is_cpu), numbers in zip(groups, read_together(drawn), strict=False):
                sketches[key][f"{role} {dtype} {is_cpu}"] = numbers
            return values, sketches

    def _plain(self, tensor: Tensor) -> Tensor | None:
        """Return a tensor's local, dense values; or None if they cannot be read."""
        local: Tensor = local_part(tensor)
        if type(local) not in (Tensor, nn.Parameter, Part) or local.is_quantized:
            self.is_whole = False
            return None
        wait_for_copy(local)
        return None if local.is_meta else local if local.layout is torch.strided else local.to_dense()


def put_floats(survey: ObjectGraph, committed: Mapping[Key, Digest | None]) -> bool:
    """Give floats and dates the values that the call first left, since they may be a clock's. Says if any differed."""
    has_differed = False
    for key, digest in committed.items():
        slots = survey.sections[key].floats if key in survey.sections else []
        for at, value in digest.floats.items() if digest else ():
            if at < len(slots) and slots[at][2] != value:
                slots[at][0][slots[at][1]] = value
                has_differed = True
    return has_differed


def is_rounding(first: Digest, second: Digest, steps: int) -> bool:
    """Whether a call with so many of an optimizer's steps may have given either, by rounding alone."""
    if not first.sketches or first.sketches.keys() != second.sketches.keys():
        return False
    slack = SLACK * max(1, steps)
    return all(are_alike([own[0] * slack, *own[1:]], second.sketches[role]) for role, own in first.sketches.items())


def _without_addresses(tokens: list[Any]) -> tuple[list[Any], list[int]]:
    """Split the tokens into those that are the same in any process, and the `id()`s that an object has noted."""
    if addresses := [token for token in tokens if type(token) is int and token > LEAST_ADDRESS]:
        tokens = [token for token in tokens if type(token) is not int or token <= LEAST_ADDRESS]
    return tokens, addresses


def _awaits_backward(tensor: Tensor) -> bool:
    """Whether the nearest tensor that its graph has saved is still there. A backward pass frees those."""
    nodes = [tensor.grad_fn]
    for node in itertools.islice(nodes, MOST_NODES):
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            try:
                if getattr(getattr(node, name), "data", None) is not None:
                    return True
            except RuntimeError:
                return False
        nodes += [node for node, _ in node.next_functions if node]  # type: ignore[union-attr]
    return False


def _window(tensor: Tensor) -> Tensor:
    """Return `WINDOW` elements from the middle of a tensor."""
    if tensor.is_contiguous():
        return tensor.as_strided((WINDOW,), (1,), tensor.storage_offset() + (tensor.numel() - WINDOW) // 2)
    flat = (tensor if tensor.ndim == 1 else tensor[len(tensor) // 2]).reshape(-1)
    return flat[max(0, len(flat) - WINDOW) // 2 :][:WINDOW]
