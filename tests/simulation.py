"""The real coordinator and call runner, against simulated workers on a simulated clock. It is never a cluster.

A worker keeps a real flight recorder. Its collectives end when all members have issued the same one, and otherwise
hang, as NCCL's do. Messages take a random time, and the coordinator takes them one at a time.
"""

import asyncio
import contextlib
import random
import selectors
import time
from collections import Counter, defaultdict
from unittest import mock

import raypar
from raypar.comm.flight_recorder import FlightRecorder
from raypar.comm.records import GroupInfo, Lane, OpRecord
from raypar.coordinator import actor
from raypar.coordinator.lifecycle import transitions
from raypar.coordinator.state import commits
from raypar.coordinator.state.world_record import WorldRecord
from raypar.coordinator.supervisor import Supervisor
from raypar.coordinator.worker_group import WorkerGroup
from raypar.protocol import commands
from raypar.protocol.calls import CallId, Outcome, Reply, Task
from raypar.protocol.commands import CommandAnswer, Failure, Heartbeat, RecorderDump
from raypar.protocol.registry import Registry
from raypar.protocol.startup import RankInfo
from raypar.protocol.state import Position
from raypar.world.dispatch import runner
from raypar.world.dispatch.job import Alike, Job
from raypar.world.dispatch.transactions import CallerTransactions
from raypar.world.launch import options_for

GROUP_ID = 1
SECONDS_PER_MESSAGE = 0.001  # Of the coordinator's time, as measured with Ray on a slow machine.
TP = 8


class Clock(selectors.SelectSelector):
    """An event loop's selector, which moves the time on in place of waiting."""

    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing has a bound"
        self.now += timeout
        return []


class Worker:
    def __init__(self, world, rank):
        self.world, self.rank = world, rank
        self.latency = world.random.uniform(0.0002, 0.02)
        self.recorder = FlightRecorder(rank)
        self.allowed = CallId(0, 0)
        self.unpaused = asyncio.Event()
        self.call = self.failure = self.program = self.waiting_since = None
        self.running = False
        self.death = asyncio.Future()
        self.tasks = [asyncio.create_task(self.follow_commands()), asyncio.create_task(self.send_heartbeats())]

    async def collective(self, group, signature="all_reduce(float32[4], sum)"):
        record = OpRecord(group, Lane(group.key), "all_reduce", signature, self.world.options.collective_timeout)
        record.waited = True
        self.recorder.open(record)
        self.waiting_since = time.monotonic()
        sides, done = self.world.operations[self.call, group.key, record.seq]
        sides[signature] += 1
        if sides[signature] == len(group.members):
            done.set()
        await done.wait()
        self.waiting_since = None
        self.recorder.close(record)

    def freeze(self):
        for task in (*self.tasks, self.program):
            task and task.cancel("frozen")

    def die(self):
        self.freeze()
        self.death.set_result(RuntimeError("connection error code 2"))

    async def execute(self, call, program, channel):
        await asyncio.sleep(self.latency)
        await self.unpaused.wait()
        if call.lease != self.allowed.lease or call.number > self.allowed.number:
            return channel.deliver(self.rank, Reply(Outcome.REFUSED))
        self.call, self.running, self.failure, self.waiting_since = call, True, None, None
        self.program = asyncio.current_task()
        self.recorder.begin_call(call)
        self.world.started[call] += 1
        try:
            await program(self)
            reply = Reply(Outcome.RETURNED, balance=self.recorder.balance)
        except (ValueError, asyncio.CancelledError) as error:
            if error.args == ("frozen",):
                return
            self.failure = Failure(time.monotonic(), isinstance(error, ValueError), repr(error), "", None)
            reply = Reply(Outcome.FAILED)
        self.running, self.program = False, None
        channel.deliver(self.rank, reply)

    def heartbeat(self):
        if not self.running:
            return Heartbeat(self.call, False, self.failure is not None, self.recorder.balance)
        stalled_for = time.monotonic() - self.waiting_since if self.waiting_since else 0.0
        return Heartbeat(self.call, True, stalled_for=stalled_for, overdue=stalled_for > self.world.options.patience)

    async def send_heartbeats(self):
        interval, seen, sent = self.world.options.heartbeat_seconds, Heartbeat(), Heartbeat()
        await asyncio.sleep(self.world.random.uniform(0, interval))
        while True:
            before, seen = seen, self.heartbeat()
            if seen.call == before.call and (seen.running or seen != sent):
                await self.reach_coordinator("Heartbeat")
                await self.world.coordinator.heartbeat(GROUP_ID, self.rank, sent := seen)
            await asyncio.sleep(interval)

    async def follow_commands(self):
        answer = None
        while True:
            number, command = await self.world.coordinator.next_command(GROUP_ID, self.rank, answer)
            await asyncio.sleep(self.latency)
            answer = CommandAnswer(number, await self.obey(command))
            await self.reach_coordinator(type(command).__name__)

    async def obey(self, command):
        match command:
            case commands.IsSaving() | commands.FinishSave() | commands.MarkTorn():
                return None
            case commands.OpenLease(lease):
                if self.allowed.number == -1:
                    self.recorder = FlightRecorder(self.rank)
                self.allow(CallId(lease, 2**62))
                return Position()
            case commands.Limit(last):
                return self.allow(self.allowed._replace(number=last))
            case commands.GetStack():
                return f"The stack of rank {self.rank}.\n"
            case commands.Pause():
                self.unpaused.clear()
            case commands.Abort():
                self.allow(self.allowed._replace(number=-1))
                if self.program:
                    self.program.cancel()
                    await asyncio.sleep(0.001)
        if isinstance(command, commands.Ping | commands.Pause):
            return self.heartbeat()
        return RecorderDump(self.call, self.running, self.world.options.layout, self.failure, self.recorder.traffic())

    def allow(self, last):
        self.allowed = last
        self.unpaused.set()

    async def reach_coordinator(self, kind):
        world = self.world
        world.messages[kind] += 1
        await asyncio.sleep(self.latency)
        world.busy_until = max(world.busy_until, time.monotonic()) + SECONDS_PER_MESSAGE
        await asyncio.sleep(world.busy_until - time.monotonic())


class Processes:
    secret = b""

    def __init__(self, world):
        layout = world.options.layout
        self.workers = self.endpoints = world.workers
        self.infos = [RankInfo(r, layout.coords(r), f"n{r // TP}", "cpu", r, "") for r in range(layout.world_size)]

    async def death_of(self, rank):
        error = await self.workers[rank].death
        await asyncio.sleep(1)  # Ray takes a while to notice.
        return error

    async def has_exited(self, rank):
        return False

    async def frozen_stack(self, rank):
        return "Frozen.\n"

    async def last_output(self, rank):
        return []


class Channel:
    def __init__(self, world, lease):
        self.world, self.lease, self.lost = world, lease, {}

    def send(self, call, tasks, may_connect):
        self.replies, self.missing, self.complete = {}, len(tasks), asyncio.Event()
        loop = self.world.loop
        self.calls = [loop.create_task(each.execute(call, tasks[0].action, self)) for each in self.lease.workers]

    def deliver(self, rank, reply):
        self.replies[rank] = reply
        self.missing -= 1
        if not self.missing:
            self.complete.set()

    def receive(self, deadline):
        with contextlib.suppress(TimeoutError):
            self.world.wait(asyncio.wait_for(self.complete.wait(), deadline - time.monotonic()))
        replies, self.replies = self.replies, {}
        return replies

    def close(self):
        pass


class Client:
    node = "here"

    def __init__(self, world):
        self.world, self.options = world, world.options

    def acquire(self, caller, abandoned, tick, calls):
        return self.world.wait(self.world.coordinator.acquire(caller, abandoned, calls)).get()

    def poll(self, call, suspect, tick):
        return self.world.wait(self.world.coordinator.poll(call, suspect)).get()

    def cancel(self, call):
        pass  # As if the request were lost.

    def require_open(self):
        pass


class World:
    """tp=8, and dp over the rest. A program is an async function of a worker."""

    def __init__(self, size, seed, **options):
        self.options = options_for(raypar.Layout(tp=TP, dp=size // TP), **options)
        self.random, self.clock = random.Random(seed), Clock()
        self.loop = asyncio.SelectorEventLoop(self.clock)
        self.wait = self.loop.run_until_complete
        self.messages, self.started, self.busy_until = Counter(), Counter(), 0.0
        self.operations = defaultdict(lambda: (Counter(), asyncio.Event()))
        self.everyone = GroupInfo("world", "world", range(size))
        self.tp_groups = [GroupInfo(f"tp{first}", "tp", range(first, first + TP)) for first in range(0, size, TP)]

    async def start(self):
        self.coordinator = coordinator = actor.Coordinator(self.options, Registry())
        coordinator._orphan_timer.cancel()
        record = WorldRecord(self.options.layout, self.options.layout, Registry())
        life = coordinator._world = transitions.Lifecycle(self.options, record, None, None)
        coordinator._moves = actor.Moves(life)
        coordinator._set_up.set()
        self.workers = [Worker(self, rank) for rank in self.everyone.members]
        group = life.group = WorkerGroup(GROUP_ID, self.options, Processes(self))
        group.watch_for_deaths()
        self.supervisor = Supervisor(group)
        life.phase = transitions.GroupRunning(
            self.supervisor, commits.Commits(record, None, asyncio.Lock(), GROUP_ID, [], elastic=False)
        )

    def caller(self):
        """A function that runs a program as one caller would."""
        real = CallerTransactions(Client(self), self.supervisor.group.processes.infos)

        def call(program, **options):
            job = Job("step", Alike(Task("step", "", program)))
            job.result_of = list
            return real.run(job, **options)

        return call


@contextlib.contextmanager
def simulated(size, seed=0, **options):
    world = World(size, seed, **options)
    with (
        mock.patch("time.monotonic", lambda: world.clock.now),
        mock.patch("time.sleep", lambda seconds: world.wait(asyncio.sleep(seconds))),
        mock.patch.object(runner, "Channel", lambda lease, *_: Channel(world, lease)),
    ):
        try:
            world.wait(world.start())
            yield world
        finally:
            tasks = asyncio.all_tasks(world.loop)
            for task in tasks:
                task.cancel("frozen")
            world.wait(asyncio.wait(tasks))
            world.loop.close()


def step(culprit=None, fault=None, seconds=2.0):
    """A training step, in which `culprit` runs `fault` in place of the collective over all ranks."""

    async def program(worker):
        world = worker.world
        await asyncio.sleep(seconds * world.random.uniform(0.8, 1.0))
        await worker.collective(world.tp_groups[worker.rank // TP])
        await (fault(worker) if worker.rank == culprit else worker.collective(world.everyone))
        await worker.collective(world.tp_groups[worker.rank // TP])

    return program


async def straggles(worker):
    await asyncio.sleep(20)
    await worker.collective(worker.world.everyone)


async def raises(worker):
    raise ValueError("injected")


async def disagrees(worker):
    await worker.collective(worker.world.everyone, "all_reduce(float32[5], sum)")


async def skips(worker):
    """So it waits in its tp group, while its peers there wait for it in the group of all."""


async def hangs(worker):
    await asyncio.sleep(10**6)


async def dies(worker):
    worker.die()
    await asyncio.sleep(1)


async def freezes(worker):
    worker.freeze()
    await asyncio.sleep(1)


# The error that each must give, and how that names the culprit.
FAULTS = {
    raises: (raypar.RankError, lambda error: [error.rank, *error.others]),
    disagrees: (raypar.CollectiveMismatch, lambda error: [r for r, call in error.calls.items() if "[5]" in call]),
    skips: (raypar.CollectiveMismatch, lambda error: [r for r, call in error.calls.items() if "on tp" in call]),
    hangs: (raypar.RankTimeout, lambda error: error.missing),
    dies: (raypar.RankDied, lambda error: [error.rank]),
    freezes: (raypar.RankTimeout, lambda error: error.missing),
}


def run_fault(size, fault, seed=0):
    """Check that a fault is blamed on the right rank, while some ranks are slow to answer. Returns the time it took."""
    with simulated(size, seed, collective_timeout=20) as world:
        culprit, *slow = world.random.sample(range(size), 3)
        for rank in (*slow, culprit):
            world.workers[rank].latency = 0.6
        call, began = world.caller(), world.clock.now
        kind, culprits_of = FAULTS[fault]
        try:
            call(step(culprit, fault))
        except kind as error:
            assert culprits_of(error) == [culprit], error
        else:
            raise AssertionError("the call returned")
        return world.clock.now - began
