"""Writing a sharded model as ordinary safetensors."""

from __future__ import annotations

import copy
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raypar.errors import CheckpointError, UsageError
from raypar.extras import require_extra
from raypar.nn.core import ops
from raypar.nn.core.inventory import Held, rank_of, unwrapped
from raypar.nn.core.replicas import agree
from raypar.nn.models.families import is_transformers
from raypar.nn.models.lora import is_peft, without_peft
from raypar.nn.models.tensor_files import INDEX, WEIGHTS, TensorFiles
from raypar.nn.weights import adapters
from raypar.nn.weights.state import MODEL, Form, State, require_fit
from raypar.nn.weights.transfer import Offer

_OURS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def export(
    path: str | os.PathLike[str], model: nn.Module, *, max_file_bytes: int = 2 << 30, merge: bool = False
) -> None:
    """Write the whole model into the folder `path`, as transformers' `save_pretrained` would. Call it on every rank.

    Rank 0 writes, and holds one file's tensors at a time. Save the tokenizer there yourself. A module of your own is
    written as its `state_dict()`, with a tied weight under each of its names. Of a PEFT model it writes the
    adapter, as PEFT would; or with `merge` the whole model, with the adapter added in.
    """
    require_extra("models", "safetensors")
    from safetensors.torch import save_file

    me = rank_of(model)
    folder = Path(path)
    model = unwrapped(model)
    is_adapter = is_peft(model) and not merge
    if merge and not is_peft(model):
        raise UsageError(f"merge=True is for a model from peft.get_peft_model, not a {type(model).__name__}.")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise UsageError("export needs adapters from peft.get_peft_model, not from add_adapter. nn.save takes either.")
    entries = adapters.own(model) if is_adapter else adapters.merged(model) if merge else _entries(model)
    offer = Offer(agree(entries, me).held, me.group())
    files = {adapters.WEIGHTS: offer.forms} if is_adapter else _files(offer.forms, max_file_bytes)
    if me.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as draft:
            for file, forms in files.items():
                tensors = {key: torch.empty(form.shape, dtype=form.dtype, device="cpu") for key, form in forms.items()}
                offer.deliver({key: Held(each) for key, each in tensors.items()})
                save_file(tensors, Path(draft, file), {"format": "pt"})
                del tensors
            if is_adapter:
                adapters.describe(Path(draft), model, offer.forms)
            else:
                _describe(Path(draft), without_peft(model), files, offer.forms)
            earlier = {each.name for each in folder.iterdir() if _OURS.fullmatch(each.name) and not is_adapter}
            stale = earlier - set(os.listdir(draft))
            for each in sorted(os.listdir(draft)):
                os.replace(Path(draft, each), folder / each)
            for each in stale:
                (folder / each).unlink()
    else:
        for _ in files:
            offer.deliver({})
    dist.barrier(me.group())


def is_export(folder: Path) -> bool:
    return any((folder / each).is_file() for each in (WEIGHTS, INDEX, adapters.WEIGHTS))


def load(folder: Path, model: nn.Module, state: State) -> None:
    """Read what `export` wrote into a model under any layout."""
    require_extra("models", "safetensors")
    if state.has_optimizer:
        raise CheckpointError(f"{folder} has exported weights, and no optimizer state. Leave the optimizer out.")
    if is_peft(state.module) and (folder / adapters.WEIGHTS).is_file():
        return adapters.load(folder, state.module)
    files = TensorFiles(str(each) for each in sorted(folder.glob("*.safetensors")) if _OURS.fullmatch(each.name))
    held = {name: each for each in state.held.values() for name in each.names if name in files.homes}
    forms = {MODEL + name: Form(files.shape(name), torch.float32) for name in files.homes}  # Any type is converted.
    why = state.mismatch(forms, {}) or state.extra_mismatch(files.homes)
    keys = [*state.keys(), *(MODEL + name for name in held)]
    require_fit(f"The export in {folder}", forms, ops.all_objects((why, keys), rank_of(model).group()))
    for key, each in state.held.items():
        files.read(key.removeprefix(MODEL), each)
    state.set_extra_states({key: files.whole(key) for key in files.homes if key.endswith("_extra_state")})


def _entries(model: nn.Module) -> dict[str, Held]:
    """transformers ties weights again as it loads them. `load_state_dict` wants every name."""
    state = State(model)
    state.require_complete()
    count = 1 if is_transformers(state.module) else None
    entries = {name: each for each in state.held.values() for name in each.names[:count]}
    for key, value in state.extra_states().items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"safetensors holds only tensors, but the extra state {key} is a {type(value).__name__}. "
                "Use nn.save, or return a tensor from get_extra_state."
            )
        entries[key] = Held(value)
    return entries


def _files(forms: Mapping[str, Form], most: int) -> dict[str, dict[str, Form]]:
    parts: list[dict[str, Form]] = [{}]
    size = 0
    for key, form in forms.items():
        if parts[-1] and size + _bytes(form) > most:
            parts = [*parts, {}]
            size = 0
        parts[-1][key] = form
        size = size + _bytes(form)
    if len(parts) == 1:
        return {WEIGHTS: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}


def _describe(folder: Path, model: Any, files: Mapping[str, Mapping[str, Form]], forms: Mapping[str, Form]) -> None:
    if len(files) > 1:
        homes = {key: file for file, keys in files.items() for key in keys}
        index = {"metadata": {"total_size": sum(map(_bytes, forms.values()))}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
    if is_transformers(model):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = next(form.dtype for form in forms.values() if form.dtype.is_floating_point)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _bytes(form: Form) -> int:
    return torch.Size(form.shape).numel() * form.dtype.itemsize
