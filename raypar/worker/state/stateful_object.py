"""One stateful object on one rank: what it holds, storing that, and putting it back.

All that the constructor has made gets a *name*, which is its path from the object. A restore writes into the things of
those names, whether they are the same ones or the constructor has made them again. So whatever else points to them,
such as DDP's buckets or a compiled graph, stays right. What a call has made since is pickled, and comes back as a copy.
"""

from __future__ import annotations

import inspect
import io
import pickle
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

from ray import cloudpickle
from torch import Tensor, nn
from torch.optim import Optimizer

from raypar.errors import CheckpointError, UsageError, describe_exception, did_you_mean
from raypar.nn.inference.engine import Engine
from raypar.patches.torch_internals import pytree
from raypar.rank.marks import StatefulMark
from raypar.rank.state import current
from raypar.worker.contexts import Contexts
from raypar.worker.state import kinds, serializer
from raypar.worker.state.digests import Digest, Key, ObjectDigests, put_floats
from raypar.worker.state.kinds import Contents, ObjectKind
from raypar.worker.state.object_graph import BUFFERS, INNER, OWN, GraphNode, ObjectGraph, attribute_of
from raypar.worker.state.serializer import PickleScope, StatePickler, StorageCollector

Name = tuple[str, str, str]  # The stateful object's key, the path in it, and the class's name.
# Objects of these hold nothing that a call could lose.
_STATELESS = "_contextvars", "_thread", "raypar", "torch._", "torch.cuda", "torch.distributed", "weakref"
_SIGNALS = "Barrier", "Condition", "Event", "Semaphore"


class NamedContents(NamedTuple):
    """What is to be written into a thing that has a name."""

    value: Any
    kind: ObjectKind
    contents: Contents


class RankObjects:
    """What a rank's stateful objects may point to, and is no part of any of them."""

    def __init__(self, contexts: Contexts) -> None:
        self.contexts = contexts
        self.objects: dict[str, StatefulObject] = {}

    def names(self) -> dict[int, Hashable]:
        """Return, by id, the names of the other objects and of the rank's contexts, groups and generators."""
        found: dict[int, Hashable] = {id(stateful.instance): ("object", key) for key, stateful in self.objects.items()}
        for layout, me in self.contexts.items():
            view = "" if me is self.contexts.root else layout
            found[id(me)] = "context", view
            found |= {id(group): ("group", view, *axes) for axes, group in me._groups.items()}
            found |= {id(generator): ("generator", view, *axes) for axes, generator in me.generators.items()}
        return found

    def find(self, name: Any, cls: type | None) -> Any:
        """Return the thing that has a name.

        Raises a KeyError for a thing that is not here, unless an empty one of `cls` will do.
        """
        match name:
            case ("object", key):
                return self.objects[key].instance
            case ("context" | "group" | "generator" as what, view, *axes):
                me = self.contexts[view] if view else self.contexts.root
                return me if what == "context" else getattr(me, what)(*axes)
        owner = self.objects[name[0]]
        if name not in owner.named and cls is not None:
            owner.give_name(serializer.empty(cls), name)
        return owner.named[name]


class StatefulObject:
    """The names, the latest digests and the rules of one stateful object."""

    def __init__(self, key: str, instance: Any, mark: StatefulMark, surroundings: RankObjects) -> None:
        """`instance` has just been built. Call `reread` next."""
        self.key, self.instance, self.mark = key, instance, mark
        self.title = type(instance).__name__
        self.me = current()
        self.named: dict[Name, Any] = {}
        self.names: dict[int, Name] = {}
        self.loose: set[str] = set()  # Attributes that its list does not name, and that have turned out to be no state.
        self.must_be_rebuilt = False
        self.has_lost_weights = False  # In the latest call. Their names keep them alive until a snapshot.
        self.roots: list[nn.Module] = []
        self._surroundings = surroundings
        self.root_kind = kinds.MODULE if isinstance(instance, nn.Module) else kinds.OBJECT
        self._kinds: dict[int, ObjectKind] = {}  # Where the class does not tell.
        self._with_fsdp: list[Any] = []
        self._hidden: dict[int, object] = {}
        self._tried: set[int] = set()
        self._scribbled: set[Key] = set()  # By readonly calls, since the last snapshot.
        self._is_new = True
        self.reading: ObjectDigests
        for name in (*(mark.attributes or ()), *mark.rebuilt):
            if not hasattr(instance, name):
                raise UsageError(
                    f"{self.title} is marked stateful with {name!r}, but its constructor sets no such attribute."
                    f"{did_you_mean(name, dir(instance))} Set it there, if only to None."
                )
        surroundings.objects[key] = self
        for name in mark.rebuilt:
            if kinds.kind_of(value := getattr(instance, name)).has_identity:
                self._kinds[id(value)] = kinds.LEAF
                self.give_name(value, (key, name, type(value).__name__))
        self._name_all(self.survey())
        self._is_new = False

    def reread(self) -> ObjectGraph:
        """Take new digests, and return the graph that they are of."""
        self.reading = self.read(survey := self.survey())
        return survey

    def is_strict(self, attribute: str) -> bool:
        """Whether the mark says that it is state. Where that has a list, the others are kept as far as they can be."""
        return self.mark.attributes is None or attribute in self.mark.attributes

    def kind_of(self, value: Any) -> ObjectKind:
        """Return a value's kind, as this object has settled it."""
        if (kind := self._kinds.get(id(value))) is not None:
            return kind
        kind = kinds.kind_of(value)
        is_unknown = self._is_new and kind in (kinds.OBJECT, kinds.REDUCED) and not kinds.is_open(type(value))
        if is_unknown and self._why_not_pickled([value]):
            holds_model = any(
                isinstance(inner, nn.Module | Optimizer) for inner in getattr(value, "__dict__", {}).values()
            )
            kind = kinds.INNER_OBJECT if holds_model else kinds.LEAF
        return kind

    def give_name(self, value: Any, name: Name) -> None:
        if id(value) not in self.names and name not in self.named:
            self.named[name], self.names[id(value)] = value, name

    def contents(self) -> Contents:
        """The object's own slots that are state."""
        if self.mark.attributes == ():
            return {}
        left_out = {*self.mark.rebuilt, *self.loose}
        return {
            key: value for key, value in self.root_kind.read(self.instance).items() if attribute_of(key) not in left_out
        }

    def survey(self, checked: bool = True) -> ObjectGraph:
        """Walk the object, and return its graph.

        If `checked`, it raises if the object holds anything that could not come back.
        """
        while True:
            survey = self._survey()
            node, why = next(self._unstorable(survey) if checked else iter(()), (None, ""))
            if node is None:
                return survey
            holder = node.parent
            while holder is not None and holder.kind is not kinds.OBJECT_AND_STATE_DICT:
                holder = holder.parent
            if holder is not None and (self._is_new or id(holder.value) in self.names):
                self._kinds[id(holder.value)] = kinds.BY_STATE_DICT
            elif not self.is_strict(node.section.attribute) and not _is_needed(node, survey):
                self.loose.add(node.section.attribute)
            else:
                self.must_be_rebuilt |= id(node.value) in self._hidden
                mark = f"@raypar.stateful(rebuilt=[{node.section.attribute!r}])"
                remedy = f" If the constructor can make it anew, say so: {mark}."
                raise UsageError(
                    f"{self.title}.{node.path} could not come back after a failure: {why.rstrip('.')}."
                    + remedy * (not _is_needed(node, survey))
                )

    def after_write(self) -> tuple[dict[Key, Digest | None], bool]:
        """After a call that may write, return the digests for the log, and whether anything has changed."""
        earlier, self.reading = self.reading, self.read(self.survey())
        digests = {
            key: None if key in self._scribbled else digest for key, digest in self.reading.since(earlier).items()
        }
        self.has_lost_weights = not self.names.keys().isdisjoint(earlier.weights - self.reading.weights)
        return digests, any(self.reading.changes(earlier))

    def after_read(self, with_values: bool) -> str | None:
        """After a readonly call, return the attribute that it has changed and should not have, if any."""
        now = self.read(self.survey(), with_values)
        # DDP overwrites the buffers with the first replica's, in any forward pass.
        has_ddp = any(isinstance(root, nn.parallel.DistributedDataParallel) for root in self.roots)
        for key in list(now.changes(self.reading)):
            if key[1] == INNER or (key[1] == BUFFERS and has_ddp):
                self._scribbled.add(key)
            elif self.is_strict(key[0]):
                return key[0]
            else:
                self.loose.add(key[0])
            self.reading.adopt(key, now)
        return None

    def replayed(self, committed: Mapping[Key, Digest | None]) -> dict[Key, tuple[Digest | None, Digest | None]]:
        """After a replayed call: each section that is not as it was committed, with both its digests."""
        survey = self.survey()
        self.reading = self.read(self._survey() if put_floats(survey, committed) else survey)
        found = {}
        for key in {**committed, **self.reading.digests}:
            old, new = committed.get(key), self.reading.digests.get(key)
            is_checked = old is not None if key in committed else key[1] == OWN
            is_state = self.is_strict(key[0]) or (
                old is not None and old.values is not None and key[0] not in self.loose
            )
            if is_checked and is_state and (old and old[:2]) != (new and new[:2]):
                found[key] = old, new
        return found

    def scope(self, survey: ObjectGraph, cut_anew: Iterable[int] = ()) -> PickleScope:
        """Collect what a pickle of this object is to refer to by name."""
        peers = (peer.names for peer in self._surroundings.objects.values())
        names = {**ChainMap[int, Any](self.names, *peers), **self._surroundings.names()}
        own = (
            node.value for node in survey.nodes.values() if id(node.value) in self.names and node.kind is kinds.TENSOR
        )
        tensors = {tensor.untyped_storage(): tensor for tensor in own if serializer.is_plain(tensor)}
        return PickleScope(
            names, tensors, {id(node.value): node.value for node in survey.nodes.values()}, set(cut_anew)
        )

    def store(self, pickler: StatePickler, scope: PickleScope) -> list[NamedContents]:
        """Pickle all that it holds. Returns what there was of things with names."""
        entries: dict[int, NamedContents] = {}
        outside = self._surroundings.names()
        self._dump(pickler, "", self.contents())
        while due := [
            value for identity, value in pickler.reached.items() if identity not in entries and identity not in outside
        ]:
            for value in due:
                kind = self.kind_of(value)
                entry = entries[id(value)] = NamedContents(value, kind, stored_contents(value, kind, scope))
                self._dump(pickler, scope.names[id(value)][1], tuple(entry))  # type: ignore[index]
        pickler.dump(None)
        self._scribbled.clear()
        return list(entries.values())

    def load(self, unpickler: serializer.StateUnpickler) -> list[NamedContents]:
        """The counterpart of `store`. Returns what `write` takes, with the object itself last."""
        contents = unpickler.load()
        return [
            *(NamedContents(*fields) for fields in iter(unpickler.load, None)),
            NamedContents(self.instance, self.root_kind, contents),
        ]

    def find(self, name: Any, cls: type | None) -> Any:
        try:
            return self._surroundings.find(name, cls)
        except KeyError:
            self.must_be_rebuilt = True
            raise CheckpointError(f"The constructor of {self.title} has made no {name[1]} this time.") from None

    def write(self, entries: list[NamedContents]) -> None:
        """Write stored contents back: all but the tensors that are stored as shards, and what `finish` does."""
        left_out = {*self.mark.rebuilt, *self.loose}
        own = self.root_kind.read(self.instance)
        state = {key: value for key, value in entries[-1].contents.items() if attribute_of(key) not in left_out}
        kept = {key: value for key, value in own.items() if attribute_of(key) in left_out or self.mark.attributes == ()}
        entries = [*entries[:-1], entries[-1]._replace(contents=state | kept)]
        loading = [
            entry
            for entry in entries
            if entry.kind is kinds.OBJECT_AND_STATE_DICT and kinds.STATE_DICT in entry.contents
        ]
        # Such a method may reach what is outside the attributes, but those come back as they were.
        for due in (loading, []) if loading else ([],):
            for value, kind, contents in entries:
                if kind.write is not None:
                    kind.write(value, contents)
                if kinds.has_state_dict(type(value)) and kind in (kinds.BY_STATE_DICT, kinds.OBJECT_AND_STATE_DICT):
                    self._kinds[id(value)] = kind
            for value, _, contents in due:
                value.load_state_dict(contents[kinds.STATE_DICT])
        for value, kind, contents in entries:
            if kind is kinds.OPTIMIZER and kinds.STATE not in contents:
                kinds.drop_stray_slots(value)

    def finish(self, entries: list[NamedContents]) -> None:
        """Give the objects that are stored by their `state_dict()` that back, once all else is."""
        for value, kind, contents in entries:
            if kind is kinds.BY_STATE_DICT:
                value.load_state_dict(contents[kinds.STATE_DICT])
        self._scribbled.clear()

    def forget_all_but(self, reached: set[int]) -> None:
        """Drop the names of the things that the object has let go, so that they do not keep those alive."""
        paths = {self.names[identity][1] for identity in self.names.keys() & reached}
        count = len(self.names)
        for identity in self.names.keys() - reached:
            _, path, title = self.names[identity]
            if path not in self.mark.rebuilt and not (title == "hooks" and path.rpartition(".")[0] in paths):
                del self.named[self.names.pop(identity)]
                self._with_fsdp = [module for module in self._with_fsdp if id(module) != identity]
                self._kinds.pop(identity, None)
                self._hidden.pop(identity, None)
        if len(self.names) != count:  # A reading has the identities of all that has a name.
            self.reread()

    def rebuilds_a_model(self) -> bool:
        """Whether it has one that no snapshot holds."""
        left_out = {name: getattr(self.instance, name, None) for name in (*self.mark.rebuilt, *self.loose)}
        held = (
            leaf
            for value in left_out.values()
            for leaf in pytree.tree_leaves([value, *getattr(value, "__dict__", {}).values()])
        )
        return self.mark.attributes == () or any(isinstance(item, nn.Module | Tensor) for item in held)

    def _survey(self) -> ObjectGraph:
        # After a forward pass, FSDP leaves the outermost module's weights gathered.
        for module in self._with_fsdp:
            module.reshard()
        contents = {key: value for key, value in self.contents().items() if key not in kinds.UNDIGESTED}
        strict = {key: value for key, value in contents.items() if self.is_strict(attribute_of(key))}
        rounds = strict, {key: value for key, value in contents.items() if key not in strict}
        holder = getattr(self.instance, "__dict__", {})
        survey = ObjectGraph(rounds, self._surroundings.names(), self.names, self.kind_of, holder=holder)
        self.roots = list(survey.roots().values())
        if self._is_new and not self._with_fsdp:
            self._with_fsdp = [
                node.value for node in survey.nodes.values() if hasattr(type(node.value), "_get_fsdp_state")
            ]
            return self._survey() if self._with_fsdp else survey
        return survey

    def read(self, survey: ObjectGraph, with_values: bool = True) -> ObjectDigests:
        # What an engine's cache holds changes the shapes of its products, and so how they round.
        may_round = self.me.device.type == "cuda" or any(
            isinstance(node.value, Engine) for node in survey.nodes.values()
        )
        return ObjectDigests(survey, with_values, may_round)

    def _name_all(self, survey: ObjectGraph) -> None:
        """Name all that the constructor has made, by its path."""
        tensors = (node.value for node in survey.nodes.values() if node.kind is kinds.TENSOR)
        fixed_hooks = {id(table) for tensor in tensors for table in kinds.hook_tables_of(tensor)}
        for identity, node in survey.nodes.items():
            if node.kind is kinds.HANDLE and id(node.value.hooks_dict_ref()) in fixed_hooks:
                node = node._replace(kind=kinds.LEAF)  # It keeps the number that the constructor's hook has now.
            if node.kind.has_identity and not node.is_temporary and not serializer.is_importable(node.value):
                self.give_name(node.value, (self.key, node.path, type(node.value).__name__))
                if node.kind is not kinds.kind_of(node.value):
                    self._kinds[identity] = node.kind
                if isinstance(node.value, kinds.MAY_HIDE_STATE) or node.kind is kinds.LEAF:
                    self._hidden[identity] = kinds.hidden_state_of(node.value)
                for table in kinds.HOOK_TABLES if node.kind is kinds.MODULE else ():  # A hook's handle points to one.
                    self.give_name(hooks := vars(node.value)[table], (self.key, f"{node.path}.{table}", "hooks"))
                    self._kinds[id(hooks)] = kinds.LEAF
        self._kinds = {identity: kind for identity, kind in self._kinds.items() if identity in self.names}

    def _unstorable(self, survey: ObjectGraph) -> Iterator[tuple[GraphNode, str]]:
        """Yield each thing that could not come back after a failure, with the reason."""
        if self._is_new:
            for node in survey.nodes.values():
                if node.kind is kinds.LEAF and node.section.part == OWN and id(node.value) not in self.names:
                    yield from ((node, why) for why in [self._why_not_kept(node)] if why)
                elif node.kind in (kinds.REDUCED, kinds.LOADER_ITERATOR):
                    yield from ((node, why) for why in [self._why_not_pickled([node.value], survey)] if why)
            return
        for identity, before in self._hidden.items():
            if identity in survey.nodes and kinds.hidden_state_of((node := survey.nodes[identity]).value) != before:
                yield node, _why_hidden(node.value)
        peers = [peer.names for peer in self._surroundings.objects.values()]
        new = [
            node
            for identity, node in survey.nodes.items()
            if node.kind in kinds.MAY_NOT_PICKLE and not any(identity in names for names in peers)
        ]
        untried = [node for node in new if id(node.value) not in self._tried]
        if untried and self._why_not_pickled([node.value for node in untried], survey):
            for node in reversed(untried):  # The innermost is the culprit.
                yield from ((node, why) for why in [self._why_not_pickled([node.value], survey)] if why)
        self._tried = {id(node.value) for node in new if not node.is_temporary}

    def _why_not_kept(self, node: GraphNode) -> str | None:
        """Say why something cannot simply stay as the constructor makes it, if it cannot."""
        cls = type(node.value)
        if isinstance(node.value, GeneratorType):
            is_fresh = inspect.getgeneratorstate(node.value) == inspect.GEN_CREATED
            is_held = node.parent is not None and node.parent.kind is kinds.OBJECT_AND_STATE_DICT
            return None if is_fresh and not is_held else _why_hidden(node.value)
        if cls.__module__.startswith(_STATELESS) or (cls.__module__ == "threading" and cls.__name__ in _SIGNALS):
            return None
        return None if kinds.kind_of(node.value) is kinds.LEAF else self._why_not_pickled([node.value])

    def _why_not_pickled(self, values: list[Any], survey: ObjectGraph | None = None) -> str | None:
        """Try to pickle these values, and return why that fails, if it does."""
        scope = PickleScope(self._surroundings.names())
        if survey is not None and self._is_new:  # These are about to get names.
            scope = PickleScope(
                {**{identity: "" for identity, node in survey.nodes.items() if node.kind.has_identity}, **scope.names}
            )
        elif survey is not None:
            scope = self.scope(survey)
        try:
            (pickler := StatePickler(writer := StorageCollector(), scope)).dump(values)
            # Some objects of libraries can be pickled, and not read back.
            if self._is_new and kinds.kind_of(values[0]) is kinds.REDUCED and not (writer.storages or pickler.reached):
                pickle.loads(cloudpickle.dumps(values))
        except Exception as error:
            return (
                str(error) if isinstance(error, UsageError) else f"it cannot be pickled ({describe_exception(error)})"
            )
        return None

    def _dump(self, pickler: StatePickler, path: str, value: Any) -> None:
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, UsageError) as error:
            raise UsageError(
                f"{self.title}.{path} holds something that cannot be pickled: {describe_exception(error)}. If the "
                "constructor can make it anew, name that attribute in @raypar.stateful(rebuilt=[...])."
            ) from None


def stored_contents(value: Any, kind: ObjectKind, scope: PickleScope) -> Contents:
    """Return a thing's contents, without what is stored as shards."""
    contents = kind.read(value)
    if id(value) in scope.cut_anew:
        contents.pop(kinds.VALUES, None)
        contents.pop(kinds.STATE, None)
        if isinstance(value, Tensor) and serializer.has_ordinary_gradient(value):
            contents[kinds.GRAD] = None
    return contents


def _is_needed(culprit: GraphNode, survey: ObjectGraph) -> bool:
    """Whether leaving its attribute out would lose weights, or a position in the data."""
    roles = (
        role
        for key, section in survey.sections.items()
        if key[0] == culprit.section.attribute
        for role, _ in section.tensors
    )
    return (isinstance(culprit.value, Iterator) and not isinstance(culprit.value, io.IOBase)) or "weights" in roles


def _why_hidden(value: Any) -> str:
    if isinstance(value, GeneratorType):
        return serializer.WHY_NO_GENERATOR
    if isinstance(value, Tensor):
        return "a call has added or removed one of its hooks. Register it in the constructor, and let it read a flag"
    return f"a call has changed this {type(value).__name__} in a way that cannot be stored. Do that in the constructor"
