"""Other libraries' tools take a part of a model for the whole. Here they are made to refuse it, or to allow for it."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypar import patches
from raypar.errors import UsageError
from raypar.nn.checks.elementwise import BY_MODEL, is_wrong_on_shards
from raypar.nn.checks.replicas import require_distinct
from raypar.nn.shards import parts
from raypar.nn.shards.info import rank_of
from raypar.patches.torch_internals import pytree
from raypar.rank.context import Rank
from raypar.rank.partial_tensor import SAVE_REMEDY, without_parts
from raypar.rank.torn import part_of_nn_optimizer


class GuardedTool(NamedTuple):
    """A function of another library that must not be given a part of a model, or return one."""

    title: str
    target: str  # As in `raypar/patches/table.py`.
    remedy: str
    argument: str | None = None  # The argument that must not hold a part; with None, the result must not.


_CLIP = "Use raypar.nn.clip_grad_norm(model, max_norm), on every rank."
_EXPORT = "Call raypar.nn.export(path, model) on every rank."
_DP_GROUP = 'process_group=raypar.current().group("dp")'
_RESIZE = "Resize the whole model in one process, save it, and load that with raypar.nn.from_pretrained."
_DCP = "torch.distributed.checkpoint"
TOOLS = (
    GuardedTool(
        "torch's clip_grad_norm_ or get_total_norm", "torch.nn.utils.clip_grad:_get_total_norm", _CLIP, "tensors"
    ),
    GuardedTool(_DCP, "torch.distributed.checkpoint.state_dict_saver:_stateful_to_state_dict", "Use raypar.nn.save."),
    GuardedTool(
        _DCP, "torch.distributed.checkpoint.state_dict_loader:_load_state_dict", "Use raypar.nn.load.", "state_dict"
    ),
    GuardedTool("save_pretrained", "transformers.modeling_utils:PreTrainedModel.save_pretrained", _EXPORT, "self"),
    GuardedTool("save_pretrained", "peft.peft_model:PeftModel.save_pretrained", _EXPORT, "self"),
    GuardedTool(
        "resize_token_embeddings",
        "transformers.modeling_utils:PreTrainedModel.resize_token_embeddings",
        _RESIZE,
        "self",
    ),
)
_OWN_WRITERS = (
    "raypar.nn.collectives",
    "raypar.nn.weights",
    "safetensors",
    "torch",
)  # The last two call these from within.
_stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_scaled: weakref.WeakKeyDictionary[torch.optim.Optimizer, Rank | None] = weakref.WeakKeyDictionary()


def protect(module: nn.Module, axis: str) -> None:
    """From now on the tools refuse this module's parameters, of which other ranks along `axis` hold the rest."""
    parts.register(module, axis)
    _install()


def protect_state(optimizer: torch.optim.Optimizer, axis: str) -> None:
    """The same for an optimizer's state."""
    parts.register_state(optimizer, {axis})
    _install()


@functools.cache
def _install() -> None:
    for tool in TOOLS:
        patches.wrap(tool.target, partial(_refusing, tool))
    patches.wrap("torch.serialization:save", partial(_refusing_to_save, "torch.save"))
    patches.wrap("safetensors.torch:save", partial(_refusing_to_save, "safetensors.save"))
    patches.wrap("safetensors.torch:save_file", partial(_refusing_to_save, "safetensors.save_file"))
    patches.wrap("torch.optim.optimizer:Optimizer.state_dict", _marking_state)
    patches.wrap("torch.optim.optimizer:Optimizer.load_state_dict", _unmarking_state)
    patches.wrap("torch.nn.parallel.distributed:DistributedDataParallel.__init__", _checking_ddp)
    patches.wrap("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.__init__", _checking_fsdp)
    patches.wrap("torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer.__init__", _checking_zero)
    patches.wrap("torch.distributed.checkpoint.state_dict:_verify_options", _refusing_full_state)
    patches.wrap("torch.amp.grad_scaler:GradScaler._unscale_grads_", _sharing_overflows)
    patches.wrap("transformers.trainer:Trainer.create_accelerator_and_postprocess", _checking_trainer)
    patches.wrap("lightning.pytorch.trainer.call:_call_configure_model", _checking_lightning)
    register_optimizer_step_pre_hook(_before_step)


def _refusing(tool: GuardedTool, original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if tool.argument is None:
            _require_whole(tool.title, tool.remedy, result := original(*args, **kwargs))
            return result
        bound = inspect.signature(original).bind(*args, **kwargs)
        if inspect.isgenerator(bound.arguments[tool.argument]):
            bound.arguments[tool.argument] = list(bound.arguments[tool.argument])
        given = bound.arguments[tool.argument]
        _require_whole(tool.title, tool.remedy, dict(given) if isinstance(given, Mapping) else given)
        return original(*bound.args, **bound.kwargs)

    return guarded


def _refusing_to_save(title: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that writes tensors to a file, so that it refuses parts before it opens the file and empties an
    earlier one.
    """
    name = next(iter(inspect.signature(original).parameters))

    def save(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves(args[0] if args else kwargs.get(name))
        if sys._getframe(2).f_globals.get("__package__", "") not in _OWN_WRITERS:
            plain = [leaf for leaf in leaves if type(leaf) is Tensor]
            others = [leaf for leaf in leaves if type(leaf) is not Tensor]
            _require_whole(title, SAVE_REMEDY, [*others, *parts.originals_of(plain)])
        return original(*args, **kwargs)

    return save


def _marking_state(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda optimizer: parts.marked_state(optimizer, original(optimizer))


def _unmarking_state(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda optimizer, state_dict: original(optimizer, without_parts(state_dict))


def _require_whole(title: str, remedy: str, value: Any) -> None:
    """Raise if anything in `value` is a part of a model."""
    if axes := parts.axes_of(value):
        raise UsageError(
            f"{title} would take this rank's part of a model that is cut over {' and '.join(sorted(axes))} "
            f"for the whole. {remedy}"
        )


def _refusing_full_state(original: Callable[..., Any]) -> Callable[..., Any]:
    def verify(model: nn.Module, *args: Any, options: Any = None, **kwargs: Any) -> Any:
        if options is not None and options.full_state_dict:
            _require_whole("full_state_dict=True", "Use raypar.nn.export, or nn.save and nn.load.", model)
        return original(model, *args, options=options, **kwargs)

    return verify


def _checking_ddp(original: Callable[..., None]) -> Callable[..., None]:
    def start(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if cut := parts.modules_of(given["module"]):
            mesh = given.get("device_mesh")
            group = given.get("process_group") or dist.group.WORLD
            ranks = dist.get_process_group_ranks(group) if mesh is None else mesh.mesh.flatten().tolist()
            _require_replicas("DDP", ranks, cut, _DP_GROUP)
        original(*args, **kwargs)

    return start


def _checking_fsdp(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: Any, param: Tensor, module_info: Any, mesh_info: Any, *args: Any, **kwargs: Any) -> None:
        if cut := parts.modules_of(param):
            _require_replicas("FSDP", mesh_info.mesh.mesh.flatten().tolist(), cut, 'mesh=raypar.current().mesh["dp"]')
        original(self, param, module_info, mesh_info, *args, **kwargs)

    return start


def _checking_zero(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if cut := parts.modules_of(self.param_groups):
            _require_replicas(type(self).__name__, dist.get_process_group_ranks(self.process_group), cut, _DP_GROUP)

    return start


def _checking_trainer(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: Any) -> None:
        if not getattr(self, "takes_sharded_models", False):
            name, module = type(self).__name__, type(self).__module__
            remedy = f"Use class Sharded(raypar.integrations.transformers.TrainerMixin, {name})."
            if module == "transformers.trainer" or (module.startswith("trl.") and name in ("SFTTrainer", "DPOTrainer")):
                remedy = f"Use raypar.integrations.{module.partition('.')[0]}.{name}."
            _require_whole(f"This {name}", remedy, self.model)
        original(self)

    return start


def _checking_lightning(original: Callable[..., None]) -> Callable[..., None]:
    def configure(trainer: Any) -> None:
        original(trainer)
        if not getattr(trainer.strategy, "takes_sharded_models", False):
            remedy = "Pass strategy=raypar.integrations.lightning.Strategy()."
            _require_whole(f"Lightning's {type(trainer.strategy).__name__}", remedy, trainer.lightning_module)

    return configure


def _require_replicas(title: str, ranks: list[int], cut: Mapping[nn.Module, str], remedy: str) -> None:
    """Raise unless all these ranks hold the same part of the model, as a data-parallel wrapper assumes."""
    layout = rank_of(next(iter(cut))).layout
    axes = set(cut.values())
    for axis in sorted(axes | {"ep"} if "etp" in axes else axes):
        if len({getattr(layout.coords(rank), axis) for rank in ranks}) > 1:
            advice = "Use raypar.nn.reduce_gradients." if axis in ("ep", "etp") else f"Pass {remedy}."
            raise UsageError(f"{title} would take ranks that hold different parts, over {axis}, for replicas. {advice}")


def _sharing_overflows(original: Callable[..., Any]) -> Callable[..., Any]:
    """An overflow in any part of a model makes all its ranks skip the step, and lower their scale."""

    def unscale(self: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        by_device = original(self, optimizer, *args, **kwargs)
        if optimizer not in _scaled:
            _scaled[optimizer] = next(map(rank_of, parts.modules_of(optimizer.param_groups)), None)
        if (me := _scaled[optimizer]) is not None:
            for found in by_device.values():
                for axis in ("tp", "pp", "ep", "etp"):
                    if me.size(axis) > 1:
                        dist.all_reduce(found, dist.ReduceOp.MAX, me.group(axis))
        return by_device

    return unscale


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """At an optimizer's first step on parts, check that it is elementwise, and note that its state is a part too."""
    if torch.compiler.is_compiling() or optimizer in _stepped:
        return
    patches.require_applied()
    name = type(optimizer).__name__
    if cut := parts.modules_of(optimizer.param_groups):
        is_sharded = not {"tp", "etp"}.isdisjoint(cut.values())
        if BY_MODEL.search(name) or (is_sharded and is_wrong_on_shards(optimizer, rank_of(next(iter(cut))))):
            raise UsageError(
                f"{name} is not elementwise, so its step on a part of a model is not one process's. "
                "Use an optimizer such as AdamW or SGD, or a layout of dp alone."
            )
        if "tp" in cut.values() and part_of_nn_optimizer(optimizer) != "inner":
            require_distinct(cut, rank_of(next(iter(cut))))
        parts.register_state(optimizer, set(cut.values()))
    _stepped.add(optimizer)
