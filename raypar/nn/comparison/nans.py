"""Watching a forward and a backward pass for the first NaN or infinity."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from raypar.nn.comparison.findings import Finding, Phase
from raypar.nn.models.trial_model import tensors_in
from raypar.nn.shards.inventory import without_wrappers


class NanWatch:
    """Hooks every module, and notes the first whose output or gradient stops being finite.

    It also knows how far the forward pass has come, which puts the findings of all stages in one order.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.findings: list[Finding] = []
        self.paused = False
        self._numbers = {layer: number for number, layer in enumerate(layers)}
        self._layer = -1
        self._steps = itertools.count()
        self._entered: list[tuple[str, bool]] = []  # The running modules, and whether each one's inputs were sound.
        self._nodes: set[Any] = set()  # Of autograd's graph: those that are watched.
        self._handles = contextlib.ExitStack()

    def place(self) -> tuple[int, int]:
        """Return the current layer and a rising count, by which findings are sorted."""
        return self._layer, next(self._steps)

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Hook the model for a block. The hooks are plain functions, so that a copy of a module does not copy this object."""
        paths = {module: without_wrappers(f"{path}.").rstrip(".") for path, module in model.named_modules()}

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if not self.paused:
                self._layer = self._numbers.get(module, self._layer)
                inputs = tensors_in(args, kwargs)
                self.watch_gradients(inputs, self._entered[-1][0] if self._entered else "")
                self._entered.append((paths[module], not any(map(is_unsound, inputs))))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if not self.paused and self._entered:
                path, had_sound_inputs = self._entered.pop()
                self.watch_gradients(tensors_in(output), path)
                if had_sound_inputs and any(map(is_unsound, tensors_in(output))):
                    advice = "Its inputs are finite, and so are the outputs of the modules in it."
                    what = "NaN or infinity first appears in its output"
                    self.findings.append(Finding((Phase.FORWARD, *self.place()), "nan", path, what, advice))

        with self._handles:
            for module in paths:
                self._handles.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                self._handles.enter_context(module.register_forward_hook(after, always_call=True))
            yield
        self._nodes.clear()

    def watch_gradients(self, tensors: Sequence[Tensor], path: str) -> None:
        """Hook the backward pass of the operations that have made these tensors.

        The operations that have made these tensors, and are not watched yet, belong to the module at `path`.
        """
        layer, step = self.place()
        nodes = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                hook = partial(self._on_gradient, path, (Phase.BACKWARD, -layer, -step), node.name())
                self._handles.enter_context(node.register_hook(hook))
                nodes += [node for node, _ in node.next_functions]

    def _on_gradient(
        self, path: str, order: tuple[int, ...], operation: str, made: Sequence[Any], given: Sequence[Any]
    ) -> None:
        def are_finite(gradients: Sequence[Any]) -> bool:
            return all(
                gradient.isfinite().all() for gradient in gradients if gradient is not None and not gradient.is_sparse
            )

        if not are_finite(made) and are_finite(given):
            what = "NaN or infinity first appears in its backward pass"
            advice = f"{operation} makes it from a finite gradient."
            self.findings.append(Finding(order, "nan", path, what, advice))


def is_unsound(tensor: Tensor) -> bool:
    """Whether a tensor has NaN or plus infinity. Minus infinity does not count, since masks are made of it."""
    return tensor.is_floating_point() and not tensor.is_sparse and bool((tensor.isnan() | tensor.isposinf()).any())
