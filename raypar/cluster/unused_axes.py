"""Telling a script that it takes every rank for a replica, on a layout where several ranks are meant to make one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from raypar.rank.state import current


@contextlib.contextmanager
def noticing_unused_axes() -> Iterator[None]:
    """Rank 0 says so once: at the script's first step of an optimizer, or else at its end."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    me = current()
    axes = [axis for axis in ("tp", "cp", "pp") if me.size(axis) > 1 and me.rank == 0]

    def tell(*_: Any) -> None:
        # Megatron's interface has its own contexts, and a model may be sharded without having run.
        shards = sys.modules.get("raypar.nn.shards.parts")
        is_used = "raypar.compat.parallel_state" in sys.modules or (shards is not None and shards.exist())
        if axes and not is_used and not me._has_used(axes):
            print(
                f"raypar: the layout is {me.layout}, but this script has sharded no model and used no group over "
                f"{' or '.join(axes)}, so each rank holds the whole. Load the model with raypar.nn.from_pretrained, and "
                f"train it with raypar.integrations or nn.pipeline; or run it with --layout dp={me.world_size}.",
                file=sys.stderr,
            )
        axes.clear()

    with register_optimizer_step_pre_hook(tell) if axes else contextlib.nullcontext():
        try:
            yield
        finally:
            if sys.exc_info()[0] in (None, SystemExit):
                tell()
