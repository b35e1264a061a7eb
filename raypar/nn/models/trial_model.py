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
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.models.example_inputs import arguments_of, guessed_examples
from raypar.nn.models.families import is_linear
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

    def first_run(self, before_each: Callable[[], object]) -> Any:
        """Run on the example, or on the first made-up one that works. Returns the output, or else None."""
        if self._example is not None:
            return self.run()
        with _isolated():
            for example in guessed_examples(self.model):
                self._example = example
                before_each()
                self.twins.clear()
                with contextlib.suppress(Exception):
                    return self.run()
        return None

    def run(self) -> Any:
        """Run on the example."""
        self._outputs.clear()
        with _isolated(), torch.enable_grad():
            args, kwargs = pytree.tree_map_only(Tensor, _on_host, arguments_of(self._example))
            return self.model(*args, **kwargs)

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
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def copy_with(model: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a model with other tensors. It shares any attribute that cannot be copied, such as a lock or an open file."""
    modules = list(model.modules())
    attributes = [value for module in modules for name, value in vars(module).items() if name != "_modules"]
    tensors = {id(tensor): tensor for tensor in tensors_in([value for value in attributes if value is not None])}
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
