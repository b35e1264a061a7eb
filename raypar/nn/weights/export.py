"""Writing a sharded model as ordinary safetensors."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raypar.errors import CheckpointError, UsageError, describe_exception
from raypar.nn.checks.replicas import agree
from raypar.nn.collectives import mappings
from raypar.nn.models import adapter_files
from raypar.nn.models.conversion import ConvertedFiles, as_published, converted_together, kept_name
from raypar.nn.models.families import is_transformers
from raypar.nn.models.lora import is_peft, without_peft
from raypar.nn.models.pretrained import skeleton_like
from raypar.nn.models.tensor_files import INDEX, WEIGHTS, TensorFiles
from raypar.nn.shards.info import rank_of
from raypar.nn.shards.inventory import LocalShard, class_of, unwrapped
from raypar.nn.weights import export_folder
from raypar.nn.weights.divergence import require_finite
from raypar.nn.weights.reshard import ReshardPlan
from raypar.nn.weights.state import MODEL, ModelState, TensorMeta, require_fit
from raypar.rank import torn
from raypar.storage.downloads import local_copy
from raypar.storage.folders import staged
from raypar.storage.paths import AnyPath, PathOrUrl, path_of
from raypar.util.extras import require_extra


def export(path: PathOrUrl, model: nn.Module, *, max_file_bytes: int = 2 << 30, merge: bool = False) -> None:
    """Write the whole model into a folder or to a URL, as transformers' `save_pretrained` would. Call it on every rank.

    Rank 0 writes, and holds one file's tensors at a time. Save the tokenizer there yourself. A module of your own is
    written as its `state_dict()`, with a tied weight under each of its names. Of a PEFT model it writes the
    adapter, as PEFT would; or with `merge` the whole model, with the adapter added in.

    An export that is there is replaced whole or not at all, and never by weights that are not finite.
    """
    require_extra("models", "safetensors")
    from safetensors.torch import save_file

    me = rank_of(model)
    folder = path_of(path)
    if me.replaying:  # A later export may have replaced this one.
        return
    model = unwrapped(model)
    is_adapter = is_peft(model) and not merge
    if merge and not is_peft(model):
        raise UsageError(f"merge=True is for a model from peft.get_peft_model, not a {type(model).__name__}.")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise UsageError("export needs adapters from peft.get_peft_model, not from add_adapter. nn.save takes either.")
    base = without_peft(model)
    is_published = is_transformers(base) and not is_adapter
    entries = adapter_files.own(model) if is_adapter else adapter_files.merged(model) if merge else _entries(model)
    require_finite(entries, f"the export in {folder}" if me.rank == 0 and is_export(folder) else None, me)
    offer = ReshardPlan(agree(entries, me).held, me.group())
    ignored = set((is_published and base._keys_to_ignore_on_save) or ())
    forms = {key: form for key, form in offer.forms.items() if key not in ignored}
    files = (
        {adapter_files.WEIGHTS: forms}
        if is_adapter
        else _files(forms, max_file_bytes, converted_together(base, forms) if is_published else {})
    )
    config: Any = adapter_files.config_of(model) if is_adapter else None
    if me.rank == 0:
        with export_folder.drafting(folder) as draft:
            homes: dict[str, str] = {}
            whole = skeleton_like(base) if is_published else None  # Some converters read a model's sizes.
            for file, own in files.items():
                tensors = {key: torch.empty(form.shape, dtype=form.dtype, device="cpu") for key, form in own.items()}
                offer.deliver({key: LocalShard(tensor) for key, tensor in tensors.items()})
                tensors = as_published(whole, tensors) if is_published else tensors
                with staged(draft) as local:
                    save_file(tensors, local / file, {"format": "pt"})
                homes |= dict.fromkeys(tensors, file)
                del tensors
            with staged(draft) as local:
                if is_adapter:
                    config.save_pretrained(str(local))
                else:
                    _describe(local, base, homes, forms)
    else:
        for _ in files:
            offer.deliver({})
    dist.barrier(me.group())


def is_export(folder: AnyPath) -> bool:
    """Whether a folder holds a model's or an adapter's safetensors."""
    return any((folder / file_name).is_file() for file_name in (WEIGHTS, INDEX, adapter_files.WEIGHTS))


def load(source: AnyPath, model: nn.Module, state: ModelState) -> None:
    """Read what `export` wrote into a model under any layout."""
    require_extra("models", "safetensors")
    if state.has_optimizer:
        raise CheckpointError(f"{source} has exported weights, and no optimizer state. Leave the optimizer out.")
    folder = Path(local_copy(source))
    if is_peft(state.module) and (folder / adapter_files.WEIGHTS).is_file():
        return adapter_files.load(folder, state.module)
    try:
        files = TensorFiles(map(str, export_folder.weight_files(folder)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder / INDEX} is damaged: {describe_exception(error)}. Export it again.") from None
    if is_transformers(state.module):
        files = ConvertedFiles(files, skeleton_like(state.module))
    held = {name: shard for shard in state.held.values() for name in shard.names if name in files.homes}
    forms = {
        MODEL + name: TensorMeta(files.shape(name), torch.float32) for name in files.homes
    }  # Any type is converted.
    stored_as = {
        MODEL + shard.names[0]: name for name, shard in reversed(held.items())
    }  # A tied one has several names.
    why = state.mismatch(
        forms | {key: forms[MODEL + name] for key, name in stored_as.items()}, {}
    ) or state.extra_mismatch(files.homes)
    keys = [*state.keys(), *(MODEL + name for name in held)]
    require_fit(f"The export in {source}", forms, mappings.all_objects((why, keys), rank_of(model).group()))
    with torn.updating(model.parameters(), "nn.load"):
        for key, local in state.held.items():
            files.read(stored_as.get(key, key.removeprefix(MODEL)), local)
    state.set_extra_states({key: files.whole(key) for key in files.homes if key.endswith("_extra_state")})


def _entries(model: nn.Module) -> dict[str, LocalShard]:
    """Return the tensors to export, by their names in the files.

    transformers ties weights again as it loads them. `load_state_dict` wants every name.
    """
    state = ModelState(model)
    state.require_complete()
    entries = {
        name: shard
        for shard in state.held.values()
        for name in ([kept_name(state.module, shard.names)] if is_transformers(state.module) else shard.names)
    }
    for key, value in state.extra_states().items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"safetensors holds only tensors, but the extra state {key} is a {type(value).__name__}. "
                "Use nn.save, or return a tensor from get_extra_state."
            )
        entries[key] = LocalShard(value)
    return entries


def _files(forms: Mapping[str, TensorMeta], most: int, groups: Mapping[str, str]) -> dict[str, dict[str, TensorMeta]]:
    """Share the tensors out among files of up to `most` bytes. Keys that have one value in `groups` go into one file."""
    together: dict[str, dict[str, TensorMeta]] = {}
    for key, form in forms.items():
        together.setdefault(groups.get(key, key), {})[key] = form
    parts: list[dict[str, TensorMeta]] = [{}]
    size = 0
    for group in together.values():
        needed = sum(map(_bytes, group.values()))
        if parts[-1] and size + needed > most:
            parts.append({})
            size = 0
        parts[-1] |= group
        size += needed
    if len(parts) == 1:
        return {WEIGHTS: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}


def _describe(folder: Path, model: Any, homes: Mapping[str, str], forms: Mapping[str, TensorMeta]) -> None:
    """Write the index, the configs and any remote code beside the weights."""
    if len(set(homes.values())) > 1:
        index = {"metadata": {"total_size": sum(map(_bytes, forms.values()))}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
    if is_transformers(model):
        config = copy.deepcopy(model.config)
        config.architectures = [class_of(model).__name__]
        config.dtype = next(form.dtype for form in forms.values() if form.dtype.is_floating_point)
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _bytes(form: TensorMeta) -> int:
    return torch.Size(form.shape).numel() * form.dtype.itemsize
