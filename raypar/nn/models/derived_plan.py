"""Working out a plan from a run of the model, for those that transformers has none for.

A block is a linear layer, its row layer, whose input comes only from some others, its column layers. For each kind of
block there are a few ways in which its features may be grouped into heads. One is kept only if, cut in that way, the trial
model gives every linear layer what the whole one did.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.models.families import is_linear, is_transformers
from raypar.nn.models.local_heads import LocalSizes
from raypar.nn.models.transformers_plans import GATHERED
from raypar.nn.models.trial_model import Dataflow, LowRank, TrialModel, kind_of, stashes_in, tensors_in
from raypar.nn.shards.spans import even_groups, unit_columns, units_needed
from raypar.util.attributes import replaced

MOST_COLUMNS = 4
_OF_HEADS = re.compile(r"head|d_kv|proj_dim|^nh$")
_COUNTS_HEADS = re.compile(r"(heads?|^nh)$")
_OF_KEYS = re.compile("kv|key_value")


class _PairedLayers(NamedTuple):
    """A row layer and all that feeds it. Paths start at the model."""

    path: str  # Of the smallest module that holds its linear layers.
    columns: tuple[str, ...]
    row: str
    norms: tuple[str, ...]  # The modules with parameters between them.
    tables: tuple[str, ...]  # Embeddings that are added between them, which must have a number for each head.


class _Columns(NamedTuple):
    """How one column layer's outputs are grouped: into parts, each of so many units."""

    unit: int
    parts: tuple[int, ...]


class _Grouping(NamedTuple):
    """One way to cut a kind of block."""

    heads: int  # For an MLP, its features.
    columns: tuple[_Columns, ...]
    sizes: LocalSizes


class _SeenCall(NamedTuple):
    """What a module with parameters got and gave in the whole model."""

    path: str
    input: Tensor | None
    output: Any
    sources: list[Any]  # The numbers of earlier calls, and the names of parameters.


class PlanFinder:
    """Finds the plan of one model, or of one part of it. If `has_run` is False, no example has worked."""

    def __init__(self, model: nn.Module, example: Any, tp: int) -> None:
        self._trial = TrialModel(model, example)
        self._tp = tp
        self._modules: dict[str, Any] = dict(self._trial.model.named_modules())
        self._leaves = {
            path: module for path, module in self._modules.items() if module._parameters and not module._modules
        }
        self._calls: list[_SeenCall] = []
        self._flow = Dataflow(self._trial.model)
        with self._around_leaves(self._record):
            output = self._trial.first_run(self._calls.clear)
        # A model that swaps its modules as it runs, as BigBird does for short texts, has shown only one of its forms.
        self.has_run = output is not None and dict(self._trial.model.named_modules()) == self._modules
        self._output = output or []
        self._is_transformers = is_transformers(model)
        stashed = [getattr(*place) for place in stashes_in(self._trial.model)]
        self._uses = Counter(source for call in self._calls for source in call.sources)
        self._uses.update(self._flow.sources(self._output, stashed))

    def is_read_directly(self, path: str) -> bool:
        """Whether the model computes with a module's parameters without calling it."""
        own = set(self._trial.model.get_submodule(path).parameters())
        return any(self._uses[name] for name, parameter in self._trial.model.named_parameters() if parameter in own)

    def has_reached(self, path: str) -> bool:
        """Whether anything within this module has run."""
        return any(call.path.startswith(f"{path}.".lstrip(".")) for call in self._calls)

    def plan(self) -> dict[str, Any]:
        """Return the styles, by path, of all blocks that pass."""
        kinds: defaultdict[object, list[_PairedLayers]] = defaultdict(list)
        classes = getattr(self._trial.model.config, "num_labels", None) if self._is_transformers else None
        for block in self._blocks():
            # A classifier stays whole. It is small, and PEFT and users' own losses take it out of the model.
            if block.path in ("", block.row.partition(".")[0]) and self._widths(block.row)[1] == classes:
                continue
            linears = [(path_within(block.path, path), *self._widths(path)) for path in (*block.columns, block.row)]
            kinds[type(self._modules[block.path]), *linears, *self._settings(block).items()].append(block)
        plan: dict[str, Any] = {}
        for blocks in kinds.values():
            for block, grouping in self._chosen(blocks).items():
                styles = self._styles(block, grouping) if grouping else self._gathered(block)
                # A module may hold two blocks, and only one of them can have its sizes.
                if plan.keys().isdisjoint(styles.keys() - set(block.tables)):
                    plan |= styles
        for twin, original in sorted(self._trial.twins.items(), key=lambda pair: -len(pair[0])):
            inner = [path for path in plan if f"{path}.".startswith(f"{original}.")]
            plan |= {twin + path.removeprefix(original): plan[path] for path in inner}
        return plan

    def _chosen(self, blocks: list[_PairedLayers]) -> dict[_PairedLayers, _Grouping | None]:
        """Try blocks of the same sizes together, since one may hand its heads' biases to the next; and else kind by kind."""
        if grouping := next((way for way in self._groupings(blocks[0]) if self._passes(blocks, way)), None):
            return dict.fromkeys(blocks, grouping)
        kinds: defaultdict[object, list[_PairedLayers]] = defaultdict(list)
        for block in blocks:
            kinds[kind_of(self._modules[block.path])].append(block)
        if len(kinds) == 1:
            return dict.fromkeys(blocks)
        return {block: found for own in kinds.values() for block, found in self._chosen(own).items()}

    def _record(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = next((tensor.detach().clone() for tensor in tensors_in(args, kwargs)), None)
        self._calls.append(_SeenCall(path, given, output := forward(*args, **kwargs), self._flow.sources(args, kwargs)))
        return self._flow.marked(output, len(self._calls) - 1)

    def _blocks(self) -> list[_PairedLayers]:
        """Return the blocks whose layers have no other use, in the order in which they run."""
        found: defaultdict[str, set[_PairedLayers | None]] = defaultdict(set)
        taken: set[int] = set()
        for number, call in enumerate(self._calls):
            if is_linear(self._modules[call.path]):
                block, columns = self._block_before(call)
                if block and not taken.intersection(columns) and all(self._uses[column] == 1 for column in columns):
                    taken.update(columns, [number])
                    for path in (*block.columns, block.row):
                        found[path].add(block)
        for number, call in enumerate(self._calls):
            if number not in taken or self.is_read_directly(call.path):
                found[call.path].add(None)
        blocks = dict.fromkeys(block for own in found.values() for block in own if block)
        return [block for block in blocks if all(found[path] == {block} for path in (*block.columns, block.row))]

    def _block_before(self, row: _SeenCall) -> tuple[_PairedLayers | None, list[int]]:
        columns: list[int] = []
        norms, tables = [], []
        for source in row.sources:
            if isinstance(source, str):
                return None, []
            call = self._calls[source]
            if is_linear(module := self._modules[call.path]):
                columns.append(source)
            elif isinstance(module, nn.Embedding):
                tables.append(call.path)
            elif call.sources and all(
                isinstance(inner, int) and is_linear(self._modules[self._calls[inner].path]) for inner in call.sources
            ):
                norms.append(call.path)
                columns += call.sources
            else:
                return None, []
        if not 0 < len(columns) <= MOST_COLUMNS:
            return None, []
        paths = tuple(dict.fromkeys(self._calls[column].path for column in sorted(columns)))
        shared = os.path.commonprefix([path.split(".")[:-1] for path in (*paths, row.path)])
        # A block of the user's is checked again by itself, on real inputs, so its biases cannot come from outside it.
        if not self._is_transformers and any(table.split(".")[: len(shared)] != shared for table in tables):
            return None, []
        return _PairedLayers(
            ".".join(shared), paths, row.path, tuple(sorted(set(norms))), tuple(sorted(set(tables)))
        ), columns

    def _widths(self, path: str) -> tuple[int, int]:
        product: LowRank = self._modules[path].forward
        return product.inputs, product.outputs

    def _settings(self, block: _PairedLayers) -> dict[str, int]:
        """Return the whole numbers that the block's code may read its sizes from, by their paths within it."""
        width = self._widths(block.row)[0]
        found: dict[str, int] = {}
        for linear in (*block.columns, block.row):
            names = path_within(block.path, linear).split(".")
            for prefix in ("".join(f"{name}." for name in names[:depth]) for depth in range(len(names))):
                attributes = vars(self._modules[f"{block.path}.{prefix}".strip(".")])
                of_config = getattr(attributes.get("config"), "__dict__", {}).items()
                attributes = attributes | {f"config.{name}": value for name, value in of_config if "head" in name}
                found |= {
                    prefix + name: value
                    for name, value in attributes.items()
                    if type(value) is int and value > 0 and not width % value and "layer" not in name
                }
        return found

    def _head_counts(self, block: _PairedLayers) -> list[int]:
        width = self._widths(block.row)[0]
        counts = {
            value if _COUNTS_HEADS.search(name) else width // value
            for path, value in self._settings(block).items()
            if _OF_HEADS.search(name := path.rpartition(".")[2]) and not (_OF_KEYS.search(name) and "heads" in name)
        }
        return sorted(counts - {width}, reverse=True)

    def _groupings(self, block: _PairedLayers) -> Iterator[_Grouping]:
        """Yield the ways to cut a block, the finest first."""
        width, settings = self._widths(block.row)[0], self._settings(block)
        for heads in [width] * (len(block.columns) < 3) + self._head_counts(block):
            if heads < max(2, self._tp) or any(self._modules[table].embedding_dim != heads for table in block.tables):
                continue
            options = [
                _ways(self._widths(path)[1], heads, width // heads, len(block.columns)) for path in block.columns
            ]
            for columns in itertools.product(*options):
                kv_heads = min(min(column.parts) for column in columns)
                yield from (_Grouping(heads, columns, sizes) for sizes in _sizes(settings, width, heads, kv_heads))

    def _passes(self, blocks: list[_PairedLayers], grouping: _Grouping) -> bool:
        """Whether these blocks work on a single head, and on the first and the last rank's."""
        ranks = max(2, self._tp)
        cuts = dict.fromkeys([(grouping.heads - 1, grouping.heads), (0, ranks), (ranks - 1, ranks)])
        settings = {module: dict(vars(module)) for block in blocks for module in self._modules[block.path].modules()}
        for rank, ranks in cuts:
            try:
                for path in dict.fromkeys(block.path for block in blocks):
                    grouping.sizes.apply(self._modules[path], rank, ranks)
                self._compare(blocks, grouping, rank, ranks)
            except Exception:  # The model's code may raise anything on shapes that it does not expect.
                return False
            finally:
                for module, attributes in settings.items():
                    vars(module).update(attributes)
        return True

    def _compare(self, blocks: list[_PairedLayers], grouping: _Grouping, rank: int, ranks: int) -> None:
        """Run with one rank's share of these blocks, and raise if any linear layer gets other values than it should."""

        def share(unit: int, parts: tuple[int, ...]) -> Tensor:
            own: list[int] = []
            for offset, count in zip(itertools.accumulate(parts, initial=0), parts, strict=False):
                needed = units_needed(count, grouping.heads, ranks)[rank]
                own += [offset + needed[0] + index for index in even_groups(needed)]
            return unit_columns(own, unit)

        by_head = (grouping.heads,)
        inputs = dict.fromkeys(
            (block.row for block in blocks), share(self._widths(blocks[0].row)[0] // by_head[0], by_head)
        )
        outputs = {table: share(1, by_head) for block in blocks for table in block.tables}
        for at, columns in enumerate(grouping.columns):
            outputs |= dict.fromkeys((block.columns[at] for block in blocks), share(*columns))
        calls = iter(self._calls)

        def run(path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (call := next(calls)).path != path:
                raise ValueError("Another module runs.")
            if isinstance(forward, LowRank):
                assert call.input is not None
                _require_close(tensors_in(args, kwargs)[0], call.input[..., inputs.get(path, slice(None))])
            elif path not in outputs:
                return forward(*args, **kwargs)
            return call.output[..., outputs.get(path, slice(None))].clone()

        with self._around_leaves(run):
            for found, expected in zip(self._trial.run(), self._output, strict=True):
                _require_close(found, expected)

    @contextlib.contextmanager
    def _around_leaves(self, around: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in self._leaves.items():
                stack.enter_context(replaced(module, "forward", functools.partial(around, path, module.forward)))
            yield

    def _styles(self, block: _PairedLayers, grouping: _Grouping) -> dict[str, Any]:
        heads, unit = grouping.heads, self._widths(block.row)[0] // grouping.heads
        styles: dict[str, Any] = {block.path: grouping.sizes} if grouping.sizes != LocalSizes(heads) else {}
        for path, (own_unit, parts) in zip(block.columns, grouping.columns, strict=True):
            options: dict[str, Any] = {"unit": own_unit} if own_unit > 1 else {}
            options |= {"parts": len(parts) if len(set(parts)) == 1 else parts} if len(parts) > 1 else {}
            options |= {"heads": heads} if max(parts) < heads else {}
            styles[path] = functools.partial(ColumnLinear, **options) if options else "column"
        styles[block.row] = functools.partial(RowLinear, unit=unit) if unit > 1 else "row"
        return styles | dict.fromkeys(block.norms, "shared") | dict.fromkeys(block.tables, "heads")

    def _gathered(self, block: _PairedLayers) -> dict[str, Any]:
        """An attention whose code needs all its heads can still have its weights shared out."""
        is_attention = (
            self._head_counts(block)
            and sum(self._widths(path)[1] for path in block.columns) > self._widths(block.row)[0]
        )
        linears = (*block.columns, block.row) if is_attention else ()
        return {path: GATHERED for path in linears if self._widths(path)[1] >= self._tp}


def _ways(width: int, heads: int, unit: int, siblings: int) -> list[_Columns]:
    """Return the ways in which a column layer's outputs may belong to the heads."""
    units, ways = width / unit, []
    if not units % heads:
        ways.append(_Columns(unit, (heads,) * int(units // heads)))
    if unit > 1 and not units % 1 and units < heads and not heads % units:  # Key-value heads.
        ways.append(_Columns(unit, (int(units),)))
    if unit > 1 and siblings == 1 and not (kv := (units - heads) / 2) % 1 and 0 < kv < heads and not heads % kv:
        ways.append(_Columns(unit, (heads, int(kv), int(kv))))
    if units != heads and not width % heads:  # Each head's parts lie together, or its keys have another size.
        ways.append(_Columns(width // heads, (heads,)))
    return ways


def _sizes(settings: dict[str, int], width: int, heads: int, kv_heads: int) -> Iterator[LocalSizes]:
    """Yield the sets of attributes that may have to follow a rank's share, the smallest first.

    The block's own counts of heads always do, since code that the trial has not reached may read them.
    """

    def named(value: int, pattern: str | re.Pattern[str]) -> list[str]:
        return [path for path, own in settings.items() if own == value and re.search(pattern, path.rpartition(".")[2])]

    counts = named(heads, _COUNTS_HEADS) if heads < width else []
    widths = [path for path in named(width, "") if "config." not in path]
    own = [path for path in counts if "config." not in path]
    shared: dict[str, Any] = {}
    if kv_heads < heads:
        kv_names = named(kv_heads, _COUNTS_HEADS) + named(width // heads * kv_heads, _OF_KEYS)
        groups = named(heads // kv_heads, "group|rep")
        shared = {"kv_heads": kv_heads, "kv_names": tuple(name for name in kv_names if "config." not in name)}
        shared["group_names"] = tuple(groups)
    options = [own, *([*own, name] for name in widths), own + widths, counts, counts + widths]
    for names in dict.fromkeys(map(tuple, options)):
        yield LocalSizes(heads, names, **shared)


def path_within(outer: str, path: str) -> str:
    """Return a module's path as it is seen from a module around it."""
    return path.removeprefix(outer).lstrip(".")


def _require_close(found: Tensor, expected: Tensor) -> None:
    """Values that are not finite show nothing, and so do not pass."""
    found, expected = found.detach(), expected.detach()
    if (
        found.shape != expected.shape
        or not torch.dist(found.float(), expected.float()) <= 1e-4 * expected.float().norm()
    ):
        raise ValueError("They differ.")
