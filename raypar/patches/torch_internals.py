"""torch's private modules and functions, for the rest of raypar. Importing this checks that they exist."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from raypar.patches.private_names import require_private_names
from raypar.util.attributes import replaced

require_private_names("torch")

# ruff: noqa: E402
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DisableTorchFunctionSubclass as DisableTorchFunctionSubclass
from torch._C import _distributed_c10d as c10d
from torch.nn.modules.module import _WrappedHook as WrappedHook
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseDataLoaderIter
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as MultiProcessingDataLoaderIter
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter as SingleProcessDataLoaderIter

__all__ = [
    "BaseDataLoaderIter",
    "MultiProcessingDataLoaderIter",
    "SingleProcessDataLoaderIter",
    "WrappedHook",
    "c10d",
    "pytree",
]

distributed: Any = torch.distributed.distributed_c10d  # Its private functions make groups, and `_world` lists them.
disable_dynamo = torch._disable_dynamo  # Unlike `torch.compiler.disable`, it does not import Dynamo.
flatten_dense_tensors: Any = torch._utils._flatten_dense_tensors
unflatten_dense_tensors: Any = torch._utils._unflatten_dense_tensors
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
begin_profiler_event = torch.autograd._record_function_with_args_enter
end_profiler_event = torch.autograd._record_function_with_args_exit
enable_profiler_events = torch.autograd._enable_record_function


def compile_package(program: Any, path: str, options: dict[str, Any]) -> None:
    """Compile an exported program with AOTInductor, into an archive that has a shared library."""
    require_private_names("torch with its compiler")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def load_library(path: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """Return the function in such a library. torch's own loader unpacks the archive each time, and is slower to call."""
    compiled: Any = torch._C._aoti
    return compiled.AOTIModelContainerRunnerCpu(path, 1).run  # type: ignore[no-any-return]


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def chosen_default_device() -> torch.device | None:
    """The device that `torch.set_default_device` has set, if it has."""
    chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return chosen and chosen.device


def current_stream_handle(index: int) -> int:
    """The current CUDA stream of one GPU, without the cost of making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(index)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd on inside an operator's kernel. Under a dispatch mode, `torch.enable_grad` alone does not."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def side_effects_under_checkpointing() -> contextlib.AbstractContextManager[Any]:
    """A context in which `torch.compile` takes a checkpointed layer that sets attributes.

    transformers' layers and raypar's do, and put them back before they end.
    """
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    require_private_names("torch compiler")
    patch: Any = torch._dynamo.config.patch
    return patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)  # type: ignore[no-any-return]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor or of a scattered gradient, outside autograd; and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def dtensor_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    """Make a DTensor that is spread as `like` is. `DTensor.from_local` would move an offloaded tensor to the GPU."""
    spec = like._spec
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    made: torch.Tensor = type(like)(local, type(spec)(spec.mesh, spec.placements, meta), requires_grad=False)
    return made


def local_offsets(tensor: Any) -> tuple[int, ...]:
    """Where a DTensor's local tensor starts in the whole."""
    require_private_names("torch DTensor")
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def checkpoint_classes() -> tuple[Any, ...]:
    """The private things that a distributed checkpoint's metadata names. The first says where a chunk is stored."""
    require_private_names("torch checkpoints")
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

    return _StorageInfo, _MEM_FORMAT_ENCODING, torch.serialization._get_layout


def fsdp_roots() -> list[Any]:
    """The outermost FSDP2 modules of this process that have run."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    require_private_names("torch FSDP2")
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    return [module for module in modules if hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._is_root]


_first_meshes: dict[Any, Any] = {}


def mesh_of(tensor: Any) -> Any:
    """Return one object for all equal meshes. Which of them a DTensor has depends on what torch's caches have seen."""
    return _first_meshes.setdefault(tensor.device_mesh, tensor.device_mesh)


def clear_mesh_caches() -> None:
    """Make DTensor and Dynamo forget meshes and groups. They would find destroyed ones again by their ranks."""
    _first_meshes.clear()
    if "torch.distributed.tensor" in sys.modules:
        require_private_names("torch DTensor")
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def hide_from_dynamo(*classes: type) -> None:
    """Keep Dynamo from compiling these classes' methods, which C++ such as DDP's reducer calls under torch.compile."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for cls in classes:
        for method in filter(inspect.isfunction, vars(cls).values()):
            frames.set_code_exec_strategy(method.__code__, skip)


def calls_going_to(
    module: torch.nn.Module, function: Callable[..., Any] | None
) -> contextlib.AbstractContextManager[None]:
    """In this block, calling the module calls `function`, and none of its hooks. With None it is called as usual."""
    return replaced(module, "_compiled_call_impl", function)
