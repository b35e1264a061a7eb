"""The private names of torch and Ray that raypar cannot start without, and a check that they are there."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import MappingProxyType

from raypar.errors import RayparError

TESTED = MappingProxyType({"torch": ">=2.11,<=2.14.1", "ray": "==2.61.0"})  # As in pyproject.toml.

_C10D = "torch.distributed.distributed_c10d:"
_NATIVE = "torch._C._distributed_c10d:"
NAMES = MappingProxyType(
    {
        "torch": (
            *(_C10D + name for name in ("_new_process_group_helper", "_check_p2p_op_list", "_update_default_pg")),
            *(_C10D + name for name in ("_get_default_group", "_get_default_store", "_get_default_timeout")),
            *(f"{_C10D}_world.{name}" for name in ("_default_pg", "pg_map", "pg_group_ranks", "pg_backend_config")),
            *(f"{_C10D}_world.{name}" for name in ("group_count", "pg_coalesce_state")),
            *(_C10D + name for name in ("_set_pg_timeout", "_hash_ranks_to_str", "_get_object_coll_device")),
            "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
            *(f"torch:_utils._{name}_dense_tensors" for name in ("flatten", "unflatten")),
            "torch:_GLOBAL_DEVICE_CONTEXT",
            "torch.autograd.profiler:_is_profiler_enabled",
            *(f"torch.autograd:{name}" for name in ("_record_function_with_args_enter", "_enable_record_function")),
            *(_NATIVE + name for name in ("_register_work", "_resolve_process_group", "ProcessGroupGloo._Options")),
            *(f"{_NATIVE}ProcessGroup.{name}" for name in ("_register_backend", "_set_default_backend")),
            *(f"{_NATIVE}ProcessGroup.{name}" for name in ("_allgather_base", "_reduce_scatter_base")),
            *(f"{_NATIVE}ProcessGroup.{name}" for name in ("_start_coalescing", "_end_coalescing")),
        ),
        "torch with NCCL": (
            "torch:_disable_dynamo",
            "torch:_C._cuda_getCurrentRawStream",
            "torch.distributed:ProcessGroupNCCL.eager_connect_single_device",
        ),
        "ray": (
            "ray._private.node:Node.start_api_server",
            "ray._private.node:Node.get_logs_dir_path",
            "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
            "ray._private.services:find_bootstrap_address",
            "ray._private.services:find_gcs_addresses.cache_clear",
            "ray._private.services:find_node_ids",
            "ray._private.state:available_resources_per_node",
            "ray._private.state:state.get_cluster_config",
            "ray._private.worker:global_worker",
        ),
        "ray collective": (
            "ray.util.collective.collective:_group_mgr._name_group_map",
            "ray.util.collective.collective:_group_mgr_lock",
        ),
    }
)


@functools.cache
def require_private_names(part: str) -> None:
    """`part` is a key of `NAMES`."""
    if missing := [name.replace(":", ".") for name in NAMES[part] if not _exists(name)]:
        package = part.split()[0]
        raise RayparError(
            f"raypar cannot work with {package} {importlib.import_module(package).__version__}, which lacks "
            f"{', '.join(missing)}. On every node: pip install '{package}{TESTED[package]}'"
        )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
