"""Every name of another library that raypar replaces.

A target is "module:name". Its replacement is beside the code that needs it, which a search for the target finds.
"""

from __future__ import annotations

from types import MappingProxyType
from typing import NamedTuple


class Patch(NamedTuple):
    """Why some names are replaced, and what would have to change for that to stop."""

    targets: tuple[str, ...]
    reason: str
    until: str
    may_be_absent: bool = False  # Then the wrapper gets None for the original, in a version that lacks the name.


_ALWAYS = "Never: it is part of running a user's script on a rank."
_KNOWS_SHARDS = "A plain parameter can tell these tools that it is a shard, as a DTensor does, with uneven parts."

PATCHES = (
    # Process groups that outlive a failure.
    Patch(
        ("torch.distributed.distributed_c10d:_new_process_group_helper",),
        "Every Gloo or NCCL group becomes a durable one, whether raypar, the user or a DeviceMesh makes it.",
        "torch lets a backend take the place of gloo and nccl.",
    ),
    Patch(
        ("torch.distributed.distributed_c10d:_hash_ranks_to_str",),
        "torch names a group by how many this rank has made, but ranks make the axes' groups only as they need them.",
        "torch names a group by its members alone.",
    ),
    Patch(
        ("torch.distributed.distributed_c10d:get_rank",),
        "torch looks up the process's global rank, which means nothing in a group that joins two worlds.",
        "torch asks the group.",
    ),
    Patch(
        ("torch.distributed.distributed_c10d:batch_isend_irecv",),
        "Before 2.14 torch batches only for its own class of group. Later versions do not end a batch that raises.",
        "The oldest supported torch does both.",
    ),
    Patch(
        ("torch.distributed._symmetric_memory:rendezvous",),
        "Its C++ reads the group's store, which a subclass in Python cannot set, and would crash.",
        "A group that is written in Python can have a store.",
    ),
    Patch(
        ("torch._dynamo.variables.distributed:ProcessGroupVariable.is_process_group",),
        "torch.compile knows a group by its exact type.",
        "torch 2.13 is the oldest supported.",
        may_be_absent=True,
    ),
    Patch(
        (
            "torch.cuda:CUDAGraph.capture_begin",
            "torch.cuda:CUDAGraph.capture_end",
            "torch.cuda:CUDAGraph.replay",
        ),
        "The collectives in a graph must be recorded at each replay, and NCCL cannot abort until the graph is freed.",
        "The oldest supported torch has hooks on all graphs' captures and replays.",
    ),
    # Scripts that were written for torchrun, or for one process.
    Patch(
        (
            "torch.distributed.distributed_c10d:init_process_group",
            "torch.distributed.distributed_c10d:destroy_process_group",
        ),
        "A launched world has its default group already, and spawned objects may still hold it.",
        _ALWAYS,
    ),
    Patch(("pdb:set_trace",), "A rank has no terminal, so it stops in the caller's, as breakpoint() does.", _ALWAYS),
    Patch(("os:_exit",), "Ray does not report a worker's exit status.", "Ray's error for a dead actor has it."),
    Patch(
        ("multiprocessing.reduction:ForkingPickler.reducer_override",),
        "A rank's __main__ is Ray's, so a script's classes cannot go to a DataLoader's workers by name.",
        _ALWAYS,
        may_be_absent=True,
    ),
    # Tools that would take one rank's part of a model for the whole.
    Patch(
        (
            "torch.nn.utils.clip_grad:_get_total_norm",
            "torch.serialization:save",
            "safetensors.torch:save",
            "safetensors.torch:save_file",
            "torch.distributed.checkpoint.state_dict_saver:_stateful_to_state_dict",
            "torch.distributed.checkpoint.state_dict_loader:_load_state_dict",
            "torch.distributed.checkpoint.state_dict:_verify_options",
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
            "transformers.modeling_utils:PreTrainedModel.resize_token_embeddings",
            "peft.peft_model:PeftModel.save_pretrained",
        ),
        "They would clip, store or resize a part as if it were the whole. They refuse it, and name raypar's function.",
        _KNOWS_SHARDS,
    ),
    Patch(
        (
            "torch.nn.parallel.distributed:DistributedDataParallel.__init__",
            "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.__init__",
            "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer.__init__",
        ),
        "By default they take all ranks for replicas, and would mix different shards. They refuse such a group.",
        _KNOWS_SHARDS,
    ),
    Patch(
        (
            "transformers.trainer:Trainer.create_accelerator_and_postprocess",
            "lightning.pytorch.trainer.call:_call_configure_model",
        ),
        "These trainers take each rank for a replica. They refuse a part of a model, and name raypar's class.",
        _KNOWS_SHARDS,
    ),
    Patch(
        ("torch.amp.grad_scaler:GradScaler._unscale_grads_",),
        "An overflow in one rank's part must make all the model's ranks skip the step.",
        _KNOWS_SHARDS,
    ),
    Patch(
        ("torch.optim.optimizer:Optimizer.state_dict", "torch.optim.optimizer:Optimizer.load_state_dict"),
        "The state of a shard is marked as a part. torch's hooks are for one optimizer, which raypar may not have seen.",
        "torch has these hooks for all optimizers, as it has for steps.",
    ),
    Patch(
        (
            "torch.distributed.tensor._api:DTensor.item",
            "torch.distributed.tensor._api:DTensor.__float__",
            "torch.distributed.tensor._api:DTensor.__int__",
            "torch.distributed.tensor._api:DTensor.__bool__",
            "torch.distributed.tensor._api:DTensor.data",
        ),
        "On a fully sharded model, `grad.norm().item()` would be one share's, and `grad.data = x` would do nothing.",
        "torch reduces a partial DTensor before it reads it, and assigns to the tensor inside.",
    ),
    # LoRA on sharded layers.
    Patch(
        (
            "peft.tuners.tuners_utils:BaseTuner.inject_adapter",
            "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge",
            "peft.utils.hotswap:hotswap_adapter_from_state_dict",
            "peft.tuners.lora.layer:ParamWrapper.get_delta_factors",
            "peft.tuners.lora.layer:ParamWrapper.get_delta_weight",
            "peft.tuners.lora.layer:Embedding.get_delta_weight",
        ),
        "PEFT knows only whole layers, and its hook for custom ones must be set on each config by the user.",
        "PEFT lets a library register its layers once for all configs.",
    ),
    # Stateful objects.
    Patch(
        ("torch.nn.parameter:Parameter.data",),
        "A write through .data leaves the version as it is, so a cache or a digest would miss it. Reads are counted.",
        "torch counts those writes.",
    ),
    Patch(
        (
            "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__",
            "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index",
        ),
        "An iterator can be brought back only from the random states with which it began.",
        "torch's own DataLoader has a state_dict.",
    ),
    # Keeping a private Ray on loopback.
    Patch(
        ("ray._private.ray_constants:ENABLE_RAY_CLUSTER",),
        "Ray would listen on the machine's outside address, or swap a loopback address for that.",
        "ray.init has an option for loopback.",
    ),
    Patch(
        ("ray._private.node:Node.start_api_server",),
        "Even with no dashboard and no statistics, its process starts, and calls cloud metadata addresses.",
        "include_dashboard=False starts no such process.",
    ),
    Patch(
        ("grpc.aio._server:Server.add_insecure_port", "grpc.aio._server:Server.add_secure_port"),
        "Each Serve replica opens a gRPC port on every interface, even where all of Ray is on loopback.",
        "Serve binds it to the node's address.",
    ),
)

BY_TARGET = MappingProxyType({target: patch for patch in PATCHES for target in patch.targets})
