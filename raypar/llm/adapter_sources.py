"""Reading a LoRA adapter whole into this process, from PEFT's files or from a training world."""

from __future__ import annotations

import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raypar.errors import CheckpointError, UsageError, describe_exception
from raypar.llm.engine_worker import model_of
from raypar.nn.inference.adapter_mix import MERGE_INSTEAD, Adapter
from raypar.nn.models import adapter_files
from raypar.nn.models.lora import is_peft
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import Block, is_dtensor, without_wrappers
from raypar.rank.marks import readonly
from raypar.storage.downloads import local_copy
from raypar.world.handle import Handle
from raypar.world.world import world_of

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# With these an adapter is more than its two factors, or was trained on other weights than the model's.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_SCALES = "scales of the layers"  # Added to a trainer's config, since its program may have changed them.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


def read_adapter(source: str | os.PathLike[str] | Handle, attribute: str) -> Adapter:
    """Return a copy of the adapter in a folder, or of the active one of a spawned object's model."""
    config, tensors = _from_ranks(source, attribute) if isinstance(source, Handle) else _from_folder(source)
    if (method := config.get("peft_type")) != "LORA":
        raise UsageError(f"The adapter's peft_type is {method!r}, but only 'LORA' can be mixed. {MERGE_INSTEAD}")
    wrong = [name for name in _VARIANTS if config.get(name)]
    wrong += (
        [f"init_lora_weights={start!r}"]
        if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS
        else []
    )
    if wrong := wrong or [key for key in tensors if not _FACTOR.fullmatch(key)]:
        raise UsageError(
            f"The adapter has {wrong[0]}, and only plain LoRA on linear layers can be served beside others. {MERGE_INSTEAD}"
        )
    factors = {}
    for path in dict.fromkeys(_FACTOR.sub(r"\1", key) for key in tensors):
        down, up = (tensors.get(f"base_model.model.{path}.lora_{side}.weight") for side in "AB")
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise CheckpointError(f"The adapter's two matrices for {path} are not a pair. Save it again.")
        if not (down.isfinite().all() and up.isfinite().all()):
            raise CheckpointError(f"The adapter's weights for {path} are not finite. Its training has diverged.")
        factors[path] = down.float(), (up.float() * _scale(config, path, len(down))).T.contiguous()
    if not factors:
        raise CheckpointError("The adapter has no weights. Save it again.")
    return Adapter(uuid.uuid4().hex, factors)


def _scale(config: Mapping[str, Any], path: str, rank: int) -> float:
    if _SCALES in config:
        return float(config[_SCALES][path])
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    if not isinstance(alpha := next(own, config.get("lora_alpha", 8)), int | float):
        raise CheckpointError(
            f"The adapter's lora_alpha for {path} is {alpha!r}. Make it a number in adapter_config.json."
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _from_folder(source: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    import safetensors.torch

    folder = Path(local_copy(source))
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        return dict(config), safetensors.torch.load((folder / adapter_files.WEIGHTS).read_bytes())
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read an adapter from {folder}: {describe_exception(error)}. It needs the adapter_config.json "
            f"and {adapter_files.WEIGHTS} that nn.export or PEFT's save_pretrained writes."
        ) from None


def _from_ranks(trainer: Handle, attribute: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    by_rank = world_of(trainer).run(_offer, trainer, attribute)
    tensors: dict[str, Tensor] = {}
    for key, shape, block in (piece for _, pieces in by_rank for piece in pieces):
        if key not in tensors:
            tensors[key] = torch.empty(shape, device="cpu")
        tensors[key][block.place] = block.data
    scales = {path: scale for config, _ in by_rank for path, scale in config[_SCALES].items()}
    return by_rank[0][0] | {_SCALES: scales}, tensors


@readonly
def _offer(trainer: Any, attribute: str) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], Block]]]:
    """Return the adapter's config, and this rank's blocks of its tensors unless an earlier replica has the same."""
    model = model_of(trainer, attribute)
    if not is_peft(model):
        raise UsageError(f"The trainer's {attribute} has no adapter. Make it with peft.get_peft_model.")
    if len(model.active_adapters) != 1:
        raise UsageError(f"The trainer's active adapters are {model.active_adapters}. Choose one with set_adapter.")
    config = json.loads(json.dumps(adapter_files.config_of(model).to_dict(), default=str))
    layers = model.get_base_model().named_modules()
    config[_SCALES] = {
        without_wrappers(f"{path}.")[:-1]: layer.scaling[model.active_adapter]
        for path, layer in layers
        if model.active_adapter in getattr(layer, "lora_A", ())
    }
    coords = rank_of(model).coords
    return config, [
        (key, shard.shape, Block(block.offsets, block.data.to("cpu", copy=True)))
        for key, shard in adapter_files.own(model, with_embeddings=False).items()
        if is_dtensor(shard.tensor) or not (coords.dp or coords.cp)
        for block in shard.blocks(owned=True)
    ]
