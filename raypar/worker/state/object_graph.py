"""Finding all that an object holds, at any depth."""

from __future__ import annotations

import datetime
import gc
import itertools
import marshal
import zlib
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from raypar.rpc.functions import ATOMS
from raypar.worker.state import kinds
from raypar.worker.state.kinds import Contents, ObjectKind

# Each call is followed by a survey, so one does not go through a whole dataset.
MOST_ITEMS = 30_000  # In containers outside modules and optimizers.
BYTES_PER_ITEM = 64  # Plain data is read in bulk, and then so many bytes count as an item.
LONG = 256  # Of a longer container that is read in bulk, or not at all, only so many last items are looked at.
LONG_TEXT = 1 << 20
LEAST_ADDRESS = 1 << 44  # An integer that is larger may be an `id()`.

_MEASURES = frozenset((np.float64, np.float32, datetime.datetime, datetime.timedelta))  # They count as floats.
_SMALL = frozenset((int, bool, type(None)))

OWN, INNER, BUFFERS = "", "inner", "buffers"


@dataclass(eq=False)
class Section:
    """A part of what one attribute holds.

    `OWN` has the user's values, the parameters and the optimizers. `INNER` has the other attributes of modules, and
    those of loaders and engines, in which even a readonly call may keep caches. `BUFFERS` has the persistent buffers.
    """

    attribute: str
    part: str
    tokens: list[Any] = field(default_factory=list)  # Plain values, which are equal in any process if the state is.
    marks: list[int] = field(default_factory=list)  # Identities and versions, which hold only in this process.
    tensors: list[tuple[str, Tensor]] = field(default_factory=list)  # Each after its `GraphNode.role`.
    floats: list[tuple[Any, Any, Any]] = field(default_factory=list)  # Each after its dict or list, and its key.


class GraphNode(NamedTuple):
    """One thing in the graph, with the way by which it was first reached."""

    value: Any
    kind: ObjectKind
    parent: GraphNode | None
    key: Hashable
    section: Section
    role: str = ""  # In a model: "weights", "gradients", or an optimizer's name for it.
    is_temporary: bool = False  # Reading its parent has made it.

    @property
    def path(self) -> str:
        """As Python would spell it, from the attribute on."""
        if self.parent is None:
            return self.section.attribute
        key = self.key[1] if isinstance(self.key, tuple) else self.key
        is_item = self.parent.kind in (kinds.CONTAINER, kinds.TUPLE)
        return f"{self.parent.path}[{key!r}]" if is_item else f"{self.parent.path}.{key}"


class ObjectGraph:
    """All that some attributes hold, found by one walk.

    Modules are walked first, and tensors outside them last. So a thing's path does not depend on the layout.
    """

    def __init__(
        self,
        rounds: Iterable[Contents],
        stops: Mapping[int, Hashable],
        named: Container[int] = (),
        kind_of: Callable[[Any], ObjectKind] = kinds.kind_of,
        most_items: float = MOST_ITEMS,
        skipped: Container[Hashable] = kinds.UNDIGESTED,
        holder: Container[Hashable] = (),
    ) -> None:
        """`rounds` have the attributes, from the dict `holder`. What two hold counts for that of the earlier round.

        `stops` has the names of what is not to be looked into, and `named` is what keeps its identity. Both are by id.
        """
        self.nodes: dict[int, GraphNode] = {}
        self.sections: dict[tuple[str, str], Section] = {}
        self.is_whole = True
        self._stops, self._named, self._kind_of, self._skipped = stops, named, kind_of, skipped
        self._items_left = most_items
        self._modules: deque[GraphNode] = deque()
        self._others: deque[GraphNode] = deque()
        self._tensors: deque[GraphNode] = deque()
        was_enabled = gc.isenabled()
        gc.disable()  # Its many nodes are no garbage, and would bring about full collections.
        try:
            self._walk_all(rounds, holder)
        finally:
            if was_enabled:
                gc.enable()

    def _walk_all(self, rounds: Iterable[Contents], holder: Container[Hashable]) -> None:
        for attributes in rounds:
            for key, value in attributes.items():
                section = self._section(attribute_of(key), OWN)
                self._add(value, None, key, section, holder=holder if key in holder else None)
            self._walk()
        while self._tensors:
            if self.nodes.setdefault(id((node := self._tensors.popleft()).value), node) is node:
                self._others.append(node)
                self._walk()

    def roots(self) -> dict[str, nn.Module]:
        """By path, the modules that are in no other."""
        modules = [node for node in self.nodes.values() if node.kind is kinds.MODULE and not node.is_temporary]
        inside = {id(child) for node in modules for child in node.value._modules.values()}
        return {node.path: node.value for node in modules if id(node.value) not in inside}

    def _section(self, attribute: str, part: str) -> Section:
        if (attribute, part) not in self.sections:
            self.sections[attribute, part] = Section(attribute, part)
        return self.sections[attribute, part]

    def _add(
        self, value: Any, parent: GraphNode | None, key: Any, section: Section, role: str = "", holder: Any = None
    ) -> None:
        """Note one value: a plain one as a token, and any other as a node to be walked."""
        cls = type(value)
        if cls in ATOMS:
            if cls is float and holder is not None:
                section.floats.append((holder, key, value))
            elif (cls is str or cls is bytes) and len(value) > LONG_TEXT:
                section.marks.append(id(value))
                value = len(value), value[:LONG_TEXT]
            section.tokens.append(value)
            return
        if cls in _MEASURES and holder is not None:
            section.floats.append((holder, key, value))
            return section.tokens.append(str(value))
        section.tokens.append(cls.__name__)
        identity = id(value)
        if identity in self._named:
            section.marks.append(identity)
        if identity in self._stops:
            section.tokens.append(self._stops[identity])
            return
        if identity in self.nodes:
            return
        kind = self._kind_of(value)
        is_temporary = parent is not None and (
            parent.is_temporary or key == kinds.STATE_DICT or parent.kind is kinds.REDUCED
        )
        node = GraphNode(value, kind, parent, key, section, role, is_temporary)
        if kind is kinds.SYMBOL:
            section.tokens.append(kind.read(value))
        elif kind is kinds.TUPLE:  # Whether two are one object is an accident.
            self._items(node, value)
        elif kind is kinds.TENSOR and not role:
            self._tensors.append(node)
        else:
            self.nodes[identity] = node
            (self._modules if kind is kinds.MODULE or kind is kinds.TENSOR else self._others).append(node)

    def _walk(self) -> None:
        while queue := self._modules or self._others:
            node = queue.popleft()
            if node.kind is kinds.TENSOR:
                self._tensor(node)
            elif node.kind is kinds.MODULE:
                self._module(node)
            elif node.kind is kinds.ARRAY:
                self._array(node.section, node.value)
            elif node.kind is kinds.CONTAINER:
                self._items(node, node.value)
                if getattr(node.value, "__dict__", node.value) is not node.value:
                    self._slots(node, vars(node.value), node.section)
            else:
                is_inner = node.kind.is_inner or kinds.is_loader(node.value)
                section = self._section(node.section.attribute, INNER) if is_inner else node.section
                self._slots(node, node.kind.read(node.value), section)

    def _slots(self, node: GraphNode, contents: Mapping[Any, Any], section: Section) -> None:
        attributes = getattr(node.value, "__dict__", {})
        for key, value in contents.items():
            if key == kinds.STATE:
                self._optimizers_state(node, value)
            elif key not in self._skipped:
                section.tokens.append(key)
                self._add(value, node, key, section, holder=attributes if key in attributes else None)

    def _module(self, node: GraphNode) -> None:
        module, section = node.value, node.section
        inner = self._section(section.attribute, INNER)
        buffers = self._section(section.attribute, BUFFERS) if section.part == OWN and module._buffers else section
        attributes = vars(module)
        for key, value in node.kind.read(module).items():
            if type(key) is not tuple:
                if type(value) in _SMALL and key not in self._skipped:
                    inner.tokens += key, value
                elif key not in self._skipped:
                    inner.tokens.append(key)
                    self._add(value, node, key, inner, holder=attributes)
            elif key[0] != "_buffers":
                section.tokens.append(key[1])
                self._add(value, node, key, section, "weights")
            else:
                own = inner if key[1] in module._non_persistent_buffers_set else buffers
                own.tokens.append(key[1])
                self._add(value, node, key, own, "buffers")

    def _optimizers_state(self, node: GraphNode, state: Mapping[Any, Any]) -> None:
        """Walk an optimizer's state in the order of the parameters, and not in that of their first steps."""
        parameters = [parameter for group in node.value.param_groups for parameter in group["params"]]
        others = [key for key in state if not isinstance(key, Tensor)]
        for number, key in enumerate((*parameters, *others)):
            slots = state.get(key, {})
            slots = slots if type(slots) is dict else {"": slots}
            for slot in sorted(slots, key=str):
                node.section.tokens += number, str(slot)
                self._add(slots[slot], node, f"state[{number}][{slot!r}]", node.section, str(slot) or "state")

    def _tensor(self, node: GraphNode) -> None:
        tensor, section = node.value, node.section
        section.tensors.append((node.role, tensor))
        if not node.is_temporary:
            section.marks += id(tensor), 0 if tensor.is_inference() else tensor._version
        section.tokens += kinds.form_of(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            section.tokens.append(kinds.GRAD)
            self._add(tensor.grad, node, kinds.GRAD, section, "gradients" if node.role else "")
        for key, value in kinds.attributes_of(tensor).items():
            self._add(value, node, key, section)

    def _array(self, section: Section, array: Any) -> None:
        section.tokens += array.shape, str(array.dtype)
        if self._affords(array.nbytes / BYTES_PER_ITEM / 16):
            section.tokens.append(zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))

    def _items(self, node: GraphNode, container: Any) -> None:
        """Walk a container's items. A long one is read in bulk, or only at its end."""
        section, size = node.section, len(container)
        is_dict, is_set = isinstance(container, dict), isinstance(container, set | frozenset)
        section.tokens.append(size)
        if is_set:  # Its order may differ in another process.
            if not self._read_in_bulk(section, set(container), size):
                self.is_whole &= all(id(item) in self._named for item in container)
                section.marks += sorted(map(id, container))
            return
        is_simple = size <= LONG and _SMALL.issuperset(map(type, container.values() if is_dict else container))
        if is_simple and (not is_dict or all(type(key) is str for key in container)):
            section.tokens += (*container, *container.values()) if is_dict else container
            return
        items: Any = container.items() if is_dict else enumerate(container)
        is_free = size <= 4 or node.key == "params"
        is_read = size > LONG and not is_free and self._read_in_bulk(section, container, size)
        if is_read or not (is_free or self._affords(size)):
            count = min(size, LONG) if is_read or self._affords(min(size, LONG)) else 0
            last = (
                reversed(container.items())
                if is_dict
                else zip(range(size - 1, -1, -1), reversed(container), strict=True)
            )
            items = list(itertools.islice(last, count))
        holder = None if isinstance(container, tuple) or node.is_temporary else container
        for number, (key, value) in enumerate(items):
            if is_dict and (type(key) not in ATOMS or (type(key) is int and key > LEAST_ADDRESS)):
                section.marks.append(hash(key))
                self._add(None if type(key) is int else key, node, f"key {number}", section)
                self._add(value, node, number, section)
            else:
                section.tokens.append(key)
                self._add(value, node, key, section, holder=holder)

    def _read_in_bulk(self, section: Section, container: Any, size: int) -> bool:
        """Take one checksum of a container, if it is plain data and not too much. Returns whether it has."""
        try:
            first = next(iter(container.items() if isinstance(container, dict) else container), None)
            if (cost := size * len(marshal.dumps(first, 2)) / BYTES_PER_ITEM) > self._items_left:
                return False
            plain = (
                container
                if type(container) is set
                else dict(container)
                if isinstance(container, dict)
                else [*container]
            )
            section.tokens.append(zlib.crc32(marshal.dumps(plain, 2)))
        except ValueError:
            return False
        return self._affords(cost)

    def _affords(self, items: float) -> bool:
        """Take these items from the walk's budget, or note that the graph is not whole."""
        if items > self._items_left:
            self.is_whole = False
            return False
        self._items_left -= items
        return True


def attribute_of(key: Hashable) -> str:
    """The name of a stateful object's slot. That object may be a module itself."""
    return str(key[1] if isinstance(key, tuple) else key)
