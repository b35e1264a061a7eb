"""Uses every compat interface, and prints the same under `raypar run`, torchrun and mpirun. Needs 4 ranks."""

import argparse
import json
import os

import torch
import torch.distributed as dist

import raypar
from raypar.compat import comms, parallel_state, runtime
from raypar.compat.partition import MegatronAlgorithm
from raypar.compat.world_config import WorldConfig
from raypar.testing import Utils


def members(group):
    """Found by a real collective."""
    ranks = [None] * group.size()
    dist.all_gather_object(ranks, dist.get_rank(), group)
    return ranks


config = WorldConfig.mpi(gpus_per_node=4, pipeline_parallelism=2)
runtime.set_global_args(argparse.Namespace(tp=2))
seen = {
    "started": runtime.init_distributed(),
    "valid": [WorldConfig.valid_config(2, 2), WorldConfig.valid_config(2, 1)],
}
seen["config"] = [config.tensor_parallel_group, config.pipeline_parallel_group, config.device]
seen["mesh"] = members(raypar.init("cp=2,dp=2").mesh.get_group("dp"))
seen["dp_rank"] = runtime.mpu.get_data_parallel_rank()
Utils.initialize_model_parallel(runtime.get_args().tp, 2)
seen["tp"] = members(parallel_state.get_tensor_model_parallel_group())
seen["pp"] = members(parallel_state.get_pipeline_model_parallel_group())
with runtime.get_timers()("broadcast"):
    data = {"x": torch.tensor([comms.get_rank()])} if runtime.mpu.get_tensor_model_parallel_rank() == 0 else None
    seen["broadcast"] = runtime.broadcast_data(["x"], data, torch.int64)["x"].item()
seen["timers"] = list(runtime.get_timers().stats())
seen["node"] = [members(comms.LOCAL_PROCESS_GROUP), comms.get_local_rank(), comms.get_local_size()]
Utils.destroy_model_parallel()
algorithm = MegatronAlgorithm(comms.get_world_size(), 2, 2)
algorithm.partition()
seen["partition"] = algorithm.all_pipeline_model_parallel_ranks
Utils.set_world_size(3)
Utils.initialize_model_parallel(1, 3)
seen["three"] = members(dist.new_group()) if Utils.rank >= 0 else dist.is_initialized()
Utils.destroy_model_parallel()
Utils.set_world_size()
Utils.initialize_distributed()
everyone = [None] * 4
dist.all_gather_object(everyone, seen, dist.new_group())
assert os.environ["RANK"] == str(Utils.rank)
comms.synchronize()
runtime.print_rank_0("RESULT", json.dumps(everyone))
