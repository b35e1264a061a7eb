"""The order in which a pipeline stage runs its forward and backward passes, and passes their results on."""

from __future__ import annotations

import functools
from collections import deque
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """The forward or the backward pass of one microbatch through one chunk of layers."""

    forward: bool
    chunk: int  # Of the whole model: chunk c is on stage c % pp.
    microbatch: int

    def moved(self, chunks: int) -> Pass:
        """The pass that many chunks further along this one's way."""
        return self._replace(chunk=self.chunk + (chunks if self.forward else -chunks))


class ScheduleStep(NamedTuple):
    """One thing that a stage does."""

    action: Literal["receive", "run", "send"]
    of: Pass  # The pass that is run, whose input is received, or whose result is sent.


@functools.lru_cache(maxsize=64)
def steps(stage: int, pp: int, vpp: int, microbatches: int, backward: bool) -> tuple[ScheduleStep, ...]:
    """A stage's passes, with its sends and receives between them in an order that cannot deadlock.

    The whole pipeline is simulated, and both ends post each message at the simulated moment that it is ready. So all
    stages follow one order, and they would end even if every send blocked until its receive, as NCCL's may.

    >>> " ".join(step.action for step in steps(0, pp=2, vpp=1, microbatches=2, backward=True))
    'run send run send receive run receive run'
    """
    timed = []
    for stage_pass, (start, end) in _simulate(pp, vpp, microbatches, backward).items():
        home = stage_pass.chunk % pp
        following = stage_pass.moved(1)
        if home == stage:
            timed.append(
                ((start, pp), ScheduleStep("run", stage_pass))
            )  # After the messages that are ready when it starts.
        if 0 <= following.chunk < pp * vpp:
            if home == stage:
                timed.append(((end, home), ScheduleStep("send", stage_pass)))
            if following.chunk % pp == stage:
                timed.append(((end, home), ScheduleStep("receive", following)))
    return tuple(step for _, step in sorted(timed))


def _simulate(pp: int, vpp: int, microbatches: int, backward: bool) -> dict[Pass, tuple[int, int]]:
    """When each pass starts and ends, if a backward pass takes twice as long as a forward one."""
    queues = [
        deque(
            stage_pass
            for stage_pass in one_forward_one_backward(stage, pp, vpp, microbatches)
            if stage_pass.forward or backward
        )
        for stage in range(pp)
    ]
    times: dict[Pass, tuple[int, int]] = {}
    free = [0] * pp
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                source = queue[0].moved(-1)
                if 0 <= source.chunk < pp * vpp and source not in times:
                    break
                start = max(free[stage], times.get(source, (0, 0))[1])
                free[stage] = start + (1 if queue[0].forward else 2)
                times[queue.popleft()] = start, free[stage]
    return times


def one_forward_one_backward(stage: int, pp: int, vpp: int, microbatches: int) -> list[Pass]:
    """1F1B, interleaved if `vpp` is above 1, for any number of microbatches.

    >>> "".join("FB"[not turn.forward] for turn in one_forward_one_backward(0, pp=2, vpp=1, microbatches=3))
    'FFBFBB'
    """
    # Interleaving takes `pp` microbatches at a time. Plan a full last round, and leave out what does not exist.
    order = [(turn, first + at) for first in range(0, microbatches, pp) for turn in range(vpp) for at in range(pp)]
    forwards = [Pass(True, turn * pp + stage, microbatch) for turn, microbatch in order]
    backwards = [Pass(False, (vpp - 1 - turn) * pp + stage, microbatch) for turn, microbatch in order]
    ahead = pp - 1 - stage if vpp == 1 else 2 * (pp - 1 - stage) + (vpp - 1) * pp
    steady = [stage_pass for pair in zip(forwards[ahead:], backwards, strict=False) for stage_pass in pair]
    passes = forwards[:ahead] + steady + backwards[len(steady) // 2 :]
    return [stage_pass for stage_pass in passes if stage_pass.microbatch < microbatches]
