"""What to reserve for a world in someone else's placement group."""

from __future__ import annotations

from collections.abc import Mapping

import ray

from raypar.cluster.embedded import ensure_ray
from raypar.cluster.placement_policy import gpu_share, rank_resources
from raypar.layout.model import Layout, as_layout
from raypar.protocol.options import require_ranks_per_gpu
from raypar.rank.launchers import require_device


def bundles(
    layout: Layout | str,
    *,
    device: str = "auto",
    cpus_per_rank: float | None = None,
    gpus_per_rank: float | None = None,
    ranks_per_gpu: int = 1,
    resources: Mapping[str, float] | None = None,
    accelerator_type: str | None = None,
) -> list[dict[str, float]]:
    """Return one bundle per rank, for a placement group, a Tune trial or a Serve replica. Options are `launch`'s.

    Only `device="auto"` needs Ray, to see whether the cluster has GPUs.
    """
    size = as_layout(layout).world_size
    require_device(device)
    require_ranks_per_gpu(ranks_per_gpu, gpus_per_rank)
    if device == "auto" and gpus_per_rank is None and accelerator_type is None:
        ensure_ray()
        device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    gpus = gpus_per_rank if gpus_per_rank is not None else (0 if device == "cpu" else gpu_share(ranks_per_gpu))
    return [rank_resources(cpus_per_rank or 1, gpus, resources or {}, accelerator_type) for _ in range(size)]
