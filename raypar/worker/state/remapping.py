"""Reading a snapshot under another layout, by `nn`'s description of the shards.

Modules, their gradients and their optimizers are cut anew. Other state must be equal on all ranks, or, if only dp
changes, on all replicas.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import CheckpointError, UsageError
from raypar.layout.geometry import Geometry
from raypar.nn.core import ops
from raypar.nn.core.digests import digest_of
from raypar.nn.core.fingerprints import ROUNDING, read_together
from raypar.nn.core.inventory import Held, without_wrappers
from raypar.nn.weights.catalog import Box, boxes_of, overlap, view_of
from raypar.nn.weights.state import MODEL, OPTIMIZER, Form, State, require_fit
from raypar.rank.context import Rank
from raypar.worker.state.attributes import Attributes
from raypar.worker.state.pickling import Reader, Stored, Writer

GRADIENT = "gradient/"
SAMPLES = 4  # Along each dimension of a block.


class Piece(NamedTuple):
    stored: Stored
    sample: list[float]  # For comparing copies. Empty if they may differ.


class Shards(NamedTuple):
    """One rank's part of a module or an optimizer."""

    forms: dict[str, Form]
    pieces: dict[str, dict[Box, Piece]]
    small: bytes  # Pickled dicts, by name: of an optimizer's settings, or a module's extra states and flags.


class Description(NamedTuple):
    """One rank's part of an object. Its dicts are by path."""

    name: str
    shards: dict[str, Shards]
    digests: dict[str, int]  # Of the rest.
    shapes: dict[str, torch.Size]  # Of the tensors outside modules, as the constructor made them.
    problem: str


def describe(attributes: Attributes, rest: Mapping[str, Any], writer: Writer) -> Description:
    """A problem is raised only once the description is used."""
    names = {id(each): name for name, each in attributes.references().items()}
    digests = {path: digest_of(value, names) for path, value in rest.items()}
    try:
        shards = {path: _shards(state, writer) for path, state in _states(attributes)}
    except UsageError as error:
        return Description(attributes.name, {}, digests, attributes.shapes, str(error))
    return Description(attributes.name, shards, digests, attributes.shapes, "")


def counterpart(rank: int, layout: Geometry, old: Geometry) -> int | None:
    """If the layouts differ only in dp: the old rank in the same place of the same replica, or else of another."""
    if replace(old._plain(), dp=layout.dp) != layout._plain():
        return None
    at = layout.coords(rank)
    return old.ranks(tp=at.tp, cp=at.cp, pp=at.pp, dp=at.dp % old.dp)[0]


class Merged:
    """All ranks' descriptions of one object. Making it raises unless they can be mapped to the `new` layout."""

    def __init__(self, descriptions: Sequence[Description], old: Geometry, new: Geometry) -> None:
        self._descriptions = descriptions
        self._old = old
        self._what = f"The state of {descriptions[0].name}"
        self._refusal = f"{self._what} cannot be mapped from {old} to {new}:"
        if problem := next(filter(None, (each.problem for each in descriptions)), None):
            raise UsageError(f"{self._refusal} {problem}")
        only_dp = counterpart(0, new, old) is not None
        for rank, each in enumerate(descriptions):
            first = old.group_of(rank, "dp")[0] if only_dp else 0
            for path in each.digests.keys() | descriptions[first].digests.keys():
                if each.digests.get(path) != descriptions[first].digests.get(path):
                    raise UsageError(
                        f"{self._refusal} {path.lstrip('.')} differs between ranks {first} and {rank}. Keep it equal on "
                        "all ranks, or make it a parameter or buffer of a module that raypar.nn has sharded."
                    )
        self._forms: defaultdict[str, dict[str, Form]] = defaultdict(dict)  # By path.
        self._holders: defaultdict[tuple[str, str], dict[Box, list[int]]] = defaultdict(dict)  # By path and key.
        for rank, each in enumerate(descriptions):
            for path, shards in each.shards.items():
                self._forms[path] |= shards.forms
                for key, pieces in shards.pieces.items():
                    for box in pieces:
                        self._holders[path, key].setdefault(box, []).append(rank)
                        self._require_alike(path, key, box, self._holders[path, key][box][0], rank)

    def load(self, attributes: Attributes, readers: Sequence[Reader], me: Rank, source: int) -> None:
        """Fill the modules and optimizers. `source` is the old rank that the rest of the state is to come from."""
        if attributes.shapes != self._descriptions[source].shapes:
            raise UsageError(f"{self._refusal} it has a tensor outside any module whose shape depends on the layout.")
        for path, state in _states(attributes):
            forms = self._forms[path]
            small: defaultdict[str, dict[str, Any]] = defaultdict(dict)
            for each, reader in reversed(list(zip(self._descriptions, readers, strict=True))):
                for kind, values in reader.loads(each.shards[path].small, {}).items() if path in each.shards else ():
                    small[kind] |= values
            if state.has_optimizer:
                state.expect(forms)
                self._fill(path, _with_prefix(state.held, OPTIMIZER), readers, me)
                state.adopt(small["settings"])
                continue
            require_fit(self._what, forms, ops.all_objects((state.mismatch(forms, {}), state.keys()), me.group()))
            for key, held in state.held.items():
                held.tensor.requires_grad_(small["trained"][key])
                if _gradient_key(key) in forms:
                    held.tensor.grad = torch.empty_like(held.tensor)
            self._fill(path, state.held | _gradients(state), readers, me)
            state.set_extra_states(small["extra"])
            for name, module in state.module.named_modules():
                if (flag := small["training"].get(without_wrappers(name))) is not None and flag != module.training:
                    module.train(flag)

    @torch.no_grad()
    def _fill(self, path: str, wanted: Mapping[str, Held], readers: Sequence[Reader], me: Rank) -> None:
        for key, blocks in boxes_of(wanted, owned=False).items():
            missing = sum(each.numel() for each in blocks.values())
            for needed, (box, ranks) in itertools.product(blocks, self._holders[path, key].items()):
                if (common := overlap(needed, box)) is not None:
                    source = me.rank if me.rank in ranks else ranks[me.rank % len(ranks)]
                    stored = readers[source].view(self._descriptions[source].shards[path].pieces[key][box].stored)
                    missing -= view_of(blocks, common).copy_(view_of({box: stored}, common)).numel()
            if missing:
                raise CheckpointError(f"{self._refusal} only some ranks had their part of {path}'s {key}.")

    def _require_alike(self, path: str, key: str, box: Box, first: int, second: int) -> None:
        """Replicas agree in every bit, and other copies up to rounding."""
        ours, theirs = (self._descriptions[each].shards[path].pieces[key][box].sample for each in (first, second))
        tolerance = 0 if second in self._old.group_of(first, "dp") else ROUNDING * math.hypot(*ours)
        if math.dist(ours, theirs) > tolerance:
            remedy = "Reduce the gradients first." if key.startswith(GRADIENT) else "Shard the model with raypar.nn."
            raise UsageError(f"{self._refusal} {path}'s {key} differs between ranks {first} and {second}. {remedy}")


def _states(attributes: Attributes) -> Iterator[tuple[str, State]]:
    """The modules come first."""
    for path, module in attributes.modules.items():
        yield path, State(module)
    for path, optimizer in attributes.optimizers.items():
        trained = {each for group in optimizer.param_groups for each in group["params"]}
        owners = [
            each for name, each in attributes.modules.items() if trained & {*attributes.parameters[name].values()}
        ]
        yield path, State(owners[0] if len(owners) == 1 else nn.ModuleList(owners), optimizer)


def _shards(state: State, writer: Writer) -> Shards:
    state.require_complete()
    if state.has_optimizer:
        small: dict[str, Any] = {"settings": state.describe()}
        held = _with_prefix(state.held, OPTIMIZER)
    else:
        small = {
            "extra": state.extra_states(),
            "trained": {key: each.tensor.requires_grad for key, each in state.held.items()},
            "training": {without_wrappers(name): each.training for name, each in state.module.named_modules()},
        }
        held = state.held | _gradients(state)
    buffers = {
        key for key, each in state.held.items() if key.startswith(MODEL) and not isinstance(each.tensor, nn.Parameter)
    }
    blocks = boxes_of(held, owned=True)
    samples = iter(
        read_together([_sample(data) for key in blocks if key not in buffers for data in blocks[key].values()])
    )
    pieces = {
        key: {box: Piece(writer.add(data), [] if key in buffers else next(samples)) for box, data in own.items()}
        for key, own in blocks.items()
    }
    forms = {key: Form(each.shape, each.tensor.dtype) for key, each in held.items()}
    return Shards(forms, pieces, writer.dumps(small, {}))


def _gradients(state: State) -> dict[str, Held]:
    with_grad = ((key, each) for key, each in state.held.items() if each.tensor.grad is not None)
    return {_gradient_key(key): each._replace(tensor=each.tensor.grad.to_dense()) for key, each in with_grad}  # type: ignore[union-attr]


def _gradient_key(key: str) -> str:
    return GRADIENT + key.removeprefix(MODEL)


def _with_prefix(held: Mapping[str, Held], prefix: str) -> dict[str, Held]:
    return {key: each for key, each in held.items() if key.startswith(prefix)}


def _sample(block: Tensor) -> Tensor:
    values = block[tuple(slice(None, None, size // SAMPLES + 1) for size in block.shape)].flatten()
    return (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
