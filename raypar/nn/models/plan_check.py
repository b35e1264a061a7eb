"""Checking a user's plan against the same block with whole layers, before any row layer's result is used.

A block is the smallest module that has a column layer, a row layer and a forward pass. Two copies of it run, without
randomness: one as it is, and one whose layers gather their weights, one at a time. The row layers' inputs must agree.
Then a third copy runs with its random draws, and must give the same output on all ranks, and the same gradients of
what is whole.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raypar.errors import UsageError, describe_exception
from raypar.nn.checks.fingerprints import are_alike, sketch
from raypar.nn.checks.inputs import require_same_input
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.layers.summed_gradients import has_gradients_summed
from raypar.nn.models.trial_model import tensors_in
from raypar.nn.models.whole_copy import gathered, make_whole, silence
from raypar.nn.rng import generators
from raypar.nn.rng.seeds import ConstantDraws
from raypar.nn.rng.tp_rng import outside_graphs
from raypar.nn.shards.info import shards_of
from raypar.nn.shards.inventory import class_of, is_fsdp
from raypar.patches.torch_internals import pytree
from raypar.rank.context import Rank
from raypar.rank.cuda_sync import settle

_ESCAPE = "If the model's own code sees to this, pass check=False."
_GATHER = "The style 'gather' on each of this block's layers is exact whatever it computes."
_suspensions: list[None] = []


def on_first_input(model: nn.Module, me: Rank) -> None:
    """Hook each of the model's blocks, so that it is checked when it first runs."""
    blocks: dict[str, None] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, ColumnLinear) and not layer.gather:
            names = path.split(".")
            outer = (".".join(names[:depth]) for depth in reversed(range(len(names))))
            if (
                block := next((outer_path for outer_path in outer if _is_block(model.get_submodule(outer_path))), None)
            ) is not None:
                blocks[block] = None
    claimed: set[nn.Module] = set()
    for path in sorted(blocks, key=len, reverse=True):  # A row layer belongs to the innermost block around it.
        module = model.get_submodule(path)
        rows = {name: module for name, module in module.named_modules() if isinstance(module, RowLinear)}
        rows = {name: row for name, row in rows.items() if row not in claimed}
        claimed.update(rows.values())
        check = _BlockCheck(path, module, list(rows), me)
        module.forward = functools.update_wrapper(functools.partial(check.around, module.forward), module.forward)
        for name, row in rows.items():
            row.register_forward_pre_hook(functools.partial(check.before_row, name))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """In this block no check starts."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


def _is_block(module: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and any(isinstance(module, RowLinear) for module in module.modules())


class _BlockCheck:
    """Checks the plan of one block.

    A block is checked at its first input in each mode. It is checked again if another row layer then runs, or if an input of
    a new shape makes it call other functions.
    """

    def __init__(self, path: str, block: nn.Module, rows: list[str], me: Rank) -> None:
        self._path = path
        self._block = block
        self._me = me
        self._rows = rows
        modes = list(itertools.product((True, False), repeat=2))
        self._due = {mode: set(rows) for mode in modes}  # The row layers that have yet to pass.
        self._has_run = dict.fromkeys(modes, False)
        self._shapes: set[object] = set()  # Of the inputs that it has had, each with the mode.
        self._branches: set[object] = set()  # The sets of functions that it has called for those.
        self._arguments: tuple[Any, Any] | None = None  # Of the block's running pass.
        self._tried: set[str] = set()  # The modules that have been compared on those.
        self._level = 0.99  # Of the draws in a comparison. It alternates, since a mask of the block's may keep nothing.

    @property
    def _mode(self) -> tuple[bool, ...]:
        return self._block.training, torch.is_grad_enabled()

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The block's forward pass, with the check before it if that is due."""
        if _suspensions:
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            shapes = self._mode, *(tensor.shape for tensor in tensors_in(args, kwargs))
            if shapes not in self._shapes:
                return self._on_new_shapes(shapes, forward, args, kwargs)
        return self._checked(forward, args, kwargs)

    def _on_new_shapes(self, shapes: object, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the block, and then check it on the same input if it has taken a new branch."""
        if not self._has_run[self._mode]:
            self._shapes.add(shapes)
            return self._checked(forward, args, kwargs)
        arguments = _copy(nn.Module(), (args, kwargs))[1]
        with _Calls() as calls:
            output = self._checked(forward, args, kwargs)
        if host.highest([(branch := (self._mode, frozenset(calls.names))) not in self._branches], self._me, "tp")[0]:
            self._arguments = arguments
            try:
                self._run()
            finally:
                self._arguments = None
        self._shapes.add(shapes)
        self._branches.add(branch)
        return output

    def _checked(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._due[self._mode]:
            return forward(*args, **kwargs)
        self._arguments = args, kwargs
        self._tried = set()
        try:
            if not self._has_run[self._mode]:  # Before the pass has changed a cache among its arguments.
                outside_graphs(self._run)()
            return forward(*args, **kwargs)
        finally:
            self._arguments = None

    def before_row(self, name: str, row: nn.Module, args: Any) -> None:
        """Check again if a row layer runs that no check has reached, as on another branch of the block."""
        if _suspensions or name not in self._due[self._mode]:
            return
        if self._arguments is not None and name not in self._tried:
            outside_graphs(self._run)()
        if name not in self._tried and all(name in due for due in self._due.values()):
            raise self._unchecked(f"{self._name(name)} runs, but not in that module's forward pass")

    def _run(self) -> None:
        """Run all the comparisons on the arguments of the running pass."""
        assert self._arguments is not None
        for tensor in tensors_in(self._arguments)[:1]:
            require_same_input(tensor, self._me)  # Different inputs would pass for a wrong plan.
            settle(self._me.process)
        self._level = 1 - self._level
        with torch.no_grad(), suspended():
            with ConstantDraws(self._level):
                whole, own = (self._trial(is_whole)[0] for is_whole in (True, False))
            self._compare(own, whole)
            self._require_equal_draws()
        if torch.is_grad_enabled():
            self._require_whole_gradients()
        self._tried = set(map(_without_adapter, whole))
        # An input of no rows, zeros or NaN shows nothing, so the next one is tried too.
        shown = {_without_adapter(name) for name, given in whole.items() if given.any() and given.isfinite().all()}
        self._due[self._mode] -= shown
        self._has_run[self._mode] = shown.issuperset(self._tried.intersection(self._rows))

    def _compare(self, own: dict[str, Tensor], whole: dict[str, Tensor]) -> None:
        """Raise on all tp ranks if any module got other inputs in the sharded copy than in the whole one."""
        names = [name for name, _ in self._block.named_modules()]
        wrong = [name for name in own if _is_wrong(self._block, name, own[name], whole.get(name))]
        rows = [name for name in wrong if isinstance(self._block.get_submodule(name), RowLinear)]
        firsts = [1 + names.index(found[0]) if found else 0 for found in (rows, wrong)]
        row, other = host.highest(firsts, self._me, "tp")
        if row:
            raise UsageError(
                f"The plan is wrong: {self._name(names[row - 1])} gets other values than in the whole model. A column "
                "layer that fuses projections needs ColumnLinear's parts, attention needs its unit, and nothing between "
                f"the two layers may mix features. {_GATHER} {_ESCAPE}"
            )
        if other:
            raise UsageError(
                f"The plan is wrong: {self._name(names[other - 1])} works on this rank's features alone, so its gradient "
                f"would be partial. Give it the style 'shared'. {_ESCAPE}"
            )

    def _require_equal_draws(self) -> None:
        """Raise unless the block's output is the same on all tp ranks, random draws included.

        A block may draw on replicated activations after its first column layer. Then all its draws must be shared.
        """
        if self._has_equal_draws():
            return
        for layer in self._block.modules():
            if isinstance(layer, ColumnLinear):
                layer.rng = None
        if not self._has_equal_draws():
            raise UsageError(
                f"The plan is wrong: {self._name('')} gives other values on each tp rank. Between a column layer and its "
                f"row layer, it may draw random numbers for activations that all ranks share. {_GATHER} {_ESCAPE}"
            )

    def _has_equal_draws(self) -> bool:
        inputs, output = self._trial(is_whole=False)
        columns = [given for name, given in inputs.items() if isinstance(self._block.get_submodule(name), ColumnLinear)]
        shared = [sketch(tensor).tolist() for tensor in columns + tensors_in(output)[: self._ends_in_row(inputs)]]
        first, *others = mappings.all_objects(shared, self._me.host_group("tp"))
        return all(len(first) == len(theirs) and all(map(are_alike, first, theirs)) for theirs in others)

    def _require_whole_gradients(self) -> None:
        """Raise unless the gradients of the input and of the whole parameters are the same on all tp ranks.

        What is whole, but meets sharded activations other than through a column layer, gets a partial gradient.
        """
        # Activation checkpointing must not count what the copy saves.
        with suspended(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            arguments = _copy(nn.Module(), self._arguments)[1]
            given = [tensor.requires_grad_() for tensor in tensors_in(arguments)[:1] if tensor.is_floating_point()]
            inputs, output = self._trial(False, arguments)
            outputs = [tensor for tensor in tensors_in(output)[: self._ends_in_row(inputs)] if tensor.requires_grad]
            whole = dict(zip([f"the input of {self._name('')}"], given, strict=False))
            whole = {self._name(name): tensor for name, tensor in _whole_parameters(self._block)} | whole
            if not outputs or not whole:
                return
            total = (outputs[0] * torch.ones_like(outputs[0]).cumsum(-1).cos()).sum()
            gradients = torch.autograd.grad(total, list(whole.values()), allow_unused=True, materialize_grads=True)
        sketches = [sketch(gradient.to_dense()).tolist() for gradient in gradients]
        first, *others = mappings.all_objects(sketches, self._me.host_group("tp"))
        least = 1e-3 * max(
            pair[0] for pair in first
        )  # A gradient that is zero but for rounding differs by all its size.
        for name, (tolerance, *sums), *theirs in zip(whole, first, *others, strict=True):
            if not all(are_alike([max(tolerance, least), *sums], peer_values) for peer_values in theirs):
                raise UsageError(
                    f"The plan is wrong: {name} is whole, but works on this rank's features alone, so its gradient would "
                    f"be partial. A parameter may go into a module with the style 'shared'. {_GATHER} {_ESCAPE}"
                )

    def _ends_in_row(self, inputs: dict[str, Tensor]) -> bool:
        """Whether the block's last sharded layer is a row layer.

        It may also be a column layer, and return this rank's features.
        """
        last = next((module for name in reversed(inputs) if shards_of(module := self._block.get_submodule(name))), None)
        return isinstance(last, RowLinear)

    def _trial(self, is_whole: bool, arguments: Any = None) -> tuple[dict[str, Tensor], Any]:
        """Run a copy. Returns what each of its modules with parameters first gets, and its output."""
        found: dict[str, Tensor] = {}

        def record(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            for given in tensors_in(args, kwargs)[:1]:
                found.setdefault(name, given.clone())

        states = generators.states(self._me)
        try:
            block, (args, kwargs) = _copy(self._block, self._arguments)
            if arguments is not None:  # The pass may change its input in place, which a leaf does not allow.
                args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
            if is_whole:
                make_whole(block, gathered)
            for name, module in block.named_modules():
                silence(module)
                if isinstance(module, RowLinear) or next(module.parameters(recurse=False), None) is not None:
                    module.register_forward_pre_hook(functools.partial(record, name), with_kwargs=True)
            return found, block.forward(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._me.process.raise_if_aborted()
            if isinstance(error, UsageError):
                raise
            how = "with whole layers" if is_whole else "with this rank's"
            raise self._unchecked(f"{how}, a copy gave {describe_exception(error)}") from error
        finally:
            generators.restore(self._me, states)

    def _unchecked(self, why: str) -> UsageError:
        return UsageError(f"The plan for {self._name('')} cannot be checked: {why}. {_GATHER} {_ESCAPE}")

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}".strip(".") or "the model"


class _Calls(TorchFunctionMode):
    """Notes which of torch's functions are called."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def _without_adapter(name: str) -> str:
    """PEFT moves a layer to `base_layer`."""
    return name.removesuffix(".base_layer")


def _copy(block: nn.Module, arguments: Any) -> Any:
    """Copy a block and its arguments.

    It shares the parameters, and any attribute that cannot be copied, such as a lock or an open file.
    """
    modules = list(block.modules())
    kept: dict[int, Any] = {id(parameter): parameter for parameter in block.parameters()}
    attributes = [value for module in modules for name, value in vars(module).items() if name != "_modules"]
    kept |= {
        id(tensor): tensor.detach().clone() for tensor in tensors_in(arguments, attributes) if id(tensor) not in kept
    }
    for value in attributes:
        try:
            copy.deepcopy(value, kept | {id(module): module for module in modules})
        except Exception:
            kept[id(value)] = value
    classes = {module: type(module) for module in modules if is_fsdp(module)}  # FSDP's refuse to be copied.
    try:
        for module in classes:
            module.__class__ = class_of(module)
        return copy.deepcopy((block, arguments), kept)
    finally:
        for module, cls in classes.items():
            module.__class__ = cls


def _whole_parameters(block: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters that are trained, and whose gradients nothing sums over tp."""
    if not shards_of(block) and not has_gradients_summed(block):
        yield from (
            (prefix + name, parameter)
            for name, parameter in block.named_parameters(recurse=False)
            if parameter.requires_grad
        )
        for name, child in block.named_children():
            yield from _whole_parameters(child, f"{prefix}{name}.")


def _is_wrong(block: nn.Module, name: str, own: Tensor, whole: Tensor | None) -> bool:
    """Whether a module's input in the sharded copy shows a fault in the plan."""
    module = block.get_submodule(name)
    if whole is None:
        return isinstance(module, RowLinear)
    if isinstance(module, RowLinear):
        shard = shards_of(module)["weight"]
        expected = whole[..., slice(*shard.spans[shard.index][0])].float()
        tolerance = 3e-2 if own.itemsize < 4 else 1e-3
        return own.shape != expected.shape or bool((own - expected).norm() > tolerance * expected.norm())
    names = name.split(".")
    is_summed = any(has_gradients_summed(block.get_submodule(".".join(names[:end]))) for end in range(len(names) + 1))
    is_trained = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    return own.shape != whole.shape and is_trained and not is_summed and not shards_of(module)
