"""Talking to one set of workers: their commands, heartbeats, output and deaths. Ray itself is in `processes`."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from raypar.coordinator.processes import Processes
from raypar.ipc.polling import wait_until_async
from raypar.protocol.calls import Output
from raypar.protocol.commands import (
    Abort,
    Command,
    CommandAnswer,
    Exit,
    FinishSave,
    GetStack,
    GetVitals,
    Heartbeat,
    IsSaving,
    Leave,
    Pause,
    Ping,
    Vitals,
)
from raypar.protocol.options import LaunchOptions
from raypar.util.messages import name_ranks

A = TypeVar("A")
PROMPT_SECONDS = 0.25  # A healthy rank of a small world answers within this.
SLOWEST_SECONDS = 5.0  # How much longer than that ranks are given, at most, because they were slow before.
STOP_SECONDS = 1.0  # For a call that is running when the world closes.
LEAVE_SECONDS = 10.0
PROBE_SECONDS = 2.0  # A rank that is silent for this long is looked for on its node.
EXIT_SECONDS = 10.0  # For exit handlers.

log = logging.getLogger(__name__)


class Posted(NamedTuple):
    """A command that a worker has yet to answer."""

    number: int
    command: Command[Any]
    answer: asyncio.Future[Any]
    at: float


@dataclass
class Member:
    """One worker. It fetches its commands, and answers them, one at a time."""

    commands: deque[Posted] = field(default_factory=deque)  # Those that it has yet to answer.
    has_commands: asyncio.Event = field(default_factory=asyncio.Event)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    heard_at: float = 0.0
    latency: float = 0.0  # Of its last answer.
    alive: bool = True


class Death(NamedTuple):
    """A rank's death, with Ray's error."""

    rank: int
    error: Exception


class WorkerGroup:
    """The coordinator's view of one set of ranks."""

    def __init__(self, group_id: int, options: LaunchOptions, processes: Processes) -> None:
        self.id = group_id
        self.options = options
        self.processes = processes
        self.ranks = range(options.layout.world_size)
        self.members = [Member() for _ in self.ranks]
        self.first_death: asyncio.Future[Death] = asyncio.Future()
        self.given_up: dict[int, str] = {}  # Ranks that were killed because they could not go on, and why.
        self.deaths: list[Death] = []
        self._output: dict[int, list[tuple[int, bytes]]] = {}
        self._numbers = itertools.count()
        self._watchers: list[asyncio.Task[None]] = []
        self._prober: asyncio.Task[None] | None = None

    def watch_for_deaths(self) -> None:
        async def watch(rank: int) -> None:
            self._lose(Death(rank, await self.processes.death_of(rank)))

        self._watchers = [asyncio.create_task(watch(rank)) for rank in self.ranks]
        self._prober = asyncio.create_task(self._look_for_exits())

    async def next_command(self, rank: int, answer: CommandAnswer | None) -> tuple[int, Command[Any]]:
        """Take a worker's answer to the command before, and return its next once there is one."""
        member = self.members[rank]
        if answer is not None and member.commands and member.commands[0].number == answer.number:
            self._receive(rank, answer)
        while not member.commands:
            member.has_commands.clear()
            await member.has_commands.wait()
        return member.commands[0].number, member.commands[0].command

    def note_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        self.members[rank].heartbeat = heartbeat
        self.members[rank].heard_at = time.monotonic()

    def tell(self, command: Command[A], ranks: Iterable[int] | None = None) -> dict[int, asyncio.Future[A]]:
        """Give a command to living ranks, by default all. One that is silent now gets it when it is back."""
        answers = {}
        for rank in self.ranks if ranks is None else ranks:
            member = self.members[rank]
            if not member.alive:
                continue
            if not member.commands or member.commands[-1].command != command:  # Repeats do not pile up.
                member.commands.append(Posted(next(self._numbers), command, asyncio.Future(), time.monotonic()))
                member.has_commands.set()
            answers[rank] = member.commands[-1].answer
        return answers

    async def ask(self, command: Command[A], seconds: float, ranks: Iterable[int] | None = None) -> dict[int, A]:
        """`tell`, and return the answers that come within `seconds`."""
        answers = self.tell(command, ranks)
        if answers:
            await asyncio.wait(answers.values(), timeout=seconds)
        return {rank: answer.result() for rank, answer in answers.items() if answer.done() and not answer.cancelled()}

    def answer_seconds(self) -> float:
        """How long to wait for ranks before going on without some. It grows with their number and their latency."""
        slowest = max(member.latency for member in self.members)
        return max(PROMPT_SECONDS, self.options.round_seconds) + min(2 * slowest, SLOWEST_SECONDS)

    def heartbeats(self) -> list[Heartbeat]:
        return [member.heartbeat for member in self.members]

    def silences(self) -> dict[int, float]:
        """Return how long each rank has owed an answer, for those that do."""
        now = time.monotonic()
        return {rank: now - member.commands[0].at for rank, member in enumerate(self.members) if member.commands}

    def absent_from(self, answers: Collection[int]) -> list[int]:
        return [rank for rank in self.ranks if rank not in answers]

    def give_up(self, rank: int, why: str) -> None:
        """Kill a rank that cannot go on, since its process may hold a GPU's memory, or spin in a kernel."""
        if self.members[rank].alive:
            self.given_up[rank] = why
            self.processes.kill(rank)
            self._lose(Death(rank, RuntimeError(why)))

    @property
    def died_by_itself(self) -> bool:
        """Whether a rank's death is the root cause, rather than what a failed call led to."""
        return self.first_death.done() and self.first_death.result().rank not in self.given_up

    def take_output(self) -> dict[int, Output]:
        output, self._output = self._output, {}
        return dict(output)

    def output_due(self) -> dict[int, asyncio.Future[Any]]:
        """Return the awaited answer of each rank that has been asked for its output."""
        return {
            rank: posted.answer
            for rank, member in enumerate(self.members)
            for posted in member.commands
            if posted.command.with_output
        }

    async def stacks(self, ranks: Collection[int], seconds: float = 1.0) -> dict[int, str]:
        """Return the ranks' Python stacks. A silent one is asked by a signal, on its node."""
        stacks = await self.ask(GetStack(), max(seconds, self.options.round_seconds), ranks)
        silent = [rank for rank in ranks if rank not in stacks and self.members[rank].alive]
        stacks |= zip(silent, await asyncio.gather(*map(self.processes.frozen_stack, silent)), strict=True)
        return {rank: stacks.get(rank, "Dead.\n") for rank in ranks}

    async def vitals(self) -> dict[int, Vitals]:
        answers = await self.ask(GetVitals(), max(2.0, self.options.round_seconds))
        return {
            rank: answers.get(rank) or Vitals("silent" if self.members[rank].alive else "dead") for rank in self.ranks
        }

    async def finish_saves(self) -> str:
        """Wait for a checkpoint that is being written in the background. Returns why it is not whole, if it is not."""
        seconds = self.options.collective_timeout
        saving = list(self.ranks)

        async def have_written() -> bool:
            answers = await self.ask(IsSaving(), max(1.0, self.answer_seconds()), saving)
            is_first = len(saving) == len(self.ranks) and not any(answers.values())
            saving[:] = [] if is_first else [rank for rank in saving if answers.get(rank, self.members[rank].alive)]
            heard.update(answers)
            return not saving

        heard: dict[int, bool] = {}
        if not await wait_until_async(have_written, seconds, longest_pause=0.05):
            return f"A save in the background had not ended on {name_ranks(saving)} after {seconds:g} s, and is lost."
        return next(filter(None, (await self.ask(FinishSave(), seconds, heard)).values()), "")

    async def let_exit(self) -> None:
        """Have the ranks flush their files and run their exit handlers. One that is frozen or stuck is passed over."""
        heartbeats = await self.ask(Pause(), max(1.0, self.answer_seconds()))
        idle = list(heartbeats)
        if any(heartbeat.running for heartbeat in heartbeats.values()):
            snapshots = await self.ask(Abort(STOP_SECONDS), STOP_SECONDS + self.answer_seconds(), heartbeats)
            idle = [rank for rank, dump in snapshots.items() if not dump.running]
        self.take_output()
        await self.ask(Exit(EXIT_SECONDS, with_output=True), EXIT_SECONDS + self.answer_seconds(), idle)

    async def dissolve(self, leaving: Collection[int] = ()) -> None:
        """End the group. The `leaving` ranks have left their last call, and their processes are kept if all goes well."""
        left = await self.ask(Leave(), LEAVE_SECONDS, leaving)
        if self._prober is not None:
            self._prober.cancel()
        frozen = {rank for rank, seconds in self.silences().items() if seconds > 1}
        for member in self.members:
            member.alive = False  # So that their deaths are not logged.
        await self.processes.dissolve(list(left), frozen, self._watchers)
        for member in self.members:  # Let the requests of the dead return, so that they do not pile up.
            member.commands.append(Posted(-1, Ping(), asyncio.Future(), 0.0))
            member.has_commands.set()

    async def _look_for_exits(self) -> None:
        """Check on their nodes whether silent ranks have ended.

        Ray notices a death when the process's sockets close, but a child that it has forked keeps them open.
        """
        while True:
            await asyncio.sleep(max(PROBE_SECONDS, 2 * self.options.round_seconds))
            silent = [rank for rank, seconds in self.silences().items() if seconds > PROBE_SECONDS]
            for rank, has_exited in zip(
                silent, await asyncio.gather(*map(self.processes.has_exited, silent)), strict=True
            ):
                if has_exited and self.members[rank].alive:
                    self.processes.kill(rank)
                    self._lose(Death(rank, RuntimeError("its process has ended, and left a forked child behind.")))

    def _receive(self, rank: int, answer: CommandAnswer) -> None:
        if answer.problem:
            self.give_up(rank, answer.problem)
            return
        member = self.members[rank]
        posted = member.commands.popleft()
        member.heard_at = time.monotonic()
        member.latency = member.heard_at - posted.at
        if isinstance(answer.value, Heartbeat):
            member.heartbeat = answer.value
        if answer.output:
            self._output.setdefault(rank, []).extend(answer.output)
            member.heartbeat = member.heartbeat._replace(has_output=False)
        posted.answer.set_result(answer.value)

    def _lose(self, death: Death) -> None:
        member = self.members[death.rank]
        if member.alive:
            log.warning("Rank %d is gone: %s", death.rank, " ".join(str(death.error).split()))
            self.deaths.append(death)
        member.alive = False
        while member.commands:
            member.commands.popleft().answer.cancel()
        if not self.first_death.done():
            self.first_death.set_result(death)
