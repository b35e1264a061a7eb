"""A stateful object's modules and optimizers, in the form that checkpoints have too: blocks of the whole tensors.

A restore fills them from whichever blocks it is given. Those are the rank's own, or under another layout all ranks'.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import CheckpointError, UsageError
from raypar.layout.geometry import Geometry
from raypar.nn.checks.fingerprints import ROUNDING, read_together
from raypar.nn.checks.replicas import disagreement
from raypar.nn.collectives import mappings
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import LocalShard
from raypar.nn.training.slices import Slicing, gradient_of, set_local_gradients, slicing_of
from raypar.nn.weights.catalog import Box, boxes_of, overlap, view_of
from raypar.nn.weights.state import MODEL, OPTIMIZER, ModelState, TensorMeta, require_fit
from raypar.patches.torch_internals import local_part
from raypar.rank.context import Rank
from raypar.worker.state import kinds
from raypar.worker.state.object_graph import ObjectGraph
from raypar.worker.state.serializer import (
    PickleScope,
    StatePickler,
    StateUnpickler,
    StorageCollector,
    StorageReader,
    StoredTensor,
    has_ordinary_gradient,
    is_plain,
)

GRADIENT = "gradient/"
SAMPLES = 4  # Along each dimension of a block.


class StoredBlock(NamedTuple):
    """One block of one tensor, in a snapshot."""

    stored: StoredTensor
    is_owned: bool  # The pieces of any two ranks that are so are either the same or apart.
    sample: list[float]  # For comparing copies. Empty if they may differ, or will not be compared.


class StoredShards(NamedTuple):
    """One rank's part of a module or an optimizer."""

    forms: dict[str, TensorMeta]
    pieces: dict[str, dict[Box, StoredBlock]]
    small: StoredTensor  # A pickled dict by name: of an optimizer's settings, or of a module's extra states.
    scattered: frozenset[str]  # The keys of the gradients of which the rank has only its slice.


def states_in(survey: ObjectGraph) -> dict[str, ModelState]:
    """By path, with the modules first. One that `ModelState` cannot describe is stored as any other object is."""
    modules = {
        path: module
        for path, module in survey.roots().items()
        if all(is_plain(local_part(tensor)) for tensor in (*module.parameters(), *module.buffers()))
    }
    found = {path: ModelState(module) for path, module in modules.items()}
    for node in survey.nodes.values():
        if node.kind is kinds.OPTIMIZER and not node.is_temporary:
            trained = {parameter for group in node.value.param_groups for parameter in group["params"]}
            owners = [module for module in modules.values() if not trained.isdisjoint(module.parameters())]
            held = {parameter for owner in owners for parameter in owner.parameters()}
            if held >= trained and _is_by_parameter(kinds.slots_of(node.value), trained):
                found[node.path] = ModelState(owners[0] if len(owners) == 1 else nn.ModuleList(owners), node.value)
    return found


def covered_by(states: Mapping[str, ModelState]) -> set[int]:
    """The ids of the tensors and optimizers whose values these store."""
    tensors = {
        id(shard.tensor) for state in states.values() if not state.has_optimizer for shard in state.held.values()
    }
    return tensors | {id(state.optimizer) for state in states.values() if state.has_optimizer}


def store(state: ModelState, writer: StorageCollector, with_samples: bool) -> StoredShards:
    """Add the blocks of a module or an optimizer to a snapshot."""
    small = state.describe(on_cpu=False) if state.has_optimizer else state.extra_states()
    held = _with_prefix(state.held, OPTIMIZER) if state.has_optimizer else state.held | _gradients(state)
    blocks, owned = boxes_of(held, owned=False), boxes_of(held, owned=True)
    is_buffer = {
        key: key.startswith(MODEL) and not isinstance(shard.tensor, nn.Parameter) for key, shard in held.items()
    }
    places = [(key, box) for key in owned if with_samples and not is_buffer[key] for box in owned[key]]
    samples = dict(zip(places, read_together([_sample(owned[key][box]) for key, box in places]), strict=True))
    pieces = {
        key: {
            box: StoredBlock(writer.add(data), box in owned[key], samples.get((key, box), []))
            for box, data in own.items()
        }
        for key, own in blocks.items()
    }
    (pickler := StatePickler(writer, PickleScope({}))).dump(small)
    forms = {key: TensorMeta(shard.shape, shard.tensor.dtype) for key, shard in held.items()}
    scattered = frozenset(key for key, shard in held.items() if key.startswith(GRADIENT) and shard.within)
    return StoredShards(forms, pieces, pickler.stored(), scattered)


class SnapshotBlocks:
    """Where the blocks of one object's modules and optimizers are, among the parts of a snapshot."""

    def __init__(self, title: str, parts: Mapping[int, Mapping[str, StoredShards]], old: Geometry | None) -> None:
        """`parts` is by rank and path. With an `old` layout it has all ranks', and this raises if their copies differ."""
        self._title, self._parts, self._old = title, parts, old
        self._forms: defaultdict[str, dict[str, TensorMeta]] = defaultdict(dict)  # By path.
        self._holders: defaultdict[tuple[str, str], dict[Box, list[int]]] = defaultdict(dict)  # By path and key.
        for rank, part in parts.items():
            for path, shards in part.items():
                self._forms[path] |= shards.forms
                for key, pieces in shards.pieces.items():
                    for box in (box for box, piece in pieces.items() if piece.is_owned or old is None):
                        self._holders[path, key].setdefault(box, []).append(rank)
        for (path, key), by_box in self._holders.items() if old else ():
            for box, ranks in by_box.items():
                self._require_alike(path, key, {rank: parts[rank][path].pieces[key][box].sample for rank in ranks})

    def require_fit(self, states: Mapping[str, ModelState], me: Rank) -> None:
        """Raise unless the models that were built under a new layout take just the stored tensors.

        Call it on every rank, though stages may hold different modules.
        """
        own = {
            path: (state.mismatch(self._forms[path], {}), state.keys())
            for path, state in states.items()
            if path in self._forms and not state.has_optimizer
        }
        by_rank = mappings.all_objects(own, me.group())
        for path in sorted({path for rank_answers in by_rank for path in rank_answers}):
            answers = [rank_answers.get(path, (None, [])) for rank_answers in by_rank]
            require_fit(f"The state of {self._title}", self._forms[path], answers)

    def fill(self, path: str, state: ModelState, readers: Mapping[int, StorageReader], me: Rank) -> None:
        """Write the stored values into one module or optimizer."""
        if path not in self._forms:
            raise CheckpointError(f"The snapshot of {self._title} has no {path}.")
        forms = self._forms[path]
        small: dict[str, Any] = {}
        for rank in sorted(self._parts, key=lambda rank: (rank == me.rank, -rank)):
            if path in self._parts[rank]:
                small |= StateUnpickler(self._parts[rank][path].small, readers[rank], lambda name, cls: None).load()
        if state.has_optimizer:
            state.expect(forms)
            self._copy(path, _with_prefix(state.held, OPTIMIZER), readers, me)
            return state.put(small)
        scattered = {key for part in self._parts.values() if path in part for key in part[path].scattered}
        slicings, empty = {}, {}
        for key, held in state.held.items():
            if (form := forms.get(_gradient_key(key))) is not None:
                held.tensor.grad = None  # So that the device never holds it twice.
                slicing = slicing_of(held, rank_of(state.module)) if _gradient_key(key) in scattered else Slicing()
                slicings[held.tensor] = slicing
                empty[held.tensor] = torch.empty_like(slicing.of(held.tensor), dtype=form.dtype)
        set_local_gradients(empty, slicings)
        self._copy(
            path,
            state.held | {key: gradient for key, gradient in _gradients(state).items() if key in forms},
            readers,
            me,
        )
        state.set_extra_states(small)

    @torch.no_grad()
    def _copy(
        self, path: str, wanted: Mapping[str, LocalShard], readers: Mapping[int, StorageReader], me: Rank
    ) -> None:
        """Fill each wanted block from the stored ones that overlap it, taking this rank's own first."""
        for key, blocks in boxes_of(wanted, owned=False).items():
            missing = sum(block.numel() for block in blocks.values())
            for needed, (box, ranks) in itertools.product(blocks, self._holders[path, key].items()):
                if (common := overlap(needed, box)) is not None:
                    source = me.rank if me.rank in ranks else ranks[me.rank % len(ranks)]
                    stored = readers[source].view(self._parts[source][path].pieces[key][box].stored)
                    with torch.inference_mode(blocks[needed].is_inference()):
                        missing -= view_of(blocks, common).copy_(view_of({box: stored}, common)).numel()
            if missing:
                raise CheckpointError(
                    f"In the snapshot of {self._title}, only some ranks had their part of {path}'s {key}."
                )

    def _require_alike(self, path: str, key: str, samples: Mapping[int, list[float]]) -> None:
        """Raise unless the ranks' samples of one block agree, as copies must."""
        assert self._old is not None
        prints = {rank: (hash(tuple(own)), [ROUNDING * math.hypot(*own), *own]) for rank, own in samples.items()}
        if pair := disagreement(prints, self._old):
            first, second = sorted(pair)
            remedy = "Reduce the gradients first." if key.startswith(GRADIENT) else "Shard the model with raypar.nn."
            raise UsageError(f"{path}'s {key} differs between ranks {first} and {second}. {remedy}")


def _is_by_parameter(state: Mapping[Any, Any], trained: set[Tensor]) -> bool:
    """Whether an optimizer's state is as AdamW's is: for each parameter a dict, whose large tensors lie beside it."""
    return all(
        isinstance(parameter, Tensor)
        and parameter in trained
        and type(slots) is dict
        and all(
            isinstance(name, str)
            and (
                not isinstance(slot, Tensor)
                or not slot.ndim
                or (is_plain(local_part(slot)) and slot.device == parameter.device)
            )
            for name, slot in slots.items()
        )
        for parameter, slots in state.items()
    )


def _gradients(state: ModelState) -> dict[str, LocalShard]:
    with_grad = ((key, shard) for key, shard in state.held.items() if has_ordinary_gradient(shard.tensor))
    return {_gradient_key(key): gradient_of(shard) for key, shard in with_grad}


def _gradient_key(key: str) -> str:
    return GRADIENT + key.removeprefix(MODEL)


def _with_prefix(held: Mapping[str, LocalShard], prefix: str) -> dict[str, LocalShard]:
    return {key: shard for key, shard in held.items() if key.startswith(prefix)}


def _sample(block: Tensor) -> Tensor:
    """Pick a few evenly spaced elements of a block."""
    values = block[tuple(slice(None, None, size // SAMPLES + 1) for size in block.shape)].flatten()
    return (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
