"""Making transformers' own `generate` draw the same tokens on the ranks of a tp group."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from raypar.nn.core import guards, parts
from raypar.nn.core.host import host_group
from raypar.nn.core.inventory import rank_of
from raypar.nn.core.randomness import default_generators


@functools.cache
def share_generators_in_generate() -> None:
    guards.wrap("transformers.generation.utils", "GenerationMixin.generate", _with_first_ranks_generators)


def _with_first_ranks_generators(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "tp" not in parts.axes_of(model):
            return original(model, *args, **kwargs)
        me = rank_of(model)
        own = {}  # The states that differed from the first rank's, to be put back.
        for generator in default_generators(me.device):
            first = generator.get_state()
            dist.broadcast(first, group=host_group(me, "tp"), group_src=0)
            if not first.equal(generator.get_state()):
                own[generator] = generator.get_state()
                generator.set_state(first)
        try:
            return original(model, *args, **kwargs)
        finally:
            for generator, state in own.items():
                generator.set_state(state)

    return generate
