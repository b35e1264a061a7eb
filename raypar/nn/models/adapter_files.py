"""A PEFT model's adapter, under the names that it has in PEFT's files."""

from __future__ import annotations

import copy
import re
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raypar.errors import CheckpointError, UsageError
from raypar.nn.collectives import mappings
from raypar.nn.models.conversion import kept_name
from raypar.nn.models.tensor_files import TensorFiles
from raypar.nn.shards import parts
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import LocalShard, inventory, is_dtensor, slots_by_tensor
from raypar.patches import torch_internals
from raypar.patches.torch_internals import local_part
from raypar.rank import torn

WEIGHTS = "adapter_model.safetensors"
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.")


def own(model: Any, with_embeddings: bool = True) -> dict[str, LocalShard]:
    """This rank's part of the active adapter. As PEFT does, it adds the weights of embeddings that have an adapter."""
    import peft

    held = _by_key(model)
    is_cut = bool(parts.axes_of(model))
    # PEFT would gather a DTensor, so it is shown this rank's share.
    shown = {shard.tensor: local_part(shard.tensor) for shard in held.values() if is_dtensor(shard.tensor)}
    state = {key: shown.get(tensor, tensor) for key, tensor in model.state_dict(keep_vars=True).items()}
    how = "auto" if with_embeddings and not is_cut else False
    named = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=how)
    by_tensor = {id(shown.get(shard.tensor, shard.tensor)): shard for shard in held.values()}
    found = {key: by_tensor[id(tensor)] for key, tensor in named.items()}
    if with_embeddings and is_cut:  # PEFT knows neither sharded layers, nor those of other stages.
        found |= {key: shard for key, shard in held.items() if _EMBEDDING.search(key)}
    return found


@torch.no_grad()
def merged(model: Any) -> dict[str, LocalShard]:
    """This rank's part of the base model, with the adapter added to copies of its weights."""
    base = model.get_base_model()
    config = model.active_peft_config
    if config.peft_type != "LORA" or config.use_dora or config.lora_bias:
        raise UsageError("merge=True takes only plain LoRA. Export the adapter, and merge it with PEFT in one process.")
    found = {}
    for key, held in inventory(base).items():
        if ".lora_" in key or ".original_module." in key:
            continue
        if len(held.names) > 1 and any(".base_layer." in name for name in held.names):
            raise UsageError(f"{key} is a tied weight with an adapter, so they cannot be merged. Export the adapter.")
        for delta in _deltas(base, key):
            held = held._replace(tensor=nn.Parameter(_added(held.tensor, delta), False))
        key = kept_name(base, held.names).replace(".base_layer", "")
        found[key.replace(f".modules_to_save.{model.active_adapter}.", ".")] = held
    return found


def config_of(model: Any) -> Any:
    """Return the active adapter's config, to be saved. Call it on every rank."""
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    if "pp" not in parts.axes_of(model):
        return config
    # PEFT may have worked its targets out from this stage's layers alone.
    layers = model.get_base_model().named_modules()
    adapted = [
        path
        for path, layer in layers
        if model.active_adapter in getattr(layer, "r", ()) and not hasattr(layer, "parameter_name")
    ]
    fields = (
        config.target_modules,
        adapted,
        list(config.target_parameters or ()),
        config.rank_pattern,
        config.alpha_pattern,
    )
    targets, paths, parameters, ranks, alphas = zip(
        *mappings.all_objects(fields, rank_of(model).host_group("pp")), strict=True
    )
    if any(target != config.target_modules for target in targets):
        config.target_modules = set().union(*paths)
    config.target_parameters = sorted(set().union(*parameters)) or None
    config.rank_pattern, config.alpha_pattern = dict(ChainMap(*ranks)), dict(ChainMap(*alphas))
    return config


def load(folder: Path, model: Any) -> None:
    """Read an adapter that PEFT or `export` wrote into a sharded model."""
    files = TensorFiles([str(folder / WEIGHTS)])
    held = own(model, with_embeddings=False) | {
        key: shard for key, shard in _by_key(model).items() if key in files.homes
    }
    shapes = {key: shard.shape for key, shard in held.items()}
    wanted = {
        key: shape
        for rank_shapes in mappings.all_objects(shapes, rank_of(model).group())
        for key, shape in rank_shapes.items()
    }
    stored = {key: files.shape(key) for key in files.homes}
    if wrong := sorted(key for key in wanted | stored if wanted.get(key) != stored.get(key)):
        raise CheckpointError(
            f"The adapter in {folder} does not fit this model's, at {wrong[0]}. Nothing has been changed. "
            "Make the model with peft.get_peft_model(model, peft.LoraConfig.from_pretrained(folder))."
        )
    with torn.updating([shard.tensor for shard in held.values()], "nn.load"):
        for key, local in held.items():
            files.read(key, local)


def _by_key(model: Any) -> dict[str, LocalShard]:
    """Return the model's tensors by this stage's keys in a `state_dict()`, so a tied weight may have several."""
    held = {shard.tensor: shard for shard in inventory(model).values()}
    return {path: held[tensor] for tensor, places in slots_by_tensor(model).items() for path, _, _ in places}


def _added(weight: Tensor, delta: Tensor) -> Tensor:
    """Add a change to a weight, in that weight's type. Under FSDP either may be a share of the rows."""
    delta = delta.full_tensor() if is_dtensor(delta) else delta  # type: ignore[attr-defined]
    if not is_dtensor(weight):
        return (weight + delta).to(weight.dtype)
    own = local_part(weight)
    for block in LocalShard(weight).blocks():
        own = (own + delta[block.place].to(own.device)).to(weight.dtype)
    return torch_internals.dtensor_like(weight, own)


def _deltas(model: nn.Module, key: str) -> Iterator[Tensor]:
    """What the adapters around a tensor add to it. Those of experts are one inside another."""
    path, _, leaf = key.rpartition(".")
    while path.endswith(".base_layer"):
        layer: Any = model.get_submodule(path := path.removesuffix(".base_layer"))
        if leaf in (getattr(layer, "parameter_name", "weight"), "in_proj_weight"):
            names = (name for name in layer.active_adapters if name in layer.r and name not in layer.merged_adapters)
            yield from map(layer.get_delta_weight, names)
