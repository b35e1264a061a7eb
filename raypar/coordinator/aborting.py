"""Stopping a failed call on every rank, and saying what that did to work on their GPUs.

Each step has a bound:

1. Every rank is told. From then on none counts a collective as finished, or starts an optimizer's step behind one.
2. Every rank aborts all its NCCL communicators at once. Any sooner, and a rank that had not been told could finish a
   collective with the garbage that an aborted kernel sends.
3. If a rank's abort does not end, its process is ended.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raypar.comm.records import ABORT_SECONDS
from raypar.coordinator import diagnosis
from raypar.coordinator.root_causes import name_ranks
from raypar.coordinator.worker_group import Crew
from raypar.protocol.calls import Snapshot

STOP_SECONDS = 0.3  # The verdict does not wait longer for ranks to leave a failed call.
ANSWER_SECONDS = STOP_SECONDS + 0.25
SILENT_SECONDS = 5.0  # With NCCL, how long the first step waits for a rank that does not answer.


class Stopping(NamedTuple):
    answers: dict[int, Snapshot]
    damage: str = ""  # What can no longer be trusted, if anything.


async def stop_call(crew: Crew, with_output: bool) -> Stopping:
    answers = await crew.ask("abort", STOP_SECONDS, with_output, seconds=ANSWER_SECONDS)
    if not any(each.communicators for each in answers.values()):
        return Stopping(answers)
    everyone = range(len(crew.actors))
    late = [rank for rank in everyone if rank not in answers]
    answers |= await crew.ask("abort", STOP_SECONDS, with_output, seconds=SILENT_SECONDS, ranks=late)
    untold = [rank for rank in everyone if rank not in answers]
    await crew.ask("abort", STOP_SECONDS, with_output, True, seconds=0, ranks=untold)
    answers |= await abort_communicators(crew, list(answers), with_output)
    return Stopping(answers, damage(answers, untold))


async def abort_communicators(crew: Crew, ranks: Sequence[int], with_output: bool) -> dict[int, Snapshot]:
    """The second and third steps. Returns the ranks' last answers."""
    seconds = min(ABORT_SECONDS, crew.options.collective_timeout)
    deadline = time.monotonic() + seconds
    answers: dict[int, Snapshot] = {}
    while ranks and time.monotonic() < deadline:
        answers |= await crew.ask("abort", STOP_SECONDS, with_output, True, seconds=SILENT_SECONDS, ranks=ranks)
        ranks = [rank for rank in ranks if crew.is_alive(rank) and (rank not in answers or answers[rank].communicators)]
    for rank in ranks:
        crew.end(
            rank,
            f"NCCL's abort did not end in {seconds:g} s. A kernel may never end, or a CUDA graph that "
            "torch.cuda.CUDAGraph did not make may hold a collective",
        )
    return answers


def damage(answers: Mapping[int, Snapshot], untold: Sequence[int]) -> str:
    records = {rank: (*each.traffic.recent, *each.traffic.pending) for rank, each in answers.items()}
    cut = {rank: [record for record in each.traffic.pending if record.on_device] for rank, each in answers.items()}
    ranks = sorted(rank for rank, each in answers.items() if cut[rank] or each.link_cut_short)
    latest = max((each.ticket for each in answers.values() if each.ticket), default=None)
    in_call = {rank: each for rank, each in answers.items() if each.ticket == latest}
    if any(record.on_device for each in records.values() for record in each) and diagnosis.disagreement(in_call):
        why = "NCCL does not compare what ranks pass to it, so an operation may have ended with garbage"
    elif any(record.in_graph for each in cut.values() for record in each):
        why = "A CUDA graph's collectives were cut short, and the rest of the graph ran on garbage"
    elif ranks and untold:
        why = f"NCCL was aborted before {name_ranks(untold)} could be told, so an operation may have left garbage"
    elif ranks:
        return (
            f"NCCL operations were cut short on {name_ranks(ranks)}. No torch optimizer stepped on their results. "
            "Whatever else this call computed from them, such as gradients or weights that it updates by hand, "
            "can no longer be trusted."
        )
    else:
        return ""
    return f"{why}. Weights that this call updated can no longer be trusted: load them from a checkpoint."
