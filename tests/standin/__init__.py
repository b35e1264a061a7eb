"""A simulated `cuda` device and its NCCL, on a machine with no GPU. It is never a GPU run.

Tensors are on `cuda:N` and have real values, which the CPU's kernels compute. torch's Python and raypar run unchanged.
What is replaced is what lies below them:

- `native/`: memory, streams, generators and kernels, in torch's own slots for CUDA. `build` compiles it on demand;
- `cuda`: the native half of `torch.cuda`, and graphs;
- `kernels`: the operations that only a GPU has, such as fused attention;
- `nccl`: communicators;
- `torch_nccl` and `cupy_nccl`: the two bindings.

Each rule cites its source. Paths are in NCCL 2.30 or torch 2.13. Where the real thing *may* block or leave garbage,
the model always does. It has neither a GPU's speed nor its rounding, and no Triton, cuDNN recurrent layers or sharing
of tensors between processes.

`python -m tests.standin COMMAND...` runs any program on it.
"""

import json
import os
from pathlib import Path

HERE = Path(__file__).parent
GPUS = 24  # Enough for several worlds at once.


def environment(gpus=GPUS):
    """The variables under which a Python process, and any Ray that it starts, finds this many GPUs."""
    from tests.standin import build

    paths = [str(HERE / "site"), str(HERE.parent.parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "STANDIN_LIBRARY": str(build.library()),
        "USE_HUB_KERNELS": "0",  # transformers would fetch kernels for a real GPU.
        "STANDIN_GPUS": str(gpus),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": gpus}),
    }


def is_installed():
    """Whether this process was started under `environment()`."""
    return "STANDIN_LIBRARY" in os.environ
