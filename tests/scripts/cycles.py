"""Many set-ups with changing sizes, beside the real Megatron-Core. Prints what each rank holds, early and late."""

import gc
import json
import os
import sys
import time
import warnings

import psutil
import torch
import torch.distributed as dist

from raypar.testing import Utils

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state

held, cycles = [], int(sys.argv[1])
for cycle in range(cycles):
    size, tp, pp = [(2, 2, 1), (2, 1, 2), (1, 1, 1), (2, 1, 1)][cycle % 4]
    Utils.set_world_size(size)
    Utils.initialize_model_parallel(tp, pp)
    if Utils.rank >= 0:
        dist.all_reduce(total := torch.ones(1), group=parallel_state.get_model_parallel_group())
        assert total.item() == tp * pp
    Utils.destroy_model_parallel()
    if cycle in (11, cycles - 1):
        gc.collect()
        time.sleep(0.5)
        held.append(
            [psutil.Process().num_fds(), psutil.Process().num_threads(), len(dist.distributed_c10d._world.pg_map)]
        )
os.write(1, f"RESULT {json.dumps(held)}\n".encode())
