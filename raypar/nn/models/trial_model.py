"""A copy of a model that runs on the CPU in a moment, whatever its size, to learn how its modules work together.

It has none of the model's weights. A linear layer is a random map of low rank. Of a list's layers that are alike only the
first two run, and the others return what the second did. Autograd's graph then says which outputs go into which inputs.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError, describe_exception
from raypar.nn.models.example_inputs import arguments_of, guessed_examples
from raypar.nn.models.families import is_linear, is_transformers
from raypar.nn.rng.seeds import ConstantDraws
from raypar.patches.torch_internals import pytree

RANK = 16
MOST_WRITTEN = 1 << 18  # A larger parameter is a view that repeats few numbers.
MOST_MULTIPLIED = 1 << 24  # A module with a larger stack of matrices, such as experts, returns its input.
_LAYER_NUMBER = re.compile("layer|idx|index|_id$")


class TrialModel:
    """The copy, and the example that it runs on."""

    def __init__(self, model: nn.Module, example: Any = None) -> None:
        """Without an `example`, `first_run` tries made-up ones."""
        self._generator = torch.Generator().manual_seed(0)
        self._example = example
        self._modes: tuple[bool, ...] = ()  # Whether each pass of a run is in `train()`.
        self._outputs: defaultdict[object, list[tuple[str, Any]]] = defaultdict(list)
        self.twins: dict[str, str] = {}  # For each layer that does not run, the one that stands for it.
        with _isolated():
            self.model = copy_with(model, self._stand_in).eval()
        for path, module in self.model.named_modules():
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
            vars(module).pop("_compiled_call_impl", None)
            config: Any = vars(module).get("config")
            if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
                config._attn_implementation = "eager"
            if is_linear(module):
                module.forward = LowRank(module, self._generator)
            elif any(own.ndim > 2 and own.numel() > MOST_MULTIPLIED for own in module.parameters(recurse=False)):
                module.forward = lambda first, *_, **__: first
            for name, layer in module.named_children() if isinstance(module, nn.ModuleList | nn.Sequential) else ():
                if sum(map(is_linear, layer.modules())) > 1:
                    kind = path, kind_of(layer)
                    layer.forward = functools.partial(self._layer, f"{path}.{name}".lstrip("."), kind, layer.forward)

    def first_run(self, before_each: Callable[[], object]) -> list[Tensor] | None:
        """Run on the example, or on the first made-up one that works, and in `train()` too if it can. Else return None."""
        given, failure = self._example, None
        with _isolated():
            for example in guessed_examples(self.model) if given is None else [given]:
                for modes in [(False,)] if is_transformers(self.model) else [(False, True), (False,)]:
                    self._example, self._modes = example, modes
                    self.twins.clear()
                    before_each()
                    try:
                        return self.run()
                    except Exception as error:
                        failure = error
        if given is not None:
            raise UsageError(f"The model cannot run on this example: {describe_exception(failure)}") from failure  # type: ignore[arg-type]
        return None

    def run(self) -> list[Tensor]:
        """Run on the example, and return the tensors that a loss may be made of."""
        found = []
        for is_training in self._modes:
            self._outputs.clear()
            with _isolated(), torch.enable_grad(), ConstantDraws(0.5) if is_training else contextlib.nullcontext():
                args, kwargs = pytree.tree_map_only(Tensor, _on_host, arguments_of(self._example))
                found += results_in(self.model.train(is_training)(*args, **kwargs), self.model)
        return found

    def _layer(self, path: str, kind: object, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        earlier = self._outputs[kind, *(tensor.shape for tensor in tensors_in(args, kwargs))]
        if len(earlier) < 2 or any(path == other for other, _ in earlier):
            earlier.append((path, output := forward(*args, **kwargs)))
            return output
        self.twins[path], output = earlier[-1]
        return pytree.tree_map_only(Tensor, Tensor.clone, output)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
            return _on_host(torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor)
        numbers = torch.randn(sum(tensor.shape) + 1, generator=self._generator, dtype=torch.float32)
        numbers = numbers / math.sqrt(max(1, tensor.shape[1:].numel())) if tensor.ndim > 1 else 1 + numbers / 10
        values = numbers.as_strided(tensor.shape, [1] * tensor.ndim)
        return nn.Parameter(values.contiguous() if values.numel() <= MOST_WRITTEN else values)


class LowRank:
    """A linear layer's forward pass in the trial."""

    def __init__(self, layer: Any, generator: torch.Generator) -> None:
        self.inputs, self.outputs = layer.weight.shape[:: -1 if isinstance(layer, nn.Linear) else 1]
        self._generator = generator

    @functools.cached_property
    def _factors(self) -> list[Tensor]:
        shapes = (self.inputs, RANK), (RANK, self.outputs)
        return [
            torch.randn(shape, generator=self._generator, dtype=torch.float32) / shape[0] ** 0.5 for shape in shapes
        ]

    def __call__(self, input: Tensor) -> Tensor:
        return input.float() @ self._factors[0] @ self._factors[1]


class Dataflow:
    """Says from which marked tensors, and which parameters, a tensor has been computed."""

    def __init__(self, model: nn.Module) -> None:
        self._marks: dict[Tensor, Any] = {parameter: path for path, parameter in model.named_parameters()}

    def marked(self, output: Any, mark: object) -> Any:
        """Return the same values, which from here on are known only by `mark`."""

        def leaf(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            self._marks[fresh := tensor.detach().requires_grad_()] = mark
            with torch.enable_grad():
                return fresh.clone()

        return pytree.tree_map_only(Tensor, leaf, output)

    def sources(self, *values: Any) -> list[Any]:
        """Return the marks, and the names of the parameters, that go into any of these."""
        tensors = tensors_in(*values)
        found = [self._marks.get(tensor) for tensor in tensors if tensor.is_leaf]
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        seen = {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                found += [self._marks.get(node.variable)] if hasattr(node, "variable") else []
                waiting += [earlier for earlier, _ in node.next_functions]
        return [mark for mark in dict.fromkeys(found) if mark is not None]


def tensors_in(*values: Any) -> list[Tensor]:
    """List the tensors in nested containers."""
    found = []
    for leaf in pytree.tree_leaves(values):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):  # Such as a BatchEncoding.
            found += tensors_in(*leaf.values())
    return found


def results_in(output: Any, model: nn.Module) -> list[Tensor]:
    """Return the tensors of a model's output that count. Of one of transformers' that is the first, beside its loss."""
    if isinstance(output, Mapping):
        output = [value for name, value in output.items() if name != "loss" or not is_transformers(model)]
    return tensors_in(output)[: 1 if is_transformers(model) else None]


def stashes_in(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Find where a pass has left a tensor with a gradient on a module, as an auxiliary loss often is."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.grad_fn is not None
    ]


def copy_with(model: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a model with other tensors. It shares any attribute that cannot be copied, such as a lock or an open file."""
    modules = list(model.modules())
    attributes = [value for module in modules for name, value in vars(module).items() if name != "_modules"]
    tensors = {id(tensor): tensor for tensor in tensors_in(attributes)}
    kept: dict[int, Any] = {key: change(tensor) for key, tensor in tensors.items()}
    with contextlib.suppress(Exception):
        return copy.deepcopy(model, dict(kept))
    memo = kept | {id(module): module for module in modules}
    for value in attributes:
        try:
            copy.deepcopy(value, memo)
        except Exception:
            kept[id(value)] = value
    return copy.deepcopy(model, kept)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """In this block nothing depends on the program's modes, changes its generator, or warns it."""
    with (
        torch.inference_mode(False),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)


def kind_of(layer: nn.Module) -> tuple[object, ...]:
    """All that makes a layer compute otherwise than its neighbour, but for its number and its rates."""
    return tuple(
        (
            type(module),
            *(parameter.shape for parameter in module.parameters(recurse=False)),
            *(
                (name, value)
                for name, value in vars(module).items()
                if isinstance(value, str | bool) or (isinstance(value, int) and not _LAYER_NUMBER.search(name))
            ),
        )
        for module in layer.modules()
    )
