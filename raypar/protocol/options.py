"""The options of a launch."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raypar.errors import UsageError, did_you_mean
from raypar.layout.geometry import Geometry

MOST_RANKS_PER_GPU = 64
MESSAGES_PER_SECOND = 500  # To the coordinator. Ray takes up to 1 ms of its time for each.


@dataclass(frozen=True)
class LaunchOptions:
    """The checked options of `raypar.launch`, which describes them."""

    layout: Geometry
    name: str
    identity: str  # Tells this world from a later one of the same name.
    device: str
    collectives: str
    channel: str
    collective_timeout: float
    recover: bool
    cpus_per_rank: float | None
    gpus_per_rank: float | None
    resources: Mapping[str, float]
    accelerator_type: str | None
    runtime_env: Mapping[str, Any] | None
    placement_group: Any
    start_timeout: float
    seed: int | None
    detached: bool
    on_death: str
    spares: int
    min_dp: int
    # Where the launching process finds its code and files.
    sys_path: tuple[str, ...] = field(default=())
    cwd: str = ""
    ranks_per_gpu: int = 1
    # These two may hold secrets.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    argv: tuple[str, ...] = field(default=("",), repr=False)

    def __post_init__(self) -> None:
        _one_of("device", self.device, ("auto", "cuda", "cpu"))
        _one_of("collectives", self.collectives, ("torch", "ray"))
        _one_of("channel", self.channel, ("auto", "ray"))
        if self.collectives == "ray" and not self.recover:
            raise UsageError("recover=False hands out torch's own groups, which collectives='ray' cannot carry.")
        _one_of("on_death", self.on_death, ("raise", "replace", "shrink"))
        _whole("spares", self.spares, least=0)
        _whole("min_dp", self.min_dp, least=1)
        if self.heals and not self.recover:
            raise UsageError(
                f"on_death={self.on_death!r} needs groups that outlive a failure. Leave recover=False out."
            )
        if self.spares and not self.heals:
            raise UsageError("A spare takes a dead rank's place only with on_death='replace' or 'shrink'.")
        if self.min_dp > 1 and self.on_death != "shrink":
            raise UsageError("min_dp is how far dp may drop with on_death='shrink'. Pass that too, or leave it out.")
        if self.min_dp > self.layout.dp:
            raise UsageError(f"min_dp is {self.min_dp}, but {self.layout} has only dp={self.layout.dp}.")
        _positive("collective_timeout", self.collective_timeout)
        _positive("start_timeout", self.start_timeout)
        if self.cpus_per_rank is not None:
            _positive("cpus_per_rank", self.cpus_per_rank)
        if self.gpus_per_rank is not None and (self.gpus_per_rank != 0 or self.device == "cuda"):
            _positive("gpus_per_rank", self.gpus_per_rank)
            if self.gpus_per_rank > 1:
                raise UsageError(f"A rank holds one GPU, or a part of one, not {self.gpus_per_rank}. Use a larger tp.")
        require_ranks_per_gpu(self.ranks_per_gpu, self.gpus_per_rank)
        for resource, amount in self.resources.items():
            if resource in ("CPU", "GPU"):
                raise UsageError(f"Give {resource} as {resource.lower()}s_per_rank, not in resources.")
            _positive(f"resources[{resource!r}]", amount)
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise UsageError(f"A world's name is up to 100 letters, digits, '_', '.' and '-', not {self.name!r}.")
        if self.seed is not None and not (isinstance(self.seed, numbers.Integral) and 0 <= self.seed < 2**63):
            raise UsageError(f"seed must be a whole number from 0 to 2**63 - 1, not {self.seed!r}.")

    @property
    def heals(self) -> bool:
        """Whether the world goes on by itself after a death."""
        return self.on_death != "raise"

    @property
    def patience(self) -> float:
        """How long ranks wait for one another before a warning."""
        return min(30.0, self.collective_timeout / 2)

    @property
    def round_seconds(self) -> float:
        """How long the coordinator may need to hear from every rank once."""
        return self.layout.world_size / MESSAGES_PER_SECOND

    @property
    def heartbeat_seconds(self) -> float:
        """The least time between a rank's heartbeats."""
        return max(0.1, self.round_seconds)


def require_ranks_per_gpu(count: int, gpus_per_rank: float | None) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_RANKS_PER_GPU:
        raise UsageError(f"ranks_per_gpu must be a whole number from 1 to {MOST_RANKS_PER_GPU}, not {count!r}.")
    if count > 1 and gpus_per_rank is not None:
        raise UsageError("ranks_per_gpu sets each rank's part of a GPU, so leave gpus_per_rank out.")


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        hint = " Did you mean 'cuda'?" if (name, value) == ("device", "gpu") else did_you_mean(str(value), choices)
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.{hint}")


def _whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")
