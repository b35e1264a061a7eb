"""Reading a process's place from the variables of torchrun, Open MPI, MPICH or Slurm. Needs no torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from raypar.errors import UsageError

DEFAULT_PORT = 29500
_FIRST_PSEUDO_STEP = 0xFFFFFFF0  # Slurm's numbers for the batch script and the interactive shell start here.

# Innermost first: torchrun may run under mpirun, and both under Slurm.
_VARIABLES = (
    ("torchrun", "RANK", ("WORLD_SIZE",), "LOCAL_WORLD_SIZE"),
    ("Open MPI", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPICH", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALNRANKS"),
    ("Slurm", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ""),
)


class LauncherInfo(NamedTuple):
    """What a launcher's variables say about this process."""

    launcher: str | None = None  # None in plain Python.
    rank: int = 0
    size: int = 1
    one_node: bool = True
    address: tuple[str, int] | None = None  # Of the store. With none, the ranks of one node meet through a file.
    job: str = ""  # Tells this job from others on the node, where the launcher says.


def read_launch(env: Mapping[str, str]) -> LauncherInfo:
    """Find which launcher has started this process, and its rank and size there."""
    for launcher, rank_name, size_names, local_size_name in _VARIABLES:
        size_name = next((name for name in size_names if env.get(name)), None)
        if not env.get(rank_name) or size_name is None or (launcher == "Slurm" and not _in_srun(env)):
            continue
        rank, size = _number(env, rank_name), _number(env, size_name)
        if rank >= size:
            raise UsageError(
                f"{rank_name}={rank} is outside {size_name}={size}. Unset them, or start under {launcher}."
            )
        if env.get(local_size_name):
            one_node = _number(env, local_size_name) == size
        else:
            one_node = size == 1 or env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES")) == "1"
        job = env.get("PMIX_NAMESPACE", "") + "".join(env.get(f"SLURM_{name}_ID", "") + "." for name in ("JOB", "STEP"))
        return LauncherInfo(launcher, rank, size, one_node, read_address(env, one_node), job.strip("."))
    return LauncherInfo()


def read_address(env: Mapping[str, str], one_node: bool) -> tuple[str, int] | None:
    """Return the host and port of the store, or None if the variables do not give them."""
    host = env.get("MASTER_ADDR", "").strip()
    port = _number(env, "MASTER_PORT") if env.get("MASTER_PORT") else None
    if port is not None and not 0 < port < 65536:
        raise UsageError(f"MASTER_PORT={port} is no port. Choose one from 1024 to 65535.")
    if one_node and port is None:
        return None
    if not host and not one_node and (nodes := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")):
        host = first_host(nodes)
    if port is None and env.get("SLURM_JOB_ID"):
        step = _number(env, "SLURM_STEP_ID") if env.get("SLURM_STEP_ID") else 0
        port = 20000 + (_number(env, "SLURM_JOB_ID") * 16 + step) % 10000  # Jobs that share a node get different ones.
    return (host or "127.0.0.1", port or DEFAULT_PORT) if host or one_node else None


def first_host(node_list: str) -> str:
    """The first name in Slurm's short form, such as `gpu[003-008,012],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def require_device(device: str) -> None:
    """Raise unless this is a value that the `device` option takes."""
    if device not in ("auto", "cuda", "cpu"):
        raise UsageError(f"device must be 'auto', 'cuda' or 'cpu', not {device!r}.")


def gpu_index(local_rank: int, local_size: int, visible: int, env: Mapping[str, str]) -> int:
    """Which of the visible GPUs is this rank's."""
    if visible >= local_size:
        return local_rank
    if visible == 1 and ("SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")):
        return 0  # Slurm shows each task only its own.
    raise UsageError(
        f"This node has {local_size} ranks but shows {visible} GPUs, and NCCL needs one for each. "
        "Start fewer ranks per node, or pass device='cpu'."
    )


def _in_srun(env: Mapping[str, str]) -> bool:
    """Whether srun has started this process. A batch script has the tasks' variables too, but it is one process."""
    if "SLURM_JOB_ID" not in env:
        return True
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    return step.isdigit() and int(step) < _FIRST_PSEUDO_STEP


def _number(env: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", env[name].strip()):
        raise UsageError(f"The variable {name} must be a whole number, not {env[name]!r}.")
    return int(env[name])
