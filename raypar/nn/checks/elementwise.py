"""Whether an optimizer's step on a part of a matrix is that part of its step on the whole."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raypar.nn.rng.seeds import same_draws_again
from raypar.rank.context import Rank

# Optimizers that take a norm, a factor or a projection of a whole matrix; and those that take one of the whole model.
# They are known by name, since some show it only on large matrices or after many steps.
BY_MATRIX = re.compile(r"(?i)muon|adafactor|lamb|lars|shampoo|soap|novograd|galore|apollo|came$|adam_?mini")
BY_MODEL = re.compile(r"(?i)lbfgs|prodigy|dadapt")


def is_elementwise(make: Callable[[list[Any]], torch.optim.Optimizer], device: torch.device) -> bool:
    """Try whether the optimizer that `make` builds treats each element by itself.

    Two steps on a small matrix must move it as far as they move its parts. Noise in the steps counts for nothing.
    """
    start, *grads = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def stepped(rows: slice) -> Tensor:
        weight = nn.Parameter(start[rows].clone())
        trial = make([{"params": [weight], "lr": 0.1}])
        for grad in grads:
            weight.grad = grad[rows].clone()
            trial.step(lambda: 0.0)
        return weight.detach()

    with same_draws_again(device):
        whole, again, *halves = map(stepped, (slice(6), slice(6), slice(2), slice(2, 6)))
    return not whole.equal(again) or torch.allclose(whole, torch.cat(halves), atol=1e-5)


def is_wrong_on_shards(optimizer: torch.optim.Optimizer, me: Rank) -> bool:
    """Whether an optimizer needs whole matrices, as found by trying another of its class.

    One that communicates may know about shards, and so is trusted.
    """
    kind = type(optimizer)
    if BY_MATRIX.search(kind.__name__):
        return True
    collectives = me.process.collectives_ended
    if kind.__module__.startswith(("torch.optim.", "raypar.")) or collectives is None:
        return False
    taken = inspect.signature(kind).parameters
    options = {name: value for name, value in optimizer.defaults.items() if name in taken}
    try:
        is_right = is_elementwise(functools.partial(kind, **options), me.device)
    except (TypeError, AttributeError, LookupError, ValueError, AssertionError):  # It takes more than parameters.
        return False
    return not is_right and me.process.collectives_ended == collectives
