"""Carrying all but the shards of a stateful object to another layout.

What no call has changed is left as the constructor makes it there, since it may follow from the layout. What calls have
changed is carried over, and must be equal on the old ranks that differ only along the axes that change.
"""

from __future__ import annotations

import itertools
import marshal
import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from raypar.comm.records import digest
from raypar.errors import UsageError
from raypar.layout.geometry import Geometry
from raypar.layout.grid import DENSE_AXES
from raypar.worker.state import kinds
from raypar.worker.state.digests import ObjectDigests
from raypar.worker.state.object_graph import OWN, ObjectGraph, attribute_of
from raypar.worker.state.serializer import (
    PickleScope,
    StatePickler,
    StateUnpickler,
    StorageCollector,
    StorageReader,
    StoredTensor,
)
from raypar.worker.state.stateful_object import NamedContents, StatefulObject, stored_contents

Slot = tuple[Any, Hashable]  # A thing's name, or None for the stateful object itself; and a key of its contents.
# Ranks may differ in these. Only one rank of a replica reads its data.
_UNCOMPARED = kinds.UNDIGESTED | {kinds.DRAWS, "_reading"}
_REMOVED = "<removed>"
MOST_MERGED = 1024  # A longer dict or list is carried whole, if calls have changed any of its items.


class ChangedSlot(NamedTuple):
    """A slot that calls have changed since the constructor."""

    attribute: str
    is_inner: bool  # It is in a model, whose modules differ between stages.
    plain: bytes | None  # Its value, if it is inner and plain data.
    untouched: list[Any]  # Of a dict's or a list's items: the keys of those that are as the constructor made them.


class PortableState(NamedTuple):
    """One rank's part of an object, in a form that can be carried to another layout."""

    title: str
    strict: tuple[str, ...] | None  # As in its mark.
    changed: dict[Slot, ChangedSlot]
    digests: dict[Slot, int]  # Of the slots that ranks must agree on, if any has changed them.
    seeds: dict[Slot, int]  # For each random generator, the digest of its state as the constructor left it.
    depends_on: dict[str, set[str]]  # By attribute, in the order of `values`. See `StatePickler.depends_on`.
    weights: int  # As in `Baseline`.
    values: StoredTensor  # For each attribute, a pickle of the changed slots that are not `plain`.


class Baseline:
    """The digest of each slot of one object as its constructor left it, and the slots that have differed since."""

    def __init__(self, stateful: StatefulObject, scope: PickleScope, has_loaded: bool) -> None:
        """If the constructor `has_loaded` a checkpoint, it does not do so again, and its tensors are to be carried."""
        entries = [
            NamedContents(entry, kind := stateful.kind_of(entry), stored_contents(entry, kind, scope))
            for entry in stateful.named.values()
        ]
        slots = _slots(stateful, entries)
        self.digests = {slot: _digest(value, scope, kinds.UNDIGESTED) for slot, value in slots.items()}
        self.items = {slot: _item_digests(value, scope) for slot, value in slots.items() if slot[1] == kinds.ITEMS}
        # The digest of the names and shapes of the parameters, which shows whether another layout cuts them otherwise.
        shapes = [(name, tuple(weight.shape)) for root in stateful.roots for name, weight in root.named_parameters()]
        self.weights = zlib.crc32(repr(shapes).encode())
        self.changed: set[Slot] = {(None, name) for name in stateful.mark.attributes or ()}
        if has_loaded:
            self.changed |= {slot for slot in self.digests if slot[1] == kinds.VALUES and "." not in slot[0][1]}


def describe(
    stateful: StatefulObject,
    baseline: Baseline,
    survey: ObjectGraph,
    scope: PickleScope,
    entries: list[NamedContents],
    writer: StorageCollector,
) -> PortableState:
    """Find which slots calls have changed, and pickle those by attribute."""
    slots = _slots(stateful, entries)
    present = {None, *(stateful.names.get(id(entry.value)) for entry in entries)}
    slots |= {
        slot: _REMOVED for slot in (*baseline.digests, *baseline.changed) if slot not in slots and slot[0] in present
    }
    changed, digests = {}, {}
    values: defaultdict[str, dict[Slot, Any]] = defaultdict(dict)
    for slot, value in slots.items():
        name, key = slot
        node = survey.nodes.get(id(stateful.named.get(name)))
        attribute = attribute_of(key) if name is None else node.section.attribute if node else name[1].partition(".")[0]
        if attribute in stateful.loose or (node and node.parent and _is_list_of_groups(node.parent, scope)):
            continue
        is_inner = bool(
            node and (node.section.part != OWN or node.role or node.kind is kinds.MODULE or node.kind.is_inner)
        )
        if baseline.digests.get(slot) != _digest(value, scope, kinds.UNDIGESTED):
            baseline.changed.add(slot)
        if slot in baseline.changed:
            plain = pickle.dumps(value) if is_inner and _is_plain(value, key, scope) else None
            changed[slot] = ChangedSlot(attribute, is_inner, plain, _untouched(value, baseline.items.get(slot), scope))
            values[attribute] |= {} if changed[slot].plain else {slot: value}
        if key not in _UNCOMPARED and (not is_inner or (slot in changed and not changed[slot].plain)):
            digests[slot] = _digest(value, scope, _UNCOMPARED)
    pickler, depends_on = StatePickler(writer, scope), {}
    for attribute, own in values.items():
        pickler.depends_on = depends_on[attribute] = set[str]()
        pickler.shapes = []
        pickler.dump(own)
        if not all(changed[slot].is_inner for slot in own) and _follow_weights(pickler.shapes, stateful):
            depends_on[attribute].add("weights")
    pickler.dump(None)
    seeds = {slot: digest for slot, digest in baseline.digests.items() if slot[1] == kinds.DRAWS}
    strict = stateful.mark.attributes
    return PortableState(
        stateful.title, strict, changed, digests, seeds, depends_on, baseline.weights, pickler.stored()
    )


def changing_axes(old: Geometry, new: Geometry) -> list[str]:
    """List the axes whose sizes differ between two layouts."""
    return [axis for axis in DENSE_AXES if old._size(axis) != new._size(axis) or (axis == "pp" and old.vpp != new.vpp)]


def source_of(rank: int, old: Geometry, new: Geometry) -> int:
    """The old rank in the same place, along the axes that stay. A replica that stays is its own source."""
    at, changing = new.coords(rank), changing_axes(old, new)
    place = {axis: 0 if axis in changing else getattr(at, axis) for axis in DENSE_AXES} | {"dp": at.dp % old.dp}
    return old.ranks(**place)[0]


class Remapping:
    """All ranks' descriptions of one object. Making it raises unless they can be carried to the `new` layout."""

    def __init__(self, descriptions: Sequence[PortableState], old: Geometry, new: Geometry) -> None:
        self._descriptions, self._old, self._new = descriptions, old, new
        self._axes = changing_axes(old, new)
        self._only_dp = self._axes in ([], ["dp"]) and (old.ep, old._size("etp")) == (new.ep, new._size("etp"))
        self._dropped: set[str | Slot] = set()  # Attributes and slots that are no strict state, and cannot be carried.
        for first, *others in old.groups(*self._axes) if self._axes else ():
            for rank in others:
                self._compare(first, rank)
        for description in descriptions:
            for attribute, needs in description.depends_on.items():
                if "groups" in needs or ("shards" in needs and not self._only_dp):
                    self._refuse(
                        attribute, f"a call has made a part of {attribute} for this layout. Do that in the constructor."
                    )

    def entries(
        self, stateful: StatefulObject, baseline: Baseline, reader: StorageReader
    ) -> tuple[list[NamedContents], StateUnpickler]:
        """What to write into the object, which has just been built. `reader` is that of this rank's source."""
        source = self._descriptions[source_of(stateful.me.rank, self._old, self._new)]
        for attribute, needs in source.depends_on.items():
            if "weights" in needs and source.weights != baseline.weights:
                self._refuse(
                    attribute,
                    f"{attribute} holds copies of a model's parameters, and the model is now cut differently. Keep "
                    "them in a second model that the constructor makes, which is cut anew as the first is.",
                )
        values = {
            slot: pickle.loads(change.plain)
            for description in (*reversed(self._descriptions), source)
            for slot, change in description.changed.items()
            if change.plain and change.attribute not in self._dropped
        }
        attribute = ""

        def resolve(name: Any, cls: type | None) -> Any:
            """A dropped attribute is read only to get past it, and must not touch a tensor that has another size now."""
            if attribute not in self._dropped:
                return stateful.find(name, cls)
            found = stateful.named.get(name)
            return Tensor() if found is None or isinstance(found, Tensor) else found

        unpickler = StateUnpickler(source.values, reader, resolve)
        for attribute in source.depends_on:
            starts, own = len(unpickler.starts), unpickler.load()
            if attribute in self._dropped:
                del unpickler.starts[starts:]
            else:
                values |= {slot: value for slot, value in own.items() if slot not in self._dropped}
        for slot, change in source.changed.items():
            if change.untouched and slot in values and slot[0] in stateful.named:
                _merge_items(values[slot], stateful.named[slot[0]], change.untouched, slot[0][1])
        baseline.changed |= values.keys()
        by_name: defaultdict[Any, dict[Hashable, Any]] = defaultdict(dict, {None: {}})
        for (name, key), value in values.items():
            by_name[name][key] = value
        entries = []
        for name, own in reversed(by_name.items()):
            if name is None or name in stateful.named:  # A stage has only some of the modules.
                entries.append(self._entry(stateful, baseline, name, own))
        return entries, unpickler

    def _entry(
        self, stateful: StatefulObject, baseline: Baseline, name: Any, own: dict[Hashable, Any]
    ) -> NamedContents:
        """Merge the carried slots of one thing into what the constructor has given it."""
        value = stateful.instance if name is None else stateful.named[name]
        kind = stateful.root_kind if name is None else stateful.kind_of(value)
        contents = {
            key: inner
            for key, inner in (kind.read(value) | own).items()
            if not (isinstance(inner, str) and inner == _REMOVED)
        }
        if isinstance(saved := own.get(kinds.VALUES), Tensor) and saved.shape != contents["<shape>"]:
            raise UsageError(f"{name[1]} is outside any module, and its shape depends on the layout.")
        if kind is kinds.RANDOM and (seed := self._own_seed(stateful.me.rank, (name, kinds.DRAWS), baseline, contents)):
            kinds.reseed(value, seed)
            return NamedContents(value, kind, kind.read(value))
        return NamedContents(value, kind, contents)

    def _own_seed(self, rank: int, slot: Slot, baseline: Baseline, contents: Any) -> int | None:
        """Return a new seed for a generator that the constructor seeded unlike the source's, so that they still differ."""
        source = source_of(rank, self._old, self._new)
        is_same_place = tuple(self._old.coords(source))[:4] == tuple(self._new.coords(rank))[:4]
        if is_same_place or baseline.digests[slot] == self._descriptions[source].seeds.get(slot):
            return None
        return digest(f"{baseline.digests[slot]} {contents}") >> 2

    def _compare(self, first: int, second: int) -> None:
        """Refuse or drop what calls have left different on two ranks that the new layout merges."""
        ours, theirs = self._descriptions[first], self._descriptions[second]
        for slot, change in (ours.changed | theirs.changed).items():
            if ours.digests.get(slot) == theirs.digests.get(slot):
                continue
            is_structure = isinstance(slot[1], tuple)
            if self._only_dp and not is_structure and (change.is_inner or not self._is_strict(change.attribute)):
                continue
            if change.is_inner and not is_structure and ours.strict is not None:
                self._dropped.add(slot)
                continue
            key = attribute_of(slot[1])
            path = key if slot[0] is None else slot[0][1] if key.startswith("<") else f"{slot[0][1]}.{key}"
            self._refuse(
                change.attribute,
                f"{path} differs between ranks {first} and {second}. Keep it equal on all ranks, or name it in "
                "stateful(rebuilt=[...]). Shards are cut anew only in modules and optimizers that the constructor has made.",
            )

    def _is_strict(self, attribute: str) -> bool:
        return (strict := self._descriptions[0].strict) is None or attribute in strict

    def _refuse(self, attribute: str, why: str) -> None:
        """Raise for an attribute that must be state. Any other is left as the constructor makes it."""
        is_trained = any("optimizer" in description.depends_on.get(attribute, ()) for description in self._descriptions)
        if self._is_strict(attribute) or is_trained:
            raise UsageError(why)
        self._dropped.add(attribute)


def _slots(stateful: StatefulObject, entries: Sequence[NamedContents]) -> dict[Slot, Any]:
    named = ((stateful.names.get(id(entry.value)), entry) for entry in entries if entry.kind.write is not None)
    parts = itertools.chain(
        [(None, stateful.contents())], ((name, contents.contents) for name, contents in named if name)
    )
    return {(name, key): value for name, contents in parts for key, value in contents.items()}


def _item_digests(items: Any, scope: PickleScope) -> dict[Any, int]:
    """Return the digest of each item of a short dict or list, by its key."""
    if isinstance(items, set) or len(items) > MOST_MERGED:
        return {}
    pairs = items.items() if isinstance(items, dict) else enumerate(items)
    return {key: _digest(value, scope, kinds.UNDIGESTED) for key, value in pairs if type(key) in (str, int)}


def _untouched(items: Any, at_birth: dict[Any, int] | None, scope: PickleScope) -> list[Any]:
    """The keys of the items that no call has changed. In a list that has changed its length, none keeps its meaning."""
    if not at_birth or (isinstance(items, list) and len(items) != len(at_birth)):
        return []
    return [key for key, now in _item_digests(items, scope).items() if at_birth.get(key) == now]


def _merge_items(carried: Any, built: Any, untouched: list[Any], path: str) -> None:
    """Give a carried dict or list the constructor's new values for its `untouched` items, as attributes get them."""
    if isinstance(carried, list) and len(carried) != len(built):
        raise UsageError(f"calls have changed {path}, and its length depends on the layout.")
    for key in untouched:
        if isinstance(carried, list) or key in built:
            carried[key] = built[key]
        else:
            del carried[key]


def _follow_weights(shapes: Sequence[tuple[int, ...]], stateful: StatefulObject) -> bool:
    """Whether tensors of these shapes look like copies of the parameters, as an average's or the best weights do."""
    weights = [list(root.parameters()) for root in stateful.roots]
    known = {tuple(weight.shape) for weight in itertools.chain(*weights)}
    trained = [[weight for weight in model if weight.requires_grad] for model in weights]
    flat = {(sum(weight.numel() for weight in model),) for model in (*weights, *trained) if model}
    return sum(len(shape) for shape in shapes if shape in known) > 1 or not flat.isdisjoint(shapes)


def _is_list_of_groups(node: Any, scope: PickleScope) -> bool:
    """An optimizer's settings go with its shards, by the parameters' names."""
    return bool(node.key == "param_groups" and node.parent and id(node.parent.value) in scope.cut_anew)


def _is_plain(value: Any, key: Hashable, scope: PickleScope) -> bool:
    try:
        return (
            id(value) not in scope.names and key not in (kinds.DRAWS, kinds.HOOK_IDS) and bool(marshal.dumps(value, 2))
        )
    except ValueError:
        return False


def _digest(value: Any, scope: PickleScope, skipped: Container[Hashable]) -> int:
    """Things with names count by those alone, and an optimizer whose state is stored as shards by its settings."""
    if isinstance(value, kinds.TensorValues):
        value = value.tensor.detach()
    try:
        plain: Any = scope.names.get(id(value), value)
        return zlib.crc32(marshal.dumps(plain, 2))
    except ValueError:

        def kind_of(held: Any) -> kinds.ObjectKind:
            kind = kinds.kind_of(held)
            return kinds.OPTIMIZER_SETTINGS if kind is kinds.OPTIMIZER and id(held) in scope.cut_anew else kind

        survey = ObjectGraph([{"": value}], scope.names, kind_of=kind_of, most_items=math.inf, skipped=skipped)
        digests = ObjectDigests(survey, with_values=True, most_bytes=math.inf).digests
        return zlib.crc32(repr([digest[:2] for digest in digests.values()]).encode())
