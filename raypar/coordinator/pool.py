"""A world's processes, apart from their ranks: reserving room, starting them, keeping spares, and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypar.cluster import placement, placement_policy, probe
from raypar.cluster.placement import Reservation
from raypar.coordinator.start_steps import StartSteps
from raypar.errors import RayparError
from raypar.layout.fields import DEFAULT_ORDER
from raypar.layout.geometry import Geometry, Sizes
from raypar.protocol.options import LaunchOptions
from raypar.protocol.refs import Actor
from raypar.protocol.startup import Location
from raypar.rpc import actors
from raypar.util.messages import headline
from raypar.worker.actor import Worker

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Room for one process."""

    reservation: Reservation
    bundle: int


@dataclass(eq=False)
class WorkerProcess:
    """One worker actor, which may be a rank or a spare."""

    worker: Actor[Worker]
    slot: Slot
    location: Location
    modules: int = -1  # How many it has been asked to import.


class Pool:
    """All of a world's worker processes, and the room that is reserved for them."""

    def __init__(self, options: LaunchOptions, tell: Callable[[str], None]) -> None:
        self.steps = StartSteps(options)
        self.device = options.device  # It is "auto" only until the first reservation.
        self.nodes: dict[str, placement_policy.ClusterNode] = {}
        self.spares: list[WorkerProcess] = []
        self.modules: Sequence[str] = ()  # Those that the ranks have imported.
        self._options = options
        self._tell = tell
        self._living: list[WorkerProcess] = []  # Spares too.
        self._vacant: list[tuple[Slot, str]] = []  # Each with its node. They are kept, or another job might take them.
        self._reservations: list[Reservation] = []
        self._filling = asyncio.Lock()

    async def fill(self, count: int, layout: Geometry, patient: bool = True) -> None:
        """Have at least `count` spares, for ranks of `layout`. Only a `patient` call waits for an autoscaler."""
        async with self._filling:
            if self._living or self._vacant:
                await self._pass_over_the_lost()
            if (missing := count - len(self.spares)) <= 0:
                return
            slots = [slot for slot, _ in self._vacant[:missing]]
            if len(slots) < missing:
                slots += await self._reserve(missing - len(slots), layout, patient)
            del self._vacant[:missing]
            workers = list(map(self._create, slots))
            try:
                deadline = time.monotonic() + self._options.start_timeout
                located = [actors.call(worker, Worker.locate, self._options.name) for worker in workers]
                locations = await self.steps.from_all("started", located, deadline)
            except BaseException:
                for worker in workers:
                    ray.kill(worker)
                await self._release_unused()
                raise
            started = [WorkerProcess(*fields) for fields in zip(workers, slots, locations, strict=True)]
            self._living += started
            self.spares += started

    def has(self, process: WorkerProcess) -> bool:
        return process in self._living

    def take(self, count: int) -> list[WorkerProcess]:
        """Hand out spares, to become ranks."""
        taken, self.spares = self.spares[:count], self.spares[count:]
        return taken

    def prepare_spares(self) -> list[asyncio.Task[bool]]:
        """Have the spares import what the ranks have. Each future ends with that, or with the spare's death."""
        futures = []
        for spare in self.spares:
            if spare.modules < len(self.modules):
                spare.modules = len(self.modules)
                neighbours = (
                    other.location for other in self._living if other.location.node_id == spare.location.node_id
                )
                gpus = [gpu for other in neighbours for gpu in other.gpu_ids]
                prepared = actors.call(spare.worker, Worker.prepare, self._options, gpus, self.modules)
                futures.append(asyncio.ensure_future(_succeeds(prepared)))
        return futures

    async def restock(self, layout: Geometry) -> None:
        """Keep just as many spares as the options ask for, and no other room."""
        wanted = self._options.spares
        try:
            await self.fill(wanted, layout, patient=False)
        except RayparError as error:
            log.debug("There is no room for a spare: %s", headline(error))
        async with self._filling:
            await self.end(self.spares[wanted:])
            self._vacant.clear()
            await self._release_unused()
        self.prepare_spares()

    def would_strand(self, staying: Iterable[WorkerProcess]) -> bool:
        """Whether these alone would hold on to others' room, since a placement group is freed only as a whole."""
        slots = [process.slot.reservation for process in staying]
        return any(
            0 < sum(slot is reservation for slot in slots) < len(reservation.bundles)
            for reservation in self._reservations
            if reservation.owned and reservation.demand != {"CPU": placement_policy.SHARED_CPU}
        )

    async def end(self, processes: Collection[WorkerProcess], frozen: Collection[WorkerProcess] = ()) -> None:
        """Kill these processes, and wait until they are gone. Their room stays reserved."""
        for process in processes:
            ray.kill(process.worker)
        self.spares = [spare for spare in self.spares if spare not in processes]
        self._living = [process for process in self._living if process not in processes]
        # Ray calls an actor dead before its process is gone, and is slow to end one that is frozen.
        lingering = [process.location for process in processes if process in frozen or probe.is_here(process.location)]
        await asyncio.gather(*(probe.on_node(location, probe.end, None) for location in lingering))
        self._vacant += [(process.slot, process.location.node_id) for process in processes]

    async def empty(self) -> None:
        """End all processes, and free all room."""
        await self.end(self._living)
        self._vacant.clear()
        await self._release_unused()

    async def _pass_over_the_lost(self) -> None:
        """Forget the spares that have died, and the room on nodes that are gone."""
        self.nodes = await asyncio.to_thread(placement.survey)
        lost = [spare for spare in self.spares if spare.location.node_id not in self.nodes or _has_died(spare)]
        await self.end(lost)
        self._vacant = [(slot, node) for slot, node in self._vacant if node in self.nodes]
        await self._release_unused()

    async def _reserve(self, count: int, layout: Geometry, patient: bool) -> list[Slot]:
        """Reserve room for `count` more processes."""
        if count != layout.world_size:
            tp = layout.tp if count % layout.tp == 0 else 1
            layout = Sizes(tp, 1, count // tp, 1, 1, None, None, None, DEFAULT_ORDER)
        seconds = self._options.start_timeout if patient else placement.SETTLE_SECONDS
        options = dataclasses.replace(self._options, layout=layout, device=self.device, min_dp=1, start_timeout=seconds)
        reservation = await asyncio.to_thread(placement.reserve, options, self._tell if patient else log.debug)
        self.device = reservation.device
        self.nodes |= reservation.nodes
        made = [reservation]
        if options.heals and reservation.owned and count > 1:
            made = await asyncio.to_thread(placement.one_by_one, options, reservation)
        self._reservations += made
        return [Slot(reservation, bundle) for reservation in made for bundle in reservation.bundles]

    def _create(self, slot: Slot) -> Actor[Worker]:
        resources = dict(slot.reservation.demand)
        worker: Actor[Worker] = (
            _WORKER.options(
                num_cpus=resources.pop("CPU", 0),
                num_gpus=resources.pop("GPU", 0),
                memory=resources.pop("memory", None),
                resources=resources,
                runtime_env=dict(self._options.runtime_env or {}),
                scheduling_strategy=PlacementGroupSchedulingStrategy(slot.reservation.group, slot.bundle, False),
            )
        ).remote()
        return worker

    async def _release_unused(self) -> None:
        slots = [*(process.slot for process in self._living), *(slot for slot, _ in self._vacant)]
        used = {id(slot.reservation) for slot in slots}
        unused = [reservation for reservation in self._reservations if id(reservation) not in used]
        self._reservations = [reservation for reservation in self._reservations if id(reservation) in used]
        await asyncio.gather(*(asyncio.to_thread(reservation.release) for reservation in unused))


_WORKER: Any = ray.remote(Worker)


def _has_died(process: WorkerProcess) -> bool:
    return bool(actors.facts(process.worker).get("State") == "DEAD")


async def _succeeds(call: Any) -> bool:
    with contextlib.suppress(ray.exceptions.RayError):
        await call
        return True
    return False
