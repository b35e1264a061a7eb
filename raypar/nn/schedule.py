"""The order in which a pipeline stage runs its forward and backward passes."""

from __future__ import annotations

from typing import NamedTuple


class Pass(NamedTuple):
    forward: bool
    chunk: int  # Of the whole model: chunk c is on stage c % pp.
    microbatch: int


def one_forward_one_backward(stage: int, pp: int, vpp: int, microbatches: int) -> list[Pass]:
    """1F1B, interleaved if `vpp` is above 1, for any number of microbatches.

    >>> "".join("FB"[not each.forward] for each in one_forward_one_backward(0, pp=2, vpp=1, microbatches=3))
    'FFBFBB'
    """
    # Interleaving takes `pp` microbatches at a time. Plan a full last round, and leave out what does not exist.
    order = [(turn, first + at) for first in range(0, microbatches, pp) for turn in range(vpp) for at in range(pp)]
    forwards = [Pass(True, turn * pp + stage, microbatch) for turn, microbatch in order]
    backwards = [Pass(False, (vpp - 1 - turn) * pp + stage, microbatch) for turn, microbatch in order]
    ahead = pp - 1 - stage if vpp == 1 else 2 * (pp - 1 - stage) + (vpp - 1) * pp
    steady = [each for pair in zip(forwards[ahead:], backwards, strict=False) for each in pair]
    passes = forwards[:ahead] + steady + backwards[len(steady) // 2 :]
    return [each for each in passes if each.microbatch < microbatches]
