"""`raypar doctor --recovery`: failing a training step on purpose, and seeing whether the world survives it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from raypar.cli.findings import DoctorFinding
from raypar.errors import RankError, RayparError
from raypar.rank.state import current

if TYPE_CHECKING:
    from raypar.world.world import World

REMEDY = "Report it with the output of `raypar doctor --json`. Until then, save checkpoints and restart() after errors."


class RecoveryTrial:
    """One instance on every rank. Each step lowers every weight by the number of ranks."""

    def __init__(self) -> None:
        self.weights = torch.nn.Parameter(torch.zeros(1 << 18, device=current().device))
        self.optimizer = torch.optim.SGD([self.weights], lr=1.0)

    def step(self, fail: bool = False) -> tuple[float, float]:
        me = current()
        if fail and me.rank == me.world_size - 1:
            time.sleep(0.5)  # By now the others have queued their collectives.
            raise ArithmeticError("This error is on purpose.")
        for axis in ("tp", "cp", "dp", "pp"):
            dist.all_reduce(torch.ones(1, device=me.device), group=me.group(axis))
        self.weights.grad = torch.ones_like(self.weights)
        dist.all_reduce(self.weights.grad)
        self.optimizer.step()
        least, most = self.weights.detach().aminmax()
        return float(least), float(most)


def check_recovery(world: World) -> tuple[float | None, list[DoctorFinding]]:
    """Fail a step, and run the next. Returns the seconds that both took if all went well, and else what did not."""
    trial = world.spawn(RecoveryTrial)
    size = world.layout.world_size
    trial.step()
    started = time.monotonic()
    try:
        trial.step(fail=True)
    except RankError as error:
        if not isinstance(error.__cause__, ArithmeticError):
            raise
    try:
        weights = trial.step()
    except RayparError as error:
        return None, [DoctorFinding("error", f"The world did not survive a failed call. {error}", REMEDY)]
    if wrong := [rank for rank, extremes in enumerate(weights) if extremes != (-2 * size, -2 * size)]:
        return None, [DoctorFinding("error", f"After a failed call, the weights of ranks {wrong} are wrong.", REMEDY)]
    return time.monotonic() - started, []
