"""LoRA on a sharded model, through PEFT itself.

PEFT is shown whole layers that take no memory, and makes whole adapters for them. Of a linear layer's two matrices, the
one on its sharded side is then cut in the same way. An embedding's and the experts' adapters stay whole.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from raypar import patches
from raypar.errors import UsageError
from raypar.nn.checks.replicas import make_equal
from raypar.nn.collectives import host, mappings
from raypar.nn.layers.linear import ColumnLinear, RowLinear, VocabEmbedding
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.layers.stacked_experts import StackedExperts
from raypar.nn.layers.summed_gradients import has_gradients_summed, with_gradients_summed
from raypar.nn.models import fsdp
from raypar.nn.models.placeholders import RemoteModule
from raypar.nn.models.whole_copy import KNOWN_LAYERS
from raypar.nn.shards import parts
from raypar.nn.shards.info import info_of, rank_of, shards_of
from raypar.nn.shards.inventory import is_fsdp
from raypar.patches.private_names import require_private_names
from raypar.rank.context import Rank
from raypar.rows.columns import is_a

# These read a whole weight, or change what a layer computes.
_UNSUPPORTED = ("use_dora", "trainable_token_indices", "layer_replication", "ensure_weight_tying")


def is_peft(model: Any) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def without_peft(model: Any) -> Any:
    """transformers' model, with the adapters in its layers."""
    if is_peft(model):
        _require_known_peft()
    if is_peft(model) and model.active_peft_config.is_prompt_learning:
        raise UsageError("raypar runs PEFT's LoRA, but not its learnt prompts or prefixes.")
    return model.get_base_model() if is_peft(model) else model


def call_with_hooks(tuner: Any, model: nn.Module) -> None:
    """Have PEFT call the model inside it. By itself it calls `forward`, which skips the hooks that FSDP works by."""
    vars(tuner)["forward"] = model.__call__


@functools.cache
def admit_peft() -> None:
    """Patch PEFT, as soon as the program imports it, so that its LoRA works on sharded models."""
    patches.wrap("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _on_whole_layers)
    patches.wrap("peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge", _renaming_tied)
    patches.wrap("peft.utils.hotswap:hotswap_adapter_from_state_dict", _swapping_own_parts)
    patches.wrap("peft.tuners.lora.layer:ParamWrapper.get_delta_factors", _own_factors)
    patches.wrap("peft.tuners.lora.layer:ParamWrapper.get_delta_weight", _own_delta)
    patches.wrap("peft.tuners.lora.layer:Embedding.get_delta_weight", _own_delta)


def _require_known_peft() -> None:
    """Raise if this version of PEFT lacks a name that raypar reads or replaces. Importing it only warns of that."""
    require_private_names("peft")
    patches.require_applied()


def _on_whole_layers(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap PEFT's injection: show it whole layers, and then shard the adapters that it has made."""

    def inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        inject = functools.partial(original, tuner, model, adapter_name, *args, **kwargs)
        if is_fsdp(model):
            _require_no_sharded_experts(tuner.peft_config[adapter_name], model)
            fsdp.reshard(model)
            call_with_hooks(tuner, model)
        known = set(model.parameters())

        def start_alike() -> None:
            if is_fsdp(model):
                fsdp.make_whole(model, known, rank_of(model))
            added = nn.ParameterList(parameter for parameter in model.parameters() if parameter not in known)
            make_equal(added, rank_of(model), "tp", "cp", "dp")

        if not parts.axes_of(model) & {"tp", "pp", "ep", "etp"}:
            inject()
            return start_alike() if info_of(model).stages else None
        _require_known_peft()
        _require_plain_lora(config := tuner.peft_config[adapter_name], model)
        with _as_whole(model), _without_other_stages(tuner, model):
            _inject_into_stage(inject, config, model)
        start_alike()
        for layer in list(model.modules()):
            if "base_layer" in layer._modules and adapter_name in getattr(layer, "lora_A", ()):
                _shard_adapter(layer, adapter_name)
        _rename_tied(model)

    return inject_adapter


@contextlib.contextmanager
def _as_whole(model: nn.Module) -> Iterator[None]:
    """In this block sharded layers look whole."""
    layers = {
        _stand_in(layer): (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, KNOWN_LAYERS) and ".lora_" not in path
    }
    try:
        for stand_in, (path, _) in layers.items():
            model.set_submodule(path, stand_in)
        yield
    finally:
        for path, stand_in in [module for module in model.named_modules() if module[1] in layers]:
            model.set_submodule(path, layer := layers[stand_in][1])
            for name, parameter in layer.named_parameters():
                parameter.requires_grad_(stand_in.get_parameter(name).requires_grad)


@contextlib.contextmanager
def _without_other_stages(tuner: Any, model: nn.Module) -> Iterator[None]:
    """In this block PEFT takes no placeholder for a target."""
    absent = {path for path, module in model.named_modules() if isinstance(module, RemoteModule)}
    is_target = tuner._check_target_module_exists
    tuner._check_target_module_exists = lambda config, path: path not in absent and is_target(config, path)
    try:
        yield
    finally:
        del tuner._check_target_module_exists


def _stand_in(layer: Any) -> nn.Module:
    """Make the whole layer that a sharded one stands for, with weights that take no memory."""
    made: nn.Module
    with torch.device("meta"):
        if isinstance(layer, StackedExperts):
            made = copy.deepcopy(layer._weightless)
        elif isinstance(layer, VocabEmbedding):
            made = nn.Embedding(layer.num_embeddings, layer.embedding_dim)
        else:
            kind: Any = sys.modules["transformers.pytorch_utils"].Conv1D if layer._transposed else nn.Linear
            made = kind(*reversed(shards_of(layer)["weight"].shape))
    for name, own in layer._parameters.items():
        if shard := shards_of(layer).get(name):
            zero = torch.zeros((), dtype=own.dtype, device=own.device)
            own = nn.Parameter(zero.expand(shard.shape), own.requires_grad)
        made.register_parameter(name, own)
    return made


def _inject_into_stage(inject: Callable[[], None], config: Any, model: nn.Module) -> None:
    """Inject an adapter, on a rank that may hold only one stage.

    PEFT fails if it finds no target. A pipeline stage may have none, so long as another has.
    """
    if "pp" not in parts.axes_of(model):
        return inject()
    tuners = sys.modules["peft.tuners.tuners_utils"]
    try:
        with _in_turn(rank_of(model)):
            inject()
    except tuners.NoMatchingPeftModuleError:
        if not any(host.all_sizes(0, rank_of(model), "pp")):
            raise
        targets = config.target_modules, config.target_parameters
        try:
            config.target_modules, config.target_parameters = tuners.DUMMY_TARGET_MODULES, None
            inject()  # This freezes the stage's weights.
        finally:
            config.target_modules, config.target_parameters = targets
    else:
        host.all_sizes(1, rank_of(model), "pp")


@contextlib.contextmanager
def _in_turn(me: Rank) -> Iterator[None]:
    """Have the stages run this block one after another, each drawing on from the last, as one process would.

    From one seed, they would all start their adapters alike.
    """

    def follow(stages: range) -> None:
        for stage in stages:
            dist.broadcast(state := torch.get_rng_state(), group=me.host_group("pp"), group_src=stage)
            torch.set_rng_state(state)

    follow(range(me.coords.pp))
    try:
        yield
    finally:
        follow(range(me.coords.pp, me.size("pp")))


def _require_plain_lora(config: Any, model: nn.Module) -> None:
    """Refuse the options of PEFT that would be wrong on shards."""
    if config.peft_type != "LORA":
        raise UsageError(f"Of PEFT's methods, only LoRA runs on a sharded model, and not {config.peft_type.value}.")
    wrong = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        wrong.append(f"init_lora_weights={config.init_lora_weights!r}")
    if wrong:
        raise UsageError(f"LoRA on a sharded model cannot have {wrong[0]}. Leave it out, or use a layout of dp alone.")
    stages = info_of(model).stages
    tied = {name for first in stages.tied for name in stages.names[first]} if stages else set()
    for path, module in model.named_modules():
        is_copied = any(path.endswith(suffix) for suffix in config.modules_to_save or ())
        if is_copied and (parts.axes_of(module) & {"tp"} or f"{path}.weight" in tied):
            raise UsageError(
                f"{path} is sharded or tied, so it cannot be in modules_to_save. Put it in target_modules."
            )
        is_target = any(f".{path}.weight".endswith(f".{target}") for target in config.target_parameters or ())
        if is_target and isinstance(module, ShardedLayer):
            raise UsageError(f"{path} is a sharded layer. Put it in target_modules, and not in target_parameters.")


def _require_no_sharded_experts(config: Any, model: nn.Module) -> None:
    """Refuse an adapter that would read the weights of experts before FSDP has gathered them."""
    endings = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for path, module in model.named_modules():
        is_shared_out = info_of(module).holds_experts and is_fsdp(module)
        if is_shared_out and any(f".{path}.{name}".endswith(endings) for name in module._parameters):
            raise UsageError(
                f"{path} is fully sharded already, so its weights cannot take an adapter. Load the model without "
                "fully_shard, add the adapter, and then call raypar.nn.fully_shard."
            )


def _shard_adapter(layer: Any, name: str) -> None:
    """Cut the adapter's matrix on the layer's sharded side, in the same way as the layer."""
    base = layer.base_layer
    if has_gradients_summed(base):
        with_gradients_summed(layer.lora_A[name], rank_of(base))
        with_gradients_summed(layer.lora_B[name], rank_of(base))
    if not isinstance(base, ShardedLayer):
        return
    if name in layer.lora_variant:
        raise UsageError(f"Only plain LoRA runs on a sharded model, not {type(layer.lora_variant[name]).__name__}.")
    if isinstance(base, RowLinear):
        layer.lora_A[name] = base._alike(layer.lora_A[name])
    elif isinstance(base, ColumnLinear):
        layer.lora_B[name] = base._alike(layer.lora_B[name])
    if base.sequence_parallel:  # The whole matrix then serves this rank's tokens, or this rank's features, alone.
        with_gradients_summed((layer.lora_B if isinstance(base, RowLinear) else layer.lora_A)[name], rank_of(base))
    if base.rng is not None and isinstance(dropout := layer.lora_dropout[name], nn.Dropout):
        # As a method, so that torch.compile takes all layers for alike. The base layer does not become a child.
        vars(dropout).update(_base_layer=base, forward=MethodType(_dropout, dropout))


def _dropout(dropout: Any, input: Tensor) -> Tensor:
    """Have an adapter's dropout draw as the base layer's input needs, though that layer has run already."""
    base = dropout._base_layer
    if base.rng is not None:
        base.rng.enter_sharded() if isinstance(base, RowLinear) else base.rng.leave_sharded()
        if isinstance(base, RowLinear) and not base.rng.seeds_anew:
            # Every rank draws for all the features, and keeps its own, so their generators stay in step.
            shard = shards_of(base)["weight"]
            start, stop = shard.spans[shard.index][0]
            whole = functional.pad(input, (start, shard.shape[shard.dim] - stop))
            return nn.Dropout.forward(dropout, whole)[..., start:stop]
    return nn.Dropout.forward(dropout, input)


def _own_factors(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the factors of this rank's part of an adapter's change to stacked experts' weights."""

    def get_delta_factors(wrapper: Any, adapter_name: str) -> Any:
        left, right, scaling = original(wrapper, adapter_name)
        if shard := shards_of(base := wrapper.get_base_layer()).get(wrapper.parameter_name):
            left, right = (mappings.copy_to_tp_region(factor, rank_of(base).group("tp")) for factor in (left, right))
            left = shard.part_of(left) if shard.dim == 1 else left[slice(*shard.experts)]  # type: ignore[misc]
            right = shard.part_of(right) if shard.dim == 2 else right[slice(*shard.experts)]  # type: ignore[misc]
        return left, right, scaling

    return get_delta_factors


def _own_delta(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a method that returns an adapter's change to a weight, so that it returns this rank's part."""

    def get_delta_weight(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
        delta = original(wrapper, *args, **kwargs)
        shard = shards_of(base := wrapper.get_base_layer()).get(getattr(wrapper, "parameter_name", "weight"))
        return shard.part_of(mappings.copy_to_tp_region(delta, rank_of(base).group("tp"))) if shard else delta

    return get_delta_weight


def _swapping_own_parts(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap PEFT's hot swap, so that it is given only this rank's parts of the new adapter."""

    def hotswap(model: nn.Module, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
        modules = dict(model.named_modules())
        absent = tuple(f"{path}." for path, module in modules.items() if isinstance(module, RemoteModule))
        own = {}
        for key, whole in state_dict.items():
            path, _, name = key.rpartition(".")
            if shard := path in modules and shards_of(modules[path]).get(name):
                if whole.shape[1 - shard.dim] > shard.shape[1 - shard.dim]:
                    raise UsageError(f"{key} is of a higher LoRA rank than the adapter's. Use load_adapter.")
                whole = shard.part_of(whole)
            if not key.startswith(absent):
                own[key] = whole
        original(model, own, *args, **kwargs)

    return hotswap


def _renaming_tied(original: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    def unload(*args: Any, **kwargs: Any) -> nn.Module:
        _rename_tied(model := original(*args, **kwargs))
        return model

    return unload


def _rename_tied(model: nn.Module) -> None:
    """Bring the names of tied weights up to date on all stages.

    An adapter moves a layer's weight to `base_layer`. All the stages that hold that weight must call it so.
    """
    stages = info_of(model).stages
    if stages is None or not stages.names:
        return
    here = {name.replace(".base_layer.", "."): name for name, _ in model.named_parameters(remove_duplicate=False)}
    own = {name: here[plain] for name in stages.names if (plain := name.replace(".base_layer.", ".")) in here}
    stages.rename(mappings.merged(own, stages.me.host_group("pp")))
