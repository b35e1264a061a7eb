"""Other libraries' tools take a part of a model for the whole, and would be wrong with no error. Here they refuse it."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypar.errors import UsageError
from raypar.importing import when_imported
from raypar.nn.core import parts
from raypar.nn.core.inventory import rank_of


class Tool(NamedTuple):
    title: str
    module: str
    function: str
    remedy: str
    argument: str | None = None  # That which must not hold a part; with None, the result.


_CLIP = "Use raypar.nn.clip_grad_norm(model, max_norm), on every rank."
_EXPORT = "Call raypar.nn.export(path, model) on every rank."
_DCP = "torch.distributed.checkpoint"
TOOLS = (
    Tool("torch's clip_grad_norm_", "torch.nn.utils.clip_grad", "_get_total_norm", _CLIP, "tensors"),
    Tool("torch's get_total_norm", "torch.nn.utils", "get_total_norm", _CLIP, "tensors"),
    Tool(_DCP, f"{_DCP}.state_dict_saver", "_stateful_to_state_dict", "Use raypar.nn.save."),
    Tool(_DCP, f"{_DCP}.state_dict_loader", "_load_state_dict", "Use raypar.nn.load.", "state_dict"),
    Tool("save_pretrained", "transformers.modeling_utils", "PreTrainedModel.save_pretrained", _EXPORT, "self"),
    Tool("save_pretrained", "peft.peft_model", "PeftModel.save_pretrained", _EXPORT, "self"),
    Tool(
        "resize_token_embeddings",
        "transformers.modeling_utils",
        "PreTrainedModel.resize_token_embeddings",
        "Resize the whole model in one process, save it, and load that with raypar.nn.from_pretrained.",
        "self",
    ),
)
# Optimizers that take a norm, a factor or a projection of a whole matrix; and those that take one of the whole model.
_BY_MATRIX = re.compile(r"(?i)muon|adafactor|lamb|lars|shampoo|soap|novograd|galore|apollo|came$|adam_?mini")
_BY_MODEL = re.compile(r"(?i)lbfgs|prodigy|dadapt")
_stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def protect(module: nn.Module, axis: str) -> None:
    """From now on the tools refuse this module's parameters, of which other ranks along `axis` hold the rest."""
    parts.register(module, axis)
    _install()


def wrap(module: str, function: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace a function or method of another library by `wrapper(original)`, once its module is imported."""

    def patch(loaded: ModuleType) -> None:
        *path, name = function.split(".")
        owner = functools.reduce(getattr, path, loaded)
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(wrapper(original)))

    when_imported(module, patch)


@functools.cache
def _install() -> None:
    for tool in TOOLS:
        wrap(tool.module, tool.function, functools.partial(_refusing, tool))
    wrap("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", _checking_ddp)
    wrap("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam.__init__", _checking_fsdp)
    register_optimizer_step_pre_hook(_before_step)


def _refusing(tool: Tool, original: Callable[..., Any]) -> Callable[..., Any]:
    def require_whole(value: Any) -> None:
        if axes := parts.axes_of(value):
            raise UsageError(
                f"{tool.title} would take this rank's part of a model that is cut over {' and '.join(sorted(axes))} "
                f"for the whole. {tool.remedy}"
            )

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if tool.argument is None:
            require_whole(result := original(*args, **kwargs))
            return result
        bound = inspect.signature(original).bind(*args, **kwargs)
        if inspect.isgenerator(bound.arguments[tool.argument]):
            bound.arguments[tool.argument] = list(bound.arguments[tool.argument])
        given = bound.arguments[tool.argument]
        require_whole(dict(given) if isinstance(given, Mapping) else given)
        return original(*bound.args, **bound.kwargs)

    return guarded


def _checking_ddp(original: Callable[..., None]) -> Callable[..., None]:
    def start(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if axes := parts.axes_of(given["module"]):
            mesh = given.get("device_mesh")
            group = given.get("process_group") or dist.group.WORLD
            ranks = dist.get_process_group_ranks(group) if mesh is None else mesh.mesh.flatten().tolist()
            _require_replicas("DDP", ranks, axes, given["module"], 'process_group=raypar.current().group("dp")')
        original(*args, **kwargs)

    return start


def _checking_fsdp(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: Any, param: Tensor, module_info: Any, mesh_info: Any, *args: Any, **kwargs: Any) -> None:
        if axes := parts.axes_of(param):
            ranks = mesh_info.mesh.mesh.flatten().tolist()
            _require_replicas("FSDP", ranks, axes, module_info.module, 'mesh=raypar.current().mesh["dp"]')
        original(self, param, module_info, mesh_info, *args, **kwargs)

    return start


def _require_replicas(title: str, ranks: list[int], axes: set[str], module: nn.Module, remedy: str) -> None:
    layout = rank_of(module)._geometry
    for axis in sorted(axes | {"ep"} if "etp" in axes else axes):
        if len({getattr(layout.coords(rank), axis) for rank in ranks}) > 1:
            advice = "Use raypar.nn.reduce_gradients." if axis in ("ep", "etp") else f"Pass {remedy}."
            raise UsageError(f"{title} would take ranks that hold different parts, over {axis}, for replicas. {advice}")


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _stepped:
        return
    name = type(optimizer).__name__
    if _BY_MODEL.search(name) or _BY_MATRIX.search(name):
        axes = parts.axes_of([group["params"] for group in optimizer.param_groups])
        if "tp" in axes or "etp" in axes or (axes and _BY_MODEL.search(name)):
            raise UsageError(
                f"{name} is not elementwise, so its step on a part of a model is not one process's. "
                "Use an optimizer such as AdamW or SGD, or a layout of dp alone."
            )
    _stepped.add(optimizer)
