"""A strict model of NCCL and CUDA streams, on CPU tensors in real processes. It is never a GPU run.

raypar's own `comm/cuda` code runs unchanged on top of it. What is replaced is what lies below that:

- `cuda`: streams, events and graphs;
- `nccl`: communicators;
- `torch_nccl` and `cupy_nccl`: the two bindings.

Each rule cites its source. Paths are in NCCL 2.30 or torch 2.13. Where the real thing *may* block or leave garbage,
the model always does.
"""

import os
from pathlib import Path

HERE = Path(__file__).parent


def environment():
    """The variables under which every rank that starts uses the stand-in."""
    paths = [str(HERE / "site"), str(HERE.parent.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def install():
    from raypar import sources
    from raypar.comm import groups
    from tests.standin import cuda, cupy_nccl, torch_nccl

    groups.backend_for = lambda device_type: "nccl"
    for layer in (cuda, torch_nccl, cupy_nccl):
        layer.install()
    # A signal cannot interrupt native code, which this stands for.
    sources._prefixes().insert(0, (str(HERE), sources.Origin.COMM))
    sources.origin_of.cache_clear()
