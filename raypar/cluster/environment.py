"""The launching process's settings that its ranks are to have too."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from raypar.errors import UsageError

_FORWARDED = re.compile(
    r"(PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|NCCL|GLOO|CUDA|CUBLAS|CUDNN"
    r"|HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|TOKENIZERS|AWS|AZURE_STORAGE|GCSFS|FSSPEC)_\w+|GOOGLE_APPLICATION_CREDENTIALS"
)
# These describe one machine's devices, network, installation or identity.
_OF_ONE_MACHINE = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|PATH|ROOT|MPS_\w+)|\w+_VERSION|\w+_SOCKET_IFNAME"
    r"|NCCL_(HOSTID|IB_HCA|IB_GID_INDEX|TOPO_FILE|COMM_ID)"
    r"|AWS_(CONTAINER_\w+|WEB_IDENTITY_TOKEN_FILE|ROLE_\w+|EXECUTION_ENV|BATCH_\w+|OFI_\w+)"
)
_READ_AT_START = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONHASHSEED")
_OF_EACH_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")


def environment_for(
    given: Mapping[str, str] | None, runtime_env: Mapping[str, Any] | None, shares_files: bool
) -> dict[str, str]:
    """Choose the variables that the ranks get.

    `given` wins over `runtime_env`, and that over this process's own variables. Errors show no values.
    """
    if not isinstance(given, Mapping | None):
        raise UsageError(f"env must be a dict of variables, not a {type(given).__name__}.")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise UsageError("Each key of env must be the name of a variable, with no '=' in it.")
        if not isinstance(value, str) or "\0" in value:
            raise UsageError(f"env[{name!r}] must be plain text, and is a {type(value).__name__}. Pass str() of it.")
        if name in _READ_AT_START:
            raise UsageError(f"A process reads {name} as it starts. Give it in runtime_env={{'env_vars': ...}}.")
        if name in _OF_EACH_RANK:
            raise UsageError(f"raypar sets {name} for each rank. Leave it out of env.")
    chosen = (runtime_env or {}).get("env_vars", {})
    own = {
        name: value
        for name, value in os.environ.items()
        if _FORWARDED.fullmatch(name) and not _OF_ONE_MACHINE.fullmatch(name) and name not in chosen
        if shares_files or not os.path.isabs(value)
    }
    return own | dict(given or {})
