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

from raypar.nn.core.inventory import Held, inventory, rank_of, unwrapped
from raypar.nn.models.pretrained import INDEX, WEIGHTS
from raypar.nn.weights.state import Form
from raypar.nn.weights.transfer import Offer

_OURS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def export(path: str | os.PathLike[str], model: nn.Module, *, max_file_bytes: int = 2 << 30) -> None:
    """Write the whole model into the folder `path`, as transformers' `save_pretrained` would. Call it on every rank.

    Rank 0 writes, and holds one file's tensors at a time. Save the tokenizer there yourself.
    """
    from safetensors.torch import save_file

    me = rank_of(model)
    folder = Path(path)
    offer = Offer(inventory(model), me.group())
    files = _files(offer.forms, max_file_bytes)
    if me.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as draft:
            for file, forms in files.items():
                tensors = {key: torch.empty(form.shape, dtype=form.dtype, device="cpu") for key, form in forms.items()}
                offer.deliver({key: Held(each) for key, each in tensors.items()})
                save_file(tensors, Path(draft, file), {"format": "pt"})
                del tensors
            _describe(Path(draft), unwrapped(model), files, offer.forms)
            stale = {each.name for each in folder.iterdir() if _OURS.fullmatch(each.name)} - set(os.listdir(draft))
            for each in sorted(os.listdir(draft)):
                os.replace(Path(draft, each), folder / each)
            for each in stale:
                (folder / each).unlink()
    else:
        for _ in files:
            offer.deliver({})
    dist.barrier(me.group())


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
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = next(form.dtype for form in forms.values() if form.dtype.is_floating_point)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _bytes(form: Form) -> int:
    return torch.Size(form.shape).numel() * form.dtype.itemsize
