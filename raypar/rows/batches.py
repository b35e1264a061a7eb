"""Cutting a batch into shares, and joining the replicas' results."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raypar.errors import UsageError, describe_exception
from raypar.layout.shares import share_bounds, weighted_bounds
from raypar.rows.columns import ColumnKind, is_array, kind_of
from raypar.rows.media import RAGGED, RaggedColumn, ragged_fields
from raypar.rows.tree import FieldsNode, as_fields, node_of

MOST_FIELDS = 16  # A longer list or tuple always holds rows.
MOST_LIKELY_FIELDS = 4  # A longer list or tuple of arrays that look alike is taken as rows.


class _Column(NamedTuple):
    """A leaf of a batch, with its path for messages."""

    path: str
    value: Any
    kind: ColumnKind


class Batch:
    """The arguments that are to be split, by name. Each is a tree, and its leaves have equal numbers of rows."""

    def __init__(self, arguments: Mapping[str, Any], parts: int) -> None:
        self._arguments = arguments
        self._parts = parts
        self._trees = {name: _parse(name, value) for name, value in arguments.items()}
        if parts > 1:  # With one part, rows and fields come to the same.
            self._settle_sequences()
        lengths = {column.path: len(column.value) for column in self._columns()}
        if len(set(lengths.values())) > 1:
            told = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise UsageError(f"What is split must have equal numbers of rows, but {told}.")
        if not lengths:
            raise UsageError(f"There are no rows to split in {', '.join(arguments)}. Pass a list, tensor or array.")
        self.rows = next(iter(lengths.values()))

    def bounds(self, weights: Callable[..., Any] | None = None) -> list[tuple[int, int]]:
        """Return each replica's first row and its end, balanced by `weights` if that is given."""
        if weights is None or self._parts == 1:
            return share_bounds(self.rows, self._parts)
        return weighted_bounds(self._weigh(weights), self._parts)

    def cut(self, start: int, stop: int) -> dict[str, Any]:
        """Return the arguments with only these rows."""

        def cut(column: _Column) -> Any:
            return column.kind.cut(column.value, start, stop)

        return {name: _build(tree, cut) for name, tree in self._trees.items()}

    def paths(self) -> frozenset[str]:
        """Return the paths of the leaves, for `recut`."""
        return frozenset(column.path for column in self._columns())

    def _columns(self) -> list[_Column]:
        return [column for tree in self._trees.values() for column in _leaves(tree)]

    def _settle_sequences(self) -> None:
        """Decide which lists hold rows, and which hold fields.

        A short list or tuple of arrays that look alike may be rows or fields. The other columns' length can tell.
        """
        doubtful = [column for column in self._columns() if is_ambiguous(column.value)]
        paths = {column.path for column in doubtful}
        lengths = {len(column.value) for column in self._columns() if column.path not in paths}
        for suspect in doubtful:
            may_be_fields = len(suspect.value[0]) in lengths
            if may_be_fields == (len(suspect.value) in lengths):
                raise UsageError(
                    f"{suspect.path} is a {type(suspect.value).__name__} of {len(suspect.value)} "
                    f"arrays of {len(suspect.value[0])} "
                    "rows each, which could be the rows of a batch or its fields. Pass raypar.Rows(...) to share the "
                    "arrays out, or raypar.Fields(...) to cut each of them, as a DataLoader's batch needs."
                )
            if may_be_fields:
                self._trees = {name: _open(tree, suspect) for name, tree in self._trees.items()}

    def _weigh(self, weights: Callable[..., Any]) -> list[float]:
        """Call the user's `weights`, and check what it returns."""
        wanted = f"split's weights must return one number, 0 or more, for each of the {self.rows} rows"
        try:
            given = weights(*self._arguments.values())
            numbers = [float(weight) for weight in (given.tolist() if hasattr(given, "tolist") else given)]
        except Exception as error:
            example = "weights=lambda texts: [len(text) for text in texts]"
            raise UsageError(f"{wanted}, as {example} does. It gave {describe_exception(error)}.") from error
        if len(numbers) != self.rows:
            raise UsageError(f"{wanted}, but it returned {len(numbers)}.")
        if wrong := [number for number in numbers if not 0 <= number < math.inf]:
            raise UsageError(f"{wanted}, but it returned {wrong[0]}.")
        return numbers


def recut(shares: Sequence[Any], path: str, columns: Collection[str], part: int, parts: int) -> Any:
    """One of `parts` shares of the argument that was cut into `shares` before. `columns` are its `Batch.paths()`."""
    if path in columns and (kind := kind_of(shares[0])):
        whole = kind.join([share for share in shares if len(share)] or shares[:1])
        return kind.cut(whole, *share_bounds(len(whole), parts)[part])
    if shares[0] is None:
        return None
    first, *_ = nodes = [node_of(share) or as_fields(share) for share in shares]
    if any(ragged_fields(node.fields) for node in nodes):  # Such fields cannot be cut one by one.
        joined = Batch({path: join(shares, path)}, parts)
        return joined.cut(*joined.bounds()[part])[path]
    by_field = {key: [node.fields[key] for node in nodes] for key in first.fields}
    return first.rebuild(
        {key: recut(values, f"{path}[{key!r}]", columns, part, parts) for key, values in by_field.items()}
    )


def without_rows(batch: Any) -> Any:
    """A loader's batch, cut to no rows. There, a list or tuple of equally long arrays always holds fields."""
    if type(batch) in (list, tuple) and batch and all(map(is_array, batch)) and len(set(map(len, batch))) == 1:
        return type(batch)(map(without_rows, batch))
    return Batch({"batch": batch}, 1).cut(0, 0)["batch"]


def join(parts: Sequence[Any], path: str = "the result") -> Any:
    """Join the leaves end to end. In a result, a list always holds rows, and a tuple fields."""
    # What a replica makes of no rows often has another shape or type, or is None.
    full = [part for part in parts if not _is_empty(part)]
    if not full:
        return next((part for part in parts if part is not None), None)
    first = full[0]
    if any(type(part) is not type(first) for part in full):
        raise _unjoinable(path, f"replicas returned {' and '.join(sorted({type(p).__name__ for p in full}))}")
    nodes = [node_of(part) or (as_fields(part) if isinstance(part, tuple) else None) for part in full]
    if nodes[0] is not None:
        fields = [node.fields for node in nodes if node is not None]
        if len(fields) < len(full) or any(field.keys() != fields[0].keys() for field in fields):
            different = "tuples of different lengths; rows go in a list" if type(first) is tuple else "different keys"
            raise _unjoinable(path, f"replicas returned {different}")
        return nodes[0].rebuild({key: join([field[key] for field in fields], f"{path}[{key!r}]") for key in fields[0]})
    if (kind := kind_of(first)) is None:
        raise _unjoinable(path, f"it is a single {type(first).__name__}, not rows")
    try:
        return kind.join(full)
    except (ValueError, LookupError, RuntimeError) as error:
        raise _unjoinable(path, str(error).rstrip(".")) from None


Tree = FieldsNode | _Column | None  # A node's fields are trees here.


def _parse(path: str, value: Any) -> Tree:
    """Turn an argument into a tree of columns."""
    if isinstance(value, RaggedColumn):
        return _Column(path, value, RAGGED)
    if node := node_of(value) or (as_fields(value) if is_plainly_fields(value) else None):
        return _with_trees(path, node)
    if kind := kind_of(value):
        return _Column(path, value, kind)
    if value is not None:
        raise UsageError(
            f"{path} is a {type(value).__name__}, which has no rows to split. Pass a list, tensor, array, table or a "
            'dict of them, or name the arguments to split: @raypar.split("x").'
        )
    return None


def _with_trees(path: str, node: FieldsNode) -> FieldsNode:
    fields = node.fields | ragged_fields(node.fields)
    return node._replace(fields={key: _parse(f"{path}[{key!r}]", field) for key, field in fields.items()})


def _leaves(tree: Tree) -> Iterator[_Column]:
    if isinstance(tree, FieldsNode):
        for field in tree.fields.values():
            yield from _leaves(field)
    elif tree is not None:
        yield tree


def _build(tree: Tree, leaf: Callable[[_Column], Any]) -> Any:
    """Rebuild a tree's containers, with each column replaced by what `leaf` makes of it."""
    if isinstance(tree, FieldsNode):
        return tree.rebuild({key: _build(field, leaf) for key, field in tree.fields.items()})
    return None if tree is None else leaf(tree)


def _open(tree: Tree, column: _Column) -> Tree:
    """The same tree, with this column taken as fields."""
    if isinstance(tree, FieldsNode):
        return tree._replace(fields={key: _open(field, column) for key, field in tree.fields.items()})
    return _with_trees(column.path, as_fields(column.value)) if tree is column else tree


def is_plainly_fields(value: Any) -> bool:
    """Whether a list or tuple is sure to hold fields.

    Such as `(inputs, targets)`, or the list that a DataLoader makes of it: equally long, and too unlike for rows.
    """
    if type(value) not in (list, tuple) or len(value) > MOST_FIELDS or not any(map(is_array, value)):
        return False
    if len({_look(item) for item in value}) == 1 or not all(kind_of(item) or node_of(item) for item in value):
        return False
    try:
        return len({len(column.value) for item in value for column in _leaves(_parse("", item))}) == 1
    except UsageError:
        return False


def is_ambiguous(value: Any) -> bool:
    """Whether a list or tuple of arrays could as well hold rows as fields."""
    if type(value) not in (list, tuple) or not 0 < len(value) <= MOST_FIELDS:
        return False
    # A DataLoader makes a tuple of a field's strings.
    if not all(is_array(item) or (type(item) is tuple and set(map(type, item)) == {str}) for item in value):
        return False
    is_likely = len(value) <= MOST_LIKELY_FIELDS or len({str(getattr(item, "dtype", "")) for item in value}) > 1
    return is_likely and len(set(map(len, value))) == 1


def _look(value: Any) -> tuple[object, ...]:
    """What the rows of one batch have in common. Their precision is not part of it."""
    if not is_array(value):
        return (type(value),)
    return value.ndim, "float" in str(getattr(value, "dtype", ""))


def _is_empty(value: Any) -> bool:
    if kind_of(value):
        return not len(value)
    return value is None or (isinstance(value, Mapping) and not list(value.keys()))


def _unjoinable(path: str, why: str) -> UsageError:
    return UsageError(
        f'The call ran, but {path} cannot be joined: {why}. @raypar.split(join="list") returns each as it is.'
    )
