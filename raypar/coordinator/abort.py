"""Stopping a failed call on every rank, and saying what that did to work on their GPUs.

Each step has a bound:

1. Every rank is told. From then on none counts a collective as finished, or starts an optimizer's step behind one.
2. Every rank aborts all its NCCL communicators at once. Any sooner, and a rank that had not been told could finish a
   collective with the garbage that an aborted kernel sends.
3. If a rank's abort does not end, its process is ended.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raypar.comm.records import ABORT_SECONDS
from raypar.coordinator.diagnosis import mismatches
from raypar.coordinator.worker_group import WorkerGroup
from raypar.ipc.polling import wait_until_async
from raypar.protocol.commands import Abort, RecorderDump
from raypar.util.messages import name_ranks

WEIGHTS_LOST = "Weights that this call updated can no longer be trusted: load them from a checkpoint."
STOP_SECONDS = 0.3  # The caller's error does not wait longer for ranks to leave a failed call.
SILENT_SECONDS = 5.0  # With NCCL, how long the first step waits for a rank that does not answer.


class AbortResult(NamedTuple):
    """What the ranks said as a call was stopped."""

    answers: dict[int, RecorderDump]
    damage: str = ""  # What can no longer be trusted, if anything.


async def stop_call(group: WorkerGroup, with_output: bool) -> AbortResult:
    """Take all three steps for the running call."""
    tell = Abort(STOP_SECONDS, with_output=with_output)
    answers = await group.ask(tell, STOP_SECONDS + group.answer_seconds())
    if not any(answer.communicators for answer in answers.values()):
        return AbortResult(answers)
    answers |= await group.ask(tell, SILENT_SECONDS, group.absent_from(answers))
    untold = group.absent_from(answers)
    group.tell(Abort(STOP_SECONDS, communicators=True, with_output=with_output), untold)
    answers |= await _abort_communicators(group, list(answers), with_output)
    return AbortResult(answers, damage(answers, untold))


async def stop_again(group: WorkerGroup, ranks: Sequence[int]) -> dict[int, RecorderDump]:
    """Repeat the abort, for ranks that had not left the call when `stop_call` returned."""
    answers = await group.ask(Abort(STOP_SECONDS, communicators=True), 1.0 + group.answer_seconds(), ranks)
    with_communicators = [rank for rank, answer in answers.items() if answer.communicators]
    return answers | await _abort_communicators(group, with_communicators, with_output=False)


async def stop_all(group: WorkerGroup, seconds: float) -> list[int]:
    """Stop any running call, before the group is dissolved. Returns the ranks that have left it within `seconds`."""
    answers = (await stop_call(group, with_output=False)).answers

    def is_idle(rank: int) -> bool:
        return rank in answers and not answers[rank].running and not answers[rank].communicators

    async def have_stopped() -> bool:
        if busy := [rank for rank in group.ranks if group.members[rank].alive and not is_idle(rank)]:
            answers.update(await stop_again(group, busy))
        return not busy

    await wait_until_async(have_stopped, seconds, longest_pause=0.01)
    return list(filter(is_idle, group.ranks))


async def _abort_communicators(group: WorkerGroup, ranks: Sequence[int], with_output: bool) -> dict[int, RecorderDump]:
    """Take the second and third steps. Returns the ranks' last answers."""
    command = Abort(STOP_SECONDS, communicators=True, with_output=with_output)
    answers: dict[int, RecorderDump] = {}

    def unfinished() -> list[int]:
        alive = (rank for rank in ranks if group.members[rank].alive)
        return [rank for rank in alive if rank not in answers or answers[rank].communicators]

    async def have_ended() -> bool:
        answers.update(await group.ask(command, SILENT_SECONDS, unfinished()))
        return not unfinished()

    seconds = min(ABORT_SECONDS, group.options.collective_timeout)
    await wait_until_async(have_ended, seconds, longest_pause=0)
    for rank in unfinished():
        group.give_up(
            rank,
            f"NCCL's abort did not end in {seconds:g} s. A kernel may never end, or a CUDA graph that "
            "torch.cuda.CUDAGraph did not make may hold a collective",
        )
    return answers


def damage(answers: Mapping[int, RecorderDump], untold: Sequence[int]) -> str:
    """Say what an abort of NCCL has left untrustworthy, or return nothing."""
    records = {rank: (*answer.traffic.recent, *answer.traffic.pending) for rank, answer in answers.items()}
    cut = {rank: [record for record in answer.traffic.pending if record.on_device] for rank, answer in answers.items()}
    ranks = sorted(rank for rank, answer in answers.items() if cut[rank] or answer.link_cut_short)
    latest = max((answer.call for answer in answers.values() if answer.call), default=None)
    in_call = {rank: answer for rank, answer in answers.items() if answer.call == latest}
    if any(
        record.on_device for rank_records in records.values() for record in rank_records
    ) and mismatches.disagreement(in_call):
        why = "NCCL does not compare what ranks pass to it, so an operation may have ended with garbage"
    elif any(record.in_graph for rank_records in cut.values() for record in rank_records):
        why = "A CUDA graph's collectives were cut short, and the rest of the graph ran on garbage"
    elif ranks and untold:
        why = f"NCCL was aborted before {name_ranks(untold)} could be told, so an operation may have left garbage"
    elif ranks:
        return (
            f"NCCL operations were cut short on {name_ranks(ranks)}. No torch optimizer stepped on their results. "
            "Whatever else this call computed from them, such as gradients, or weights that it updates by hand or "
            "that ZeroRedundancyOptimizer was sending, can no longer be trusted."
        )
    else:
        return ""
    return f"{why}. {WEIGHTS_LOST}"
