"""Running one block twice on the same input, sharded and whole, forward and backward."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypar.errors import RayparError, describe_exception
from raypar.nn.checks.fingerprints import are_alike, sketch
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.comparison.blocks import ModelBlock, joined
from raypar.nn.comparison.findings import Finding, FindingKind, Phase, relative_error
from raypar.nn.comparison.nans import is_unsound
from raypar.nn.layers.linear import ColumnLinear, RowLinear
from raypar.nn.models import own_layers, sequence_parallel, whole_copy
from raypar.nn.models.trial_model import tensors_in
from raypar.nn.rng.seeds import same_draws_again
from raypar.nn.shards.info import shards_of
from raypar.nn.shards.inventory import LocalShard, without_wrappers
from raypar.rank.context import Rank

_PLAN = (
    "What comes to it is wrong already. A column layer that fuses projections needs parts=, attention needs unit=, "
    "and nothing between a column layer and its row layer may mix features."
)
_REDUCTION = "What comes to it is right. Does it sum its output over tp, and is it the same on all those ranks?"
_OWN_FEATURES = "Between a column layer and its row layer, a module must treat each feature or head by itself."
_SHARED = "If it works on this rank's features or heads alone, give it the style 'shared', which sums its gradient."
_ENTRANCE = "A replicated tensor that goes into sharded work needs its gradient summed over tp, as a column layer does."
_UNEQUAL = "Something before it is random, or depends on the rank. The ranks of a tp group also need the same batch."


class Unrunnable(Exception):
    """The block cannot be copied, or its code cannot run with whole layers."""


class _Seen(NamedTuple):
    """What one module got and gave in a run."""

    input: Tensor | None
    output: Tensor


class _BlockCopy:
    """A copy of the block, with its own copy of the arguments. Parameters are those of `given`."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, given: dict[int, Tensor]) -> None:
        leaves = {
            id(tensor): tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors_in(args, kwargs)
        }
        self.inputs = [leaf for leaf in leaves.values() if leaf.requires_grad]
        known = given | {key: leaf.clone() for key, leaf in leaves.items()}  # A module may work in place.
        self.module, self._args, self._kwargs = copy.deepcopy((module, args, kwargs), known)
        self.seen: dict[str, _Seen] = {}  # By module, in the order in which they end.

    def forward(self, device: torch.device) -> list[Tensor]:
        """Run the copy, note each module's input and output, and return its tensors."""

        def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if outputs := tensors_in(output):
                self.seen.setdefault(name, _Seen(next(iter(tensors_in(args)), None), outputs[0].detach().clone()))

        for name, module in self.module.named_modules():
            module.register_forward_hook(partial(record, name))
        with same_draws_again(device):
            return tensors_in(self.module(*self._args, **self._kwargs))

    def release(self) -> None:
        """Free the copy's tensors.

        The copy refers to itself, so its tensors would otherwise wait for the garbage collector.
        """
        for module in self.module.modules():
            module._parameters.clear()
            shards_of(module).clear()
        vars(self).clear()


class BlockTrial:
    """Compares one sharded block with the whole one, in its output and gradients.

    Its `findings` have an order within the block only.
    """

    def __init__(self, block: ModelBlock, me: Rank, tolerance: float) -> None:
        self.findings: list[Finding] = []
        self.largest_error = 0.0
        self._block = block
        self._me = me
        self._tolerance = tolerance
        self._modules = dict(block.module.named_modules())

    def run(self, args: Any, kwargs: Any) -> None:
        """Run both copies on these arguments, and add to `findings`. Call it on all tp ranks."""
        self._check_input(tensors_in(args, kwargs)[:1])
        own, full = self._copies(args, kwargs)
        try:
            outputs = own.forward(self._me.device)
            try:
                expected = full.forward(self._me.device)
            except Exception as error:
                self._me.process.raise_if_aborted()
                raise Unrunnable(describe_exception(error)) from None
            if not outputs or not expected:
                raise Unrunnable("it returns no tensor")
            # Only the first output must be whole. Others, such as attention's weights, may be this rank's.
            self._check_outputs(outputs[0], expected[0], own.seen, full.seen)
            self._check_gradients(outputs[0], expected[0], own, full)
        finally:
            own.release()
            full.release()

    def _copies(self, args: Any, kwargs: Any) -> tuple[_BlockCopy, _BlockCopy]:
        """Return the sharded copy and the whole one."""
        module = self._block.module
        wholes: dict[int, Tensor] = {}
        for layer in module.modules():
            if own_layers.is_users(layer):
                raise Unrunnable(f"raypar does not know what a whole {type(layer).__name__} computes")
            for name, parameter in layer.named_parameters(recurse=False):
                wholes[id(parameter)] = nn.Parameter(whole_copy.gathered(layer, name).detach(), parameter.requires_grad)
        try:
            own = _BlockCopy(module, args, kwargs, {id(parameter): parameter for parameter in module.parameters()})
            full = _BlockCopy(module, args, kwargs, wholes)
        except (RayparError, TypeError, RuntimeError) as error:
            raise Unrunnable(f"copying it gave {describe_exception(error)}") from None
        entry = own.module if self._block.entry is module else next(own.module.children())
        entry._forward_pre_hooks.clear()  # They have run already.
        sequence_parallel.on_whole_sequences(entry)
        for submodule in full.module.modules():
            whole_copy.silence(submodule)
        whole_copy.make_whole(full.module, getattr)
        return own, full

    def _check_input(self, inputs: Sequence[Tensor]) -> None:
        for tensor in inputs:
            sketches = mappings.all_objects((tensor.shape, sketch(tensor).tolist()), self._me.group("tp"))
            if not all(shape == sketches[0][0] and are_alike(sketches[0][1], sketch) for shape, sketch in sketches):
                what = "its input differs between the ranks of a tp group,"
                self.findings.append(Finding((Phase.FORWARD, 0), "input", self._block.name, what, _UNEQUAL))

    def _check_outputs(self, result: Tensor, expected: Tensor, own: dict[str, _Seen], full: dict[str, _Seen]) -> None:
        """Compare the outputs, and if they differ, find the first module in which they do.

        Inner outputs are looked at only to place a fault: equal shapes there need not mean the same heads.
        """
        error = relative_error(result, self._own_part("", result, expected, is_result=True))
        if any(mappings.all_objects(any(is_unsound(seen.output) for seen in own.values()), self._me.group("tp"))):
            return  # The NaN is the finding, and a difference only follows from it.
        if error <= self._tolerance:
            self.largest_error = max(self.largest_error, error)
            return
        for position, (name, (input, output)) in enumerate(own.items(), 1):
            if name not in full:
                continue
            right = self._own_part(name, output, full[name].output, is_result=not name)
            if (inner := relative_error(output, right)) > self._tolerance and (output.shape == right.shape or not name):
                advice = self._advice(name, input, full[name].input)
                order = Phase.FORWARD, position, advice == _REDUCTION  # Only one rank's input may be wrong.
                self._add(order, "output", name, "its output differs from the whole model's", advice, inner)
                return

    def _advice(self, name: str, input: Tensor | None, whole_input: Tensor | None) -> str:
        """Choose the likeliest cause, from whether the module's input was wrong already."""
        layer = self._modules[name]
        if isinstance(layer, RowLinear) and input is not None and whole_input is not None:
            is_wrong = relative_error(input, self._own_part(name, input, whole_input)) > self._tolerance
            return _PLAN if is_wrong else _REDUCTION
        return _OWN_FEATURES if name and not shards_of(layer) else _REDUCTION

    def _own_part(self, name: str, given: Tensor, right: Tensor, is_result: bool = False) -> Tensor:
        """Cut the whole model's activation down to this rank's features, if those can be told."""
        layer = self._modules[name]
        if isinstance(layer, ColumnLinear):
            return right if layer.gather else _features(layer, right, layer._repeats)
        kind = ColumnLinear if is_result else RowLinear
        for candidate in (layer, *self._modules.values()) if given.ndim and given.shape != right.shape else ():
            if isinstance(candidate, kind):
                shard = shards_of(candidate)["weight"]
                if (shard.sizes[shard.index], shard.shape[shard.dim]) == (given.size(-1), right.size(-1)):
                    return _features(candidate, right)
        return right

    def _check_gradients(self, output: Tensor, expected: Tensor, own: _BlockCopy, full: _BlockCopy) -> None:
        """Compare the gradients of the parameters and the input.

        They start from a random gradient of the output, which shows any error that the real one would.
        """
        if not (output.requires_grad and expected.requires_grad):
            return
        generator = torch.Generator(expected.device).manual_seed(0)
        seed = torch.randn(expected.shape, generator=generator, device=expected.device, dtype=expected.dtype)
        own_seed = self._own_part("", output, seed, is_result=True)
        if own_seed.shape != output.shape:
            return
        names = [name for name, parameter in own.module.named_parameters() if parameter.requires_grad]
        given = _gradients(output, own_seed, own, names)
        right = _gradients(expected, seed, full, names)
        floor = min(1.0, 100 * self._tolerance) * max(map(_typical_size, right[: len(names)]), default=0.0)
        ends = list(own.seen)
        for name, *both in zip(names, given, right, strict=False):
            path, _, leaf = name.rpartition(".")
            advice = _PLAN if shards_of(self._modules[path]) else _SHARED
            position = -ends.index(path) if path in ends else 0  # The backward pass begins at the end.
            self._check_gradient(position, path, leaf, advice, self._parameter_error(name, both[0], both[1], floor))
        first = "" if self._block.entry is self._block.module else next(iter(self._block.module._modules))
        for pair in zip(given[len(names) :], right[len(names) :], strict=True):
            self._check_gradient(1, first, "input", _ENTRANCE, relative_error(*pair))

    def _check_gradient(self, position: int, path: str, of: str, advice: str, error: float) -> None:
        if error > self._tolerance:
            what = f"the gradient of its {of} differs from the whole model's"
            self._add((Phase.BLOCK_GRADIENTS, position), "gradient", path, what, advice, error)
        else:
            self.largest_error = max(self.largest_error, error)

    def _parameter_error(self, name: str, given: Tensor, right: Tensor, floor: float) -> float:
        path, _, leaf = name.rpartition(".")
        shard = shards_of(self._modules[path]).get(leaf)
        if shard is not None and shard.experts:  # An expert gets the tokens of other replicas too.
            given = mappings.summed(given, device_group(self._me, "edp"))
            right = mappings.summed(right, device_group(self._me, "dp", "cp"))
        blocks = LocalShard(given, shard).blocks()
        return max((relative_error(block.data, right[block.place], floor) for block in blocks), default=0.0)

    def _add(self, order: tuple[int, ...], kind: FindingKind, name: str, what: str, advice: str, error: float) -> None:
        path = without_wrappers(f"{joined(self._block.path, name)}.").rstrip(".")
        self.findings.append(Finding(order, kind, path, what, advice, error))


def _features(layer: nn.Module, whole_activation: Tensor, repeats: Tensor | None = None) -> Tensor:
    """Cut a whole activation down to the features that this rank's shard of `layer` has."""
    shard = shards_of(layer)["weight"]
    own = torch.cat([whole_activation[..., start:stop] for start, stop in shard.spans[shard.index]], -1)
    return own if repeats is None else own.index_select(-1, repeats.to(own.device))


def _gradients(output: Tensor, seed: Tensor, run: _BlockCopy, names: Sequence[str]) -> Sequence[Tensor]:
    wanted = [*map(run.module.get_parameter, names), *run.inputs]
    return torch.autograd.grad(output, wanted, seed, materialize_grads=True) if wanted else ()


def _typical_size(gradient: Tensor) -> float:
    return float(gradient.float().nan_to_num(0, 0, 0).norm()) / math.sqrt(max(1, gradient.numel()))
