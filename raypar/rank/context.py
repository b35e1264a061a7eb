"""What `raypar.current()` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from raypar.comm.cuda.cupy_check import require_cupy
from raypar.comm.records import digest
from raypar.errors import UsageError, did_you_mean
from raypar.layout.geometry import Geometry
from raypar.layout.grid import Grid
from raypar.rank.process import RankProcess

if TYPE_CHECKING:
    from raypar.layout.model import Layout

MESH = ("pp", "dp", "cp", "tp")
EXPERT_MESH = ("pp", "edp", "ep", "etp")


class Rank:
    """One process's place in a layout, and its groups. `raypar.current()` returns it.

    It has `rank`, `world_size`, `local_rank`, `local_size`, `node_rank`, `device`, `layout` and `coords`.
    """

    def __init__(
        self, process: RankProcess, layout: Geometry, partition: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        self.rank = process.rank
        self.world_size = layout.world_size
        self.local_rank = process.neighbours.index(process.rank)
        self.local_size = len(process.neighbours)
        self.node_rank = process.node_rank
        self.device = process.device
        self.geometry = layout
        self.coords = layout.coords(process.rank)
        self.process = process
        self._partition = partition or {}
        self._groups: dict[tuple[str, ...], dist.ProcessGroup] = {}
        self._ray_groups: set[str] = set()
        self.generators: dict[tuple[str, ...], torch.Generator] = {}
        if process.groups.fabric is None:
            # Torch's own groups connect as they are made. Make these now, so that any one rank may ask for them.
            for axis in self.coords._fields:
                if layout._size(axis) > 1:
                    self.group(axis)
            if self.local_size > 1:
                self._node_group()

    @cached_property
    def layout(self) -> Layout:
        from raypar.layout.model import Layout

        return Layout(**self.geometry._changed())

    @property
    def replaying(self) -> bool:
        """Whether this call or constructor has run before, and now runs again to restore a stateful object."""
        return self.process.replay.is_set()

    def size(self, *axes: str) -> int:
        """Return the number of ranks in `group(*axes)`, without forming it."""
        if len(axes) == 1 and axes[0] in self.coords._fields:
            return self.geometry._size(axes[0])
        return len(self.peers(*axes))

    def peers(self, *axes: str) -> list[int]:
        """Return the ranks of `group(*axes)`, this one among them."""
        return self.geometry.group_of(self.rank, *axes)

    def group(self, *axes: str) -> dist.ProcessGroup:
        """Return the process group of the ranks that differ from this one only along `axes`; with none, the world.

        On a rank outside the "embedding" or "position_embedding" group, that is torch's `NON_GROUP_MEMBER`.
        """
        if torch.compiler.is_compiling() and axes in self._groups:  # torch.compile cannot trace the rest.
            return self._groups[axes]
        groups = self.process.groups
        groups.reveal()
        if not axes:
            return groups.first(self.world_size)
        if not groups.is_alive(self._groups.get(axes)):
            label = "-".join(self.geometry._axes(axes))
            members = self._partition.get(label) or self.geometry.group_of(self.rank, *axes)
            if not members:
                return dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]
            self._groups[axes] = groups.get(label, members)
        return self._groups[axes]

    def host_group(self, *axes: str) -> dist.ProcessGroup:
        """Return the same ranks as `group`, on Gloo: for sizes and other CPU tensors that must not wait for a GPU."""
        axes = tuple(axis for axis in axes if self.size(axis) > 1) or axes[:1]
        if not self.process.runs_ahead:
            return self.group(*axes)
        return self.process.groups.get("-".join(axes) or "world", self.peers(*axes), on_host=True)

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The root mesh, with dims "pp", "dp", "cp" and "tp". Slice it: `mesh["tp"]`, `mesh["dp", "tp"]`."""
        return self._mesh(self.geometry._dense(), MESH)

    @cached_property
    def expert_mesh(self) -> DeviceMesh:
        """The experts' mesh over the same ranks, with dims "pp", "edp", "ep" and "etp"."""
        return self._mesh(self.geometry._expert(), EXPERT_MESH)

    def generator(self, *axes: str) -> torch.Generator:
        """Return a random generator on this rank's device, equal along `axes` and different along the others."""
        names = self.geometry._axes(axes) if axes else ()
        if names not in self.generators:
            self.generators[names] = torch.Generator(self.device).manual_seed(self._seed(names))
        return self.generators[names]

    def ray_group(self, *axes: str) -> str:
        """Return the name of the same group for `ray.util.collective`. Ranks in its calls count within the group."""
        if self.process.world_identity is None:
            raise UsageError("Ray collective works only inside Ray. Use raypar.launch or `raypar run`, or group().")
        from raypar.comm import ray_collective

        group: Any = self.group(*axes)
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"Rank {self.rank} is not in the {axes[0]} group.")
        groups = self.process.groups
        label = "-".join(self.geometry._axes(axes)) if axes else "world"
        name = f"raypar-{group.group_name}"
        if name not in self._ray_groups:
            if groups.backend == "nccl" and groups.fabric and groups.fabric.collectives != "ray":
                require_cupy()
                group = groups.get(f"ray-{label}", dist.get_process_group_ranks(group))
                group.router.through_ray = True
            carrier = ray_collective.TorchCarrier(group)
            self._ray_groups.add(ray_collective.open_group(name, group.rank(), group.size(), carrier, carrier.barrier))
        return name

    def link(self, name: str) -> dist.ProcessGroup:
        """Return the group made by `raypar.connect(a, b, name)`: first `a`'s ranks, then `b`'s."""
        links = self.process.groups.links
        if name not in links:
            raise UsageError(
                f"This world has no link {name!r}.{did_you_mean(name, links)} "
                "raypar.connect(a, b, name) makes one; make it again after either world restarts or is resized."
            )
        return links[name][1]

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.geometry} on {self.device}>"

    def __deepcopy__(self, memo: Any) -> Rank:
        return self  # A copy of a sharded model is on the same rank.

    def __reduce__(self) -> str:
        raise UsageError("A rank's context cannot leave its process. Return its fields, such as current().coords.")

    def _has_used(self, axes: Sequence[str]) -> bool:
        """Whether a group over any of these axes has been asked for."""
        return any(axis in asked for asked in self._groups for axis in axes)

    def _seed(self, axes: tuple[str, ...]) -> int:
        """The seed of the generator that is equal along these axes."""
        members = (self.geometry.group_of(self.rank, *axes) if axes else None) or [self.rank]
        return (digest(f"{self.process.seed} {axes}") >> 2) + members[0]

    def _node_group(self) -> dist.ProcessGroup:
        """The group of this node's ranks."""
        everyone = self.local_size == self.world_size
        return self.group() if everyone else self.process.groups.get("node", self.process.neighbours)

    def _mesh(self, grid: Grid, axes: tuple[str, ...]) -> DeviceMesh:
        ranks = torch.tensor(grid.array(*([axis] for axis in axes))[0], device="cpu")
        return DeviceMesh.from_group([self.group(axis) for axis in axes], self.device.type, ranks, mesh_dim_names=axes)
