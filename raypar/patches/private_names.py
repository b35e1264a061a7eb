"""The private names of other libraries that raypar reads, and a check that they are there.

Each part of raypar checks its names as it starts, so a rename in a library gives one clear error, and never a wrong
result. A test fails if the source uses a private name that is not listed here.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from types import MappingProxyType

from raypar.errors import RayparError

# As in pyproject.toml.
TESTED = MappingProxyType(
    {
        "lightning": ">=2.6,<2.7",
        "torch": ">=2.11,<=2.14.1",
        "ray": ">=2.56,<2.62",
        "transformers": ">=5.27,<5.28",
        "peft": ">=0.22,<0.23",
    }
)

# By the part of raypar that needs them, whose first word is the library; then by the module or class that has them.
NAMES = MappingProxyType(
    {
        "torch with its compiler": {
            "torch": "_inductor",
            "torch._inductor": "aoti_compile_and_package",
            "torch:_C._aoti": "AOTIModelContainerRunnerCpu",
        },
        "torch": {
            "torch": "_C _GLOBAL_DEVICE_CONTEXT _disable_dynamo _foreach_copy_ _foreach_div_ _foreach_mul_ _foreach_norm "
            "_foreach_zero_ _utils",
            "torch:_C": "DisableTorchFunction DisableTorchFunctionSubclass _dynamo _SetExcludeDispatchKeyGuard",
            "torch:_C._dynamo.eval_frame": "set_code_exec_strategy _FrameAction _FrameExecStrategy",
            "torch:Tensor": "_base _cdata _version _backward_hooks _post_accumulate_grad_hooks _make_wrapper_subclass",
            "torch._C._distributed_c10d": "_register_work _resolve_process_group",
            "torch._ops:OpOverload": "_schema",
            "torch._utils": "_flatten_dense_tensors _unflatten_dense_tensors",
            "torch.autograd": "_enable_record_function _record_function_with_args_enter _record_function_with_args_exit",
            "torch.autograd.profiler": "_is_profiler_enabled",
            "torch.distributed:ProcessGroup": "_register_backend _set_default_backend _allgather_base "
            "_reduce_scatter_base _start_coalescing _end_coalescing",
            "torch.distributed:ProcessGroupGloo": "_Options",
            "torch.distributed:ProcessGroupGloo._Options": "_devices _threads _timeout",
            "torch.distributed.distributed_c10d": "_new_process_group_helper _check_p2p_op_list _update_default_pg "
            "_get_default_group _get_default_store _get_default_timeout _set_pg_timeout _hash_ranks_to_str "
            "_get_object_coll_device",
            "torch.distributed.distributed_c10d:_world": "_default_pg pg_map pg_group_ranks pg_backend_config "
            "group_count pg_coalesce_state",
            "torch.nn:Module": "_modules _parameters _buffers _non_persistent_buffers_set _forward_hooks "
            "_forward_pre_hooks _backward_hooks _backward_pre_hooks _is_full_backward_hook _state_dict_hooks _metadata "
            "_compiled_call_impl",
            "torch.nn.modules.module": "_WrappedHook",
            "torch.nn.parallel:DistributedDataParallel": "_update_process_group",
            "torch.optim:Optimizer": "_patch_step_function",
            "torch.serialization": "_get_layout",
            "torch.utils._python_dispatch": "TorchDispatchMode",
            "torch.utils._pytree": "tree_flatten tree_leaves tree_map_only tree_unflatten SUPPORTED_NODES",
            "torch.utils.data.dataloader": "_BaseDataLoaderIter _SingleProcessDataLoaderIter",
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "_in_order _index_sampler _next_index "
            "_num_yielded _sampler_iter _shutdown _try_put_index",
        },
        "torch with NCCL": {
            "torch:_C": "_cuda_getCurrentRawStream",
            "torch.distributed:ProcessGroupNCCL": "eager_connect_single_device",
        },
        "torch compiler": {"torch._dynamo.config": "patch skip_fwd_side_effects_in_bwd_under_checkpoint"},
        "torch checkpoints": {
            "torch.distributed.checkpoint.filesystem": "_StorageInfo",
            "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
        },
        "torch DTensor": {
            "torch.distributed.tensor:DTensor": "_local_tensor _spec",
            "torch.distributed.tensor._redistribute": "_gen_transform_infos clear_redistribute_planner_cache",
            "torch.distributed.tensor._utils": "compute_local_shape_and_global_offset",
            "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
        },
        "torch FSDP2": {
            "torch.distributed._composable_state": "_module_state_mapping",
            "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
            "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam": "_unsharded_param",
            "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup": "_all_gather_result _to_sharded",
            "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": "_is_root _state_ctx",
        },
        "ray": {
            "ray._private.node:Node": "start_api_server get_logs_dir_path",
            "ray._private.ray_constants": "ENABLE_RAY_CLUSTER DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES "
            "DEFAULT_OBJECT_STORE_MEMORY_PROPORTION",
            "ray._private.services": "find_bootstrap_address find_gcs_addresses.cache_clear find_node_ids",
            "ray._private.state": "actors available_resources_per_node state.get_cluster_config",
            "ray._private.worker": "global_worker",
            "ray._raylet": "setproctitle",
            "ray.actor:ActorHandle": "_actor_id",
            "ray.cloudpickle.cloudpickle": "_is_registered_pickle_by_value _should_pickle_by_reference",
        },
        "ray collective": {"ray.util.collective.collective": "_group_mgr._name_group_map _group_mgr_lock"},
        "ray tune": {"ray.tune.trainable.trainable_fn_utils": "_in_tune_session"},
        "ray serve": {
            "ray.serve:Deployment": "_deployment_config",
            "ray.serve.context": "_get_global_client",
            "ray.serve.context:ReplicaContext": "_deployment_config",
        },
        "transformers": {
            "transformers:PretrainedConfig": "_attn_implementation",
            "transformers:PreTrainedModel": "_adjust_missing_and_unexpected_keys _can_record_outputs _from_config "
            "_get_dtype_plan _init_weights _keys_to_ignore_on_save _supports_attention_backend",
            "transformers.core_model_loading:convert_and_load_state_dict_in_model": "_weight_conversions",
            "transformers.conversion_mapping": "get_model_conversion_mapping",
            "transformers.core_model_loading": "Concatenate MergeModulelist WeightConverter WeightRenaming "
            "apply_converters dot_natural_key rename_source_key revert_weight_conversion",
            "transformers.modeling_utils": "_get_resolved_checkpoint_files",
            "transformers.utils": "resolve_revision",
        },
        "transformers quantization": {
            "transformers.integrations.finegrained_fp8:Fp8Dequantize": "_dequantize_one",
            "transformers.integrations.mxfp4": "convert_moe_packed_tensors",
        },
        "transformers chats": {
            "transformers:PreTrainedTokenizerBase": "_get_control_tokens",
            "transformers.utils.chat_template_utils": "_CONTROL_TOKEN_START _get_control_token_patterns",
        },
        "transformers Trainer": {
            "transformers:Trainer": "_build_accelerator_args _clip_grad_norm _get_grad_norm _get_train_sampler "
            "_get_eval_sampler _load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state "
            "_save_checkpoint _save_optimizer_and_scheduler _save_rng_state",
            "transformers:TrainingArguments": "_setup_devices",
        },
        "lightning": {
            "lightning.pytorch:Trainer": "_accelerator_connector",
            "lightning.pytorch.strategies:ParallelStrategy": "_lightning_module",
        },
        "peft": {
            "peft.tuners.tuners_utils": "DUMMY_TARGET_MODULES NoMatchingPeftModuleError",
            "peft.tuners.tuners_utils:BaseTuner": "_check_target_module_exists",
            "peft.tuners.tuners_utils:BaseTunerLayer": "_active_adapter _disable_adapters",
        },
    }
)


@functools.cache
def require_private_names(part: str) -> None:
    """Raise unless all the names of one part of `NAMES` exist. It imports the modules that have them."""
    if missing := list(_missing(part)):
        raise unsupported_version(missing)


def unsupported_version(missing: Sequence[str]) -> RayparError:
    """Make the error for a library that lacks these names."""
    package = missing[0].replace(":", ".").partition(".")[0]
    version = getattr(importlib.import_module(package), "__version__", "")
    return RayparError(
        f"raypar cannot work with {package} {version}, which lacks {', '.join(missing).replace(':', '.')}. "
        f"On every node: pip install '{package}{TESTED.get(package, '')}'"
    )


def _missing(part: str) -> Iterator[str]:
    for owner, names in NAMES[part].items():
        yield from (f"{owner}.{name}" for name in names.split() if not _exists(owner, name))


def _exists(owner: str, name: str) -> bool:
    """An attribute that is set at run time counts if the `owner` uses it: a function, or a method of a class."""
    try:
        found = pkgutil.resolve_name(owner)
        classes = found.__mro__ if inspect.isclass(found) else ()
        members = (getattr(member, "__func__", member) for cls in classes for member in vars(cls).values())
        methods = map(inspect.unwrap, filter(inspect.isfunction, (found, *members)))
        if not any(name in method.__code__.co_names for method in methods if inspect.isfunction(method)):
            functools.reduce(getattr, name.split("."), found)
    except (ImportError, AttributeError):
        return False
    return True
