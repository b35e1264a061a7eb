"""A PEFT model's adapter, under the names that it has in PEFT's files."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from raypar.errors import CheckpointError, UsageError
from raypar.nn.core import ops, parts
from raypar.nn.core.inventory import Held, inventory, rank_of
from raypar.nn.models.tensor_files import TensorFiles

WEIGHTS = "adapter_model.safetensors"


def own(model: Any) -> dict[str, Held]:
    """This rank's part of the active adapter."""
    import peft

    held = {id(each.tensor): each for each in inventory(model).values()}
    state = model.state_dict(keep_vars=True)
    named = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    return {key: held[id(tensor)] for key, tensor in named.items()}


@torch.no_grad()
def merged(model: Any) -> dict[str, Held]:
    """This rank's part of the base model, with the adapter added to copies of its weights."""
    base = model.get_base_model()
    name = model.active_adapter
    config = model.active_peft_config
    if config.peft_type != "LORA" or config.use_dora or config.lora_bias or config.target_parameters:
        raise UsageError("merge=True takes only plain LoRA. Export the adapter, and merge it with PEFT in one process.")
    found = {}
    for key, held in inventory(base).items():
        if ".lora_" in key or ".original_module." in key:
            continue
        path, is_adapted, leaf = key.rpartition(".base_layer.")
        layer = base.get_submodule(path)
        if is_adapted and leaf == "weight" and name in layer.r and name not in layer.merged_adapters:
            if len(held.names) > 1:
                raise UsageError(
                    f"{path} is tied to another layer, which merging would change too. Export the adapter."
                )
            held = held._replace(tensor=(held.tensor + layer.get_delta_weight(name)).to(held.tensor.dtype))
        elif any(".base_layer." in each for each in held.names[1:]):
            raise UsageError(f"{key} is tied to a layer with an adapter, so they cannot be merged. Export the adapter.")
        found[re.sub(rf"\.(base_layer|modules_to_save\.{re.escape(name)})\.", ".", key)] = held
    return found


def describe(folder: Path, model: Any, keys: Iterable[str]) -> None:
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    if "pp" in parts.axes_of(model):  # PEFT has worked out its targets from this stage's layers alone.
        adapted = (key.removeprefix("base_model.model.") for key in keys if ".lora_" in key)
        config.target_modules = {key.partition(".lora_")[0] for key in adapted}
    config.save_pretrained(str(folder))


def load(folder: Path, model: Any) -> None:
    files = TensorFiles([str(folder / WEIGHTS)])
    held = own(model)
    shapes = {key: each.shape for key, each in held.items()}
    wanted = {key: shape for each in ops.all_objects(shapes, rank_of(model).group()) for key, shape in each.items()}
    stored = {key: files.shape(key) for key in files.homes}
    if wrong := sorted(key for key in wanted | stored if wanted.get(key) != stored.get(key)):
        raise CheckpointError(
            f"The adapter in {folder} does not fit this model's, at {wrong[0]}. Nothing has been changed. "
            "Make the model with peft.get_peft_model(model, peft.LoraConfig.from_pretrained(folder))."
        )
    for key, each in held.items():
        files.read(key, each)
