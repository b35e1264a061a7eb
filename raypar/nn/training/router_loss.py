"""The load-balancing loss of transformers' mixtures of experts, over all microbatches, stages and replicas.

It is the product of how often each expert is chosen and of its mean probability, both over the whole batch and all
layers. Its gradient needs the first of these, so a step counts the choices in a forward pass of its own beforehand.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import UsageError
from raypar.nn.collectives import mappings
from raypar.nn.collectives.host import device_group
from raypar.nn.shards.inventory import class_of
from raypar.rank.context import Rank

_usual: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The models whose own loss is known to be this one.


def is_balanced(model: Any) -> bool:
    """Whether transformers adds this loss to the model's."""
    return _loss_function(model) is not None and getattr(model.config, "output_router_logits", False)


class RouterLoss:
    """The load-balancing loss of one step.

    It counts the routers' choices until `settle`, and after that makes terms of the loss. Where all forward passes come
    before any backward pass, one round is enough: `in_one_round`, the terms are the summed probabilities, whose gradient
    is `slopes`, and the loss is without the model's coefficient.
    """

    def __init__(self, model: Any, me: Rank, in_one_round: bool = False) -> None:
        if _loss_function(model) is None:
            raise UsageError(
                f"raypar knows no load-balancing loss of a {type(model).__name__}. Pass router_aux_loss_coef=0."
            )
        self._me = me
        self._keeps_graphs = in_one_round and torch.is_grad_enabled()
        self._top: int = model.num_experts_per_tok
        self._experts: int = model.num_experts
        self._factor: float = self._experts * (1 if in_one_round else model.router_aux_loss_coef)
        recorder = model.base_model._can_record_outputs["router_logits"]
        self._index: int = recorder.index
        place = f".{recorder.layer_name.strip('.')}." if recorder.layer_name else ""
        self._routers = [
            module
            for path, module in model.named_modules()
            if isinstance(module, recorder.target_class) and place in f".{path}."
        ]
        self._sums = torch.zeros(2, self._experts, dtype=torch.float64, device=me.device)  # Choices; probabilities.
        self.slopes: Tensor | None = None
        if model not in _usual:
            self._require_usual(model)

    @contextlib.contextmanager
    def watching(self, mask: Tensor | None) -> Iterator[list[Tensor]]:
        """Hook the routers during one microbatch's forward pass. `mask` says which of its tokens count.

        The list gets the terms whose gradients are to be added to those of the microbatch's part of the mean loss.
        """
        terms: list[Tensor] = []
        routed: list[Tensor] = []
        with contextlib.ExitStack() as stack:
            for router in self._routers:
                stack.enter_context(router.register_forward_hook(functools.partial(self._on_routed, routed)))
            yield terms
        # This is done after the layers, since activation checkpointing would not repeat it.
        for logits in routed:
            sums = self._sums_of(logits, mask)
            if self.slopes is None:
                self._sums += sums.detach()
                terms += [sums[1]] * sums.requires_grad
            elif sums.requires_grad:
                terms.append((self.slopes * sums[1]).sum())  # Autocast would narrow a matrix product.

    def settle(self, counts_here: bool = True) -> Tensor:
        """Sum the counts over all ranks, and return the loss."""
        self._sums *= counts_here
        mappings.all_reduce(self._sums, self._me.group("pp"))
        mappings.all_reduce(self._sums, device_group(self._me, "dp", "cp"))
        slopes = self._factor * self._slopes_of(self._sums)
        self.slopes = slopes.float()
        return slopes @ self._sums[1]

    def _on_routed(self, routed: list[Tensor], router: nn.Module, args: Any, output: Any) -> None:
        if (self._keeps_graphs or self.slopes is not None) and not torch.is_grad_enabled():
            raise UsageError(
                "The routers run without gradients, as under reentrant checkpointing, so the load-balancing loss would "
                "have no effect. Enable checkpointing with use_reentrant=False."
            )
        if (logits := output[self._index] if isinstance(output, tuple) else output) is not None:
            routed.append(logits)

    def _sums_of(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Count how often these tokens chose each expert, and sum its probabilities."""
        probabilities = logits.flatten(0, -2).softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top).indices, 1)
        both = torch.stack([chosen, probabilities]).float()
        return (both if mask is None else both * mask.reshape(-1, 1)).sum(1)

    def _slopes_of(self, sums: Tensor) -> Tensor:
        """The loss's derivative by each expert's summed probability."""
        rows = (sums[0].sum() / self._top).clamp(min=1)
        return sums[0] / rows.square()

    def _require_usual(self, model: Any) -> None:
        """Raise unless the model's own loss function agrees with this one on a small sample."""
        logits = torch.randn(5, self._experts, generator=torch.Generator().manual_seed(0), device="cpu")
        sums = self._sums_of(logits, None)
        with contextlib.suppress(TypeError, ValueError):
            theirs = _loss_function(model)((logits,), self._experts, self._top)
            if torch.allclose(theirs, self._experts * (self._slopes_of(sums) * sums[1]).sum(), rtol=1e-4):
                _usual.add(model)
                return
        raise UsageError(
            f"A {type(model).__name__} has a load-balancing loss of its own kind, which a pipeline would leave out. "
            "Load it with output_router_logits=False."
        )


def _loss_function(model: Any) -> Any:
    has_weight = hasattr(model, "router_aux_loss_coef")
    return getattr(sys.modules[class_of(model).__module__], "load_balancing_loss_func", None) if has_weight else None
