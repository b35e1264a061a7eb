"""The one place where process groups are made."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from raypar import patches
from raypar.comm import torch_adapters
from raypar.comm.cuda.backend import prepare_process
from raypar.comm.durable import DurableGroup
from raypar.comm.epoch import RankSite
from raypar.comm.fabric import Fabric
from raypar.comm.link import LinkFabric
from raypar.comm.records import ABORT_SECONDS, GroupInfo, digest
from raypar.comm.router import Router
from raypar.patches import torch_internals
from raypar.patches.private_names import require_private_names

PLUGIN = "raypar"
c10d = torch_internals.distributed


def backend_for(device_type: str) -> str:
    """Name torch's backend for a kind of device."""
    return "nccl" if device_type == "cuda" else "gloo"


class Groups:
    """Starts torch.distributed and makes this rank's groups: durable ones on a `fabric`, else torch's own."""

    def __init__(self, device: torch.device, timeout: float, fabric: Fabric | None = None) -> None:
        self.fabric = fabric
        self.backend = backend_for(device.type)
        self._timeout = timedelta(seconds=timeout)
        self._made: dict[str, tuple[dist.ProcessGroup, int]] = {}
        self.links: dict[str, tuple[LinkFabric, dist.ProcessGroup]] = {}
        self._narrowed_to: int | None = None
        self._counts: dict[int | None, int] = {}  # Torch's count of groups, for each width that is not in use.
        self._hidden: dist.ProcessGroup | None = None

    def start(self, store: dist.Store, rank: int, size: int) -> None:
        """Initialise torch.distributed, with this process as `rank`."""
        if self.fabric is not None:
            make_all_durable(self.fabric)
        store = dist.PrefixStore("default_pg", store)
        hook = sys.excepthook
        patches.original("torch.distributed.distributed_c10d:init_process_group")(
            self.backend, store=store, rank=rank, world_size=size, timeout=self._timeout
        )
        if hook.__module__ == c10d.__name__:
            sys.excepthook = hook  # Torch wraps it anew every time, to put the rank before each line.
        self.adopt()

    def close(self) -> None:
        """Destroy every group, so that the process can `start` again in another world."""
        for fabric in self.fabrics:
            fabric.interrupt()
            fabric.connections.begin_abort()
            fabric.connections.wait_for_abort(ABORT_SECONDS)
        self.restore()
        patches.original("torch.distributed.distributed_c10d:destroy_process_group")()
        for fabric in self.fabrics:
            fabric.close()
        torch_internals.clear_mesh_caches()
        torch_adapters.unbind_default_group()

    def adopt(self) -> None:
        """Take torch's default group as the world's."""
        self.world: dist.ProcessGroup = c10d._get_default_group()

    def hide(self) -> None:
        """Make torch.distributed look uninitialised, and destroy nothing."""
        self._hidden = c10d._world.default_pg or self._hidden
        c10d._update_default_pg(None)

    def reveal(self) -> None:
        """Undo `hide`."""
        if c10d._world.default_pg is None and self.is_alive(self._hidden):
            c10d._update_default_pg(self._hidden)

    def set_default_timeout(self, timeout: timedelta | None) -> None:
        """Set the default group's timeout. With None it is the world's own again."""
        if isinstance(self.world, DurableGroup):
            self.world.set_timeout(timeout or self._timeout)
        else:
            c10d._set_pg_timeout(timeout or self._timeout, self.world)

    def narrow(self, size: int, member: bool) -> None:
        """Make the first `size` ranks the default group, and leave the others with none, until `restore`."""
        self.restore()
        if not member:
            self._hidden = None
            c10d._update_default_pg(None)
        elif size < self.world.size():
            self._switch(size, self.first(size))

    def restore(self) -> None:
        """Undo `narrow`."""
        if c10d._world._default_pg is not self.world:
            self._switch(None, self.world)

    def is_alive(self, group: dist.ProcessGroup | None) -> bool:
        return group in c10d._world.pg_map

    def first(self, size: int) -> dist.ProcessGroup:
        """Return the group of the first `size` ranks."""
        return self.world if size == self.world.size() else self.get("world", range(size))

    def get(self, label: str, members: Sequence[int], on_host: bool = False) -> dist.ProcessGroup:
        """Return the group of these ranks. Only its members take part in making it, unlike with `new_group`.

        With `on_host` it is a Gloo group whatever the device, for CPU tensors that must not wait for a GPU.
        """
        on_host = on_host and self.backend != "gloo"
        label = f"{label} host" if on_host else label
        name = f"{label}-{digest(str(list(members))):016x}"
        group, times = self._made.get(name, (None, 0))
        if group is not None and self.is_alive(group):
            return group
        store = c10d._world.pg_map[self.world][1]
        index = members.index(self.world.rank())
        backend = dist.Backend("gloo" if on_host else self.backend)
        bound = self.world.bound_device_id
        self.world.bound_device_id = None  # Else torch splits the default communicator, which takes every rank.
        try:
            made: dist.ProcessGroup = c10d._new_process_group_helper(
                len(members),
                index,
                list(members),
                backend,
                store,
                f"{name}-{times}",
                timeout=self._timeout,
                group_desc=label,
            )[0]
        finally:
            self.world.bound_device_id = bound
        c10d._world.pg_group_ranks[made] = {member: index for index, member in enumerate(members)}
        self._made[name] = made, times + 1
        return made

    def add_link(self, name: str, site: RankSite, size: int, backend: str, collectives: str) -> None:
        """Join a group of `size` ranks from two worlds, as rank `site.rank`. It replaces any link of this name."""
        assert self.fabric is not None
        if name in self.links:
            old, group = self.links.pop(name)
            old.close()
            dist.destroy_process_group(group)
        link = LinkFabric(name, replace(site, usage=self.fabric.site.usage), self.fabric.timeout, collectives)
        router = Router(link, GroupInfo(f"link-{name}", f"{name!r} link", range(size)), backend, link.timeout)
        group, store = c10d._new_process_group_helper(
            size, site.rank, [], dist.Backend(PLUGIN), site.store, router.group.key, router, self._timeout
        )
        _list_as(group, store, dist.Backend(backend))
        c10d._world.pg_group_ranks[group] = {index: index for index in range(size)}
        self.links[name] = link, group

    @property
    def fabrics(self) -> list[Fabric]:
        """The world's own, and its links'."""
        return [] if self.fabric is None else [self.fabric, *(link for link, _ in list(self.links.values()))]

    @property
    def used_link(self) -> bool:
        """Whether the latest call has used a link to another world."""
        return any(not link.stale for link, _ in list(self.links.values()))

    @property
    def count(self) -> int:
        """How many groups torch has made.

        Torch names new groups by counting them, so after a failed call all ranks must agree on this again.
        """
        return int(self._counts.get(None, c10d._world.group_count))

    def renew(self, epoch: int, count: int) -> None:
        """Begin a new epoch after a failure, with the `count` of groups that all ranks have agreed on."""
        assert self.fabric is not None
        self.fabric.renew(epoch)
        self.restore()
        self._counts.clear()
        c10d._world.group_count = count
        c10d._world.pg_coalesce_state.clear()

    def _switch(self, size: int | None, default: dist.ProcessGroup) -> None:
        # Ranks that sit out make no groups, so each width counts its own, from a number that no other reaches.
        self._counts[self._narrowed_to] = c10d._world.group_count
        start = digest(f"{size} {self.fabric and self.fabric.epoch.number}")
        c10d._world.group_count = self._counts.pop(size, start)
        self._narrowed_to = size
        c10d._update_default_pg(default)


def make_all_durable(fabric: Fabric) -> None:
    """From now on every Gloo or NCCL group of this process is durable, whoever makes it.

    `init_process_group`, `new_group` and `DeviceMesh` all go through one helper of torch's. It is steered to a
    backend of ours, and the group is then listed under the backend that was asked for.
    """

    def create(options: Any, router: Router) -> DurableGroup:
        return DurableGroup(options.store, router, options.group_id)

    def durable_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(helper).bind(*args, **kwargs)
        given = bound.arguments
        asked = given["backend"]
        config = c10d.BackendConfig(given["backend"])
        kinds = set(config.get_device_backend_map().values())
        if not kinds <= {"gloo", "nccl"} or ("nccl" in kinds and backend_for(fabric.site.device.type) != "nccl"):
            return helper(*args, **kwargs)
        members = tuple(given["global_ranks_in_group"]) or range(given["group_size"])
        label = {"default_pg": "world", None: "unnamed"}.get(given.get("group_desc"), given.get("group_desc"))
        info = GroupInfo(f"{given['group_name']}-{digest(str(members)):x}", str(label), members)
        # Subgroups do not inherit the default group's timeout, so torch's default stands for "not given".
        default = given["timeout"] == c10d._get_default_timeout(asked)
        timeout = fabric.timeout if default else given["timeout"].total_seconds()
        if "nccl" in kinds:
            router = Router(fabric, info, "nccl", timeout, given.get("backend_options"))
        else:
            router = Router(fabric, info, "gloo", timeout)
        given.update(backend=dist.Backend(PLUGIN), backend_options=router, device_id=None)
        group, store = helper(*bound.args, **bound.kwargs)
        if isinstance(group, DurableGroup):
            _list_as(group, store, asked)
        return group, store

    def hashed_name(ranks: list[int]) -> str:
        key = f"{fabric.epoch.number} {ranks}"
        times[key] += 1
        return f"local-{digest(f'{key} {times[key]}'):016x}"

    times: Counter[str] = Counter()
    patches.wrap("torch.distributed.distributed_c10d:_hash_ranks_to_str", lambda original: hashed_name)
    dist.Backend.register_backend(PLUGIN, create, extended_api=True, devices=["cpu", "cuda"])
    patches.wrap(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        lambda original: partial(durable_helper, original),
    )
    torch_adapters.admit_durable_groups()
    if backend_for(fabric.site.device.type) == "nccl":
        require_private_names("torch with NCCL")
        prepare_process()


def _list_as(group: dist.ProcessGroup, store: dist.Store, backend: str) -> None:
    """Register a durable group with torch under the backend that the program asked for."""
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
