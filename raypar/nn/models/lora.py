"""LoRA on a sharded model, through PEFT itself.

PEFT is shown whole linear layers that take no memory, and makes whole adapters for them. Of an adapter's two matrices,
the one on the layer's sharded side is then cut in the same way, and the other is replicated.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from raypar.errors import UsageError
from raypar.nn.core import guards, host, parts
from raypar.nn.core.inventory import make_equal, rank_of
from raypar.nn.core.randomness import Dice
from raypar.nn.core.shards import shards_of
from raypar.nn.layers.linear import ColumnLinear, RowLinear, Sharded, VocabEmbedding
from raypar.rows.columns import is_a

# These read a whole weight, or change what a layer computes.
_UNSUPPORTED = ("use_dora", "target_parameters", "trainable_token_indices", "layer_replication", "ensure_weight_tying")


def is_peft(model: Any) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def without_peft(model: Any) -> Any:
    """transformers' model, with the adapters in its layers."""
    if is_peft(model) and model.active_peft_config.is_prompt_learning:
        raise UsageError("raypar runs PEFT's LoRA, but not its learnt prompts or prefixes.")
    return model.get_base_model() if is_peft(model) else model


@functools.cache
def admit_peft() -> None:
    guards.wrap("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", _on_whole_layers)
    guards.wrap("peft.tuners.lora.layer", "ParamWrapper.__init__", _refusing_sharded_experts)


def _refusing_sharded_experts(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: Any, base_layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        if shards_of(base_layer):
            raise UsageError("LoRA cannot adapt sharded experts. List other target_modules, such as q_proj and v_proj.")
        original(self, base_layer, *args, **kwargs)

    return start


def _on_whole_layers(original: Callable[..., None]) -> Callable[..., None]:
    def inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        if not parts.axes_of(model) & {"tp", "pp", "ep", "etp"}:
            return original(tuner, model, adapter_name, *args, **kwargs)
        _require_plain_lora(tuner.peft_config[adapter_name], model)
        me = rank_of(model)
        known = set(model.parameters())
        layers = {
            path: each
            for path, each in model.named_modules()
            if isinstance(each, ColumnLinear | RowLinear) and ".lora_" not in path
        }
        by_stand_in = {_stand_in(each): each for each in layers.values()}
        for path, stand_in in zip(layers, by_stand_in, strict=True):
            model.set_submodule(path, stand_in)
        try:
            inject = functools.partial(original, tuner, model, adapter_name, *args, **kwargs)
            _inject_into_stage(inject, tuner.peft_config[adapter_name], model)
        finally:
            _put_back(model, by_stand_in)
        make_equal(nn.ParameterList(each for each in model.parameters() if each not in known), me, "tp", "cp", "dp")
        for layer in list(model.modules()):
            if isinstance(getattr(layer, "base_layer", None), Sharded) and adapter_name in layer.lora_A:  # type: ignore[operator]
                _shard_adapter(layer, adapter_name)

    return inject_adapter


def _inject_into_stage(inject: Callable[[], None], config: Any, model: nn.Module) -> None:
    """PEFT fails if it finds no target. A pipeline stage may have none, so long as another has."""
    if "pp" not in parts.axes_of(model):
        return inject()
    tuners = sys.modules["peft.tuners.tuners_utils"]
    try:
        inject()
    except tuners.NoMatchingPeftModuleError:
        if not any(host.all_sizes(0, rank_of(model), "pp")):
            raise
        targets, config.target_modules = config.target_modules, tuners.DUMMY_TARGET_MODULES
        try:
            inject()  # This freezes the stage's weights.
        finally:
            config.target_modules = targets
    else:
        host.all_sizes(1, rank_of(model), "pp")


def _require_plain_lora(config: Any, model: nn.Module) -> None:
    if config.peft_type != "LORA":
        raise UsageError(f"Of PEFT's methods, only LoRA runs on a sharded model, and not {config.peft_type.value}.")
    wrong = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        wrong.append(f"init_lora_weights={config.init_lora_weights!r}")
    if wrong:
        raise UsageError(f"LoRA on a sharded model cannot have {wrong[0]}. Leave it out, or use a layout of dp alone.")
    stages = vars(model).get("_raypar_stages")
    tied = {name for first in stages.tied for name in stages.names[first]} if stages else set()
    targets = sys.modules["peft.tuners.tuners_utils"].check_target_module_exists
    for path, module in model.named_modules():
        is_copied = any(path.endswith(each) for each in config.modules_to_save or ())
        if is_copied and (parts.axes_of(module) & {"tp"} or f"{path}.weight" in tied):
            raise UsageError(f"{path} is sharded, so it cannot be in modules_to_save. Put it in target_modules.")
        if isinstance(module, VocabEmbedding) and config.target_modules and targets(config, path):
            raise UsageError(f"LoRA cannot adapt {path}, a sharded embedding. Leave it out of target_modules.")
        if f"{path}.weight" in tied and config.target_modules and targets(config, path):
            raise UsageError(f"{path} is tied to a weight of another pipeline stage. Leave it out of target_modules.")


def _stand_in(layer: ColumnLinear | RowLinear) -> nn.Module:
    whole: Any = sys.modules["transformers.pytorch_utils"].Conv1D if layer._transposed else nn.Linear
    shape = shards_of(layer)["weight"].shape
    with torch.device("meta"):
        made: nn.Module = whole(*reversed(shape))
    made.weight = nn.Parameter(layer.weight.new_zeros(()).expand(shape), layer.weight.requires_grad)
    made.register_parameter("bias", layer.bias)
    return made


def _put_back(model: nn.Module, by_stand_in: dict[nn.Module, ColumnLinear | RowLinear]) -> None:
    for path, module in list(model.named_modules()):
        if (layer := by_stand_in.get(module)) is not None:
            layer.weight.requires_grad_(bool(module.weight.requires_grad))
            model.set_submodule(path, layer)


def _shard_adapter(layer: Any, name: str) -> None:
    base = layer.base_layer
    if name in layer.lora_variant:
        raise UsageError(f"Only plain LoRA runs on a sharded model, not {type(layer.lora_variant[name]).__name__}.")
    if isinstance(base, RowLinear):
        layer.lora_A[name] = base._alike(layer.lora_A[name])
    else:
        layer.lora_B[name] = base._alike(layer.lora_B[name])
        if isinstance(layer.lora_dropout[name], nn.Dropout):  # Its input is replicated, so its mask must be.
            Dice(base._raypar_rank).govern(layer.lora_dropout[name])
