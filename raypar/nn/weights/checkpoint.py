"""Saving under one layout, and loading under any."""

from __future__ import annotations

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raypar.errors import CheckpointError, UsageError
from raypar.nn.core import ops
from raypar.nn.core.inventory import rank_of
from raypar.nn.weights import manifest
from raypar.nn.weights.state import State, require_fit

REST = "rest.pt"


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, extra: Any = None
) -> None:
    """Write a checkpoint into the folder `path`, which all nodes must share. Call it on every rank.

    A checkpoint that is there stays whole until the new one is, and is then removed. `extra` is rank 0's plain data,
    such as the step and a scheduler's `state_dict()`, which `load` returns.
    """
    from raypar.nn.weights import storage

    state = State(model, optimizer)
    me = rank_of(model)
    folder = Path(path)
    answers = ops.all_objects((state.describe(), manifest.new_save()), me.group())
    name = answers[0][1]
    settings = {key: value for own, _ in answers for key, value in own.items()}
    rest = _plain({"optimizer": settings, "extra": extra}) if me.rank == 0 else b""
    (folder / name).mkdir(parents=True, exist_ok=True)
    files = storage.write(folder / name, state.held, me.group())
    if me.rank == 0:
        manifest.write_durably(folder / name / REST, rest)
        files.add(REST)
    stamps = ops.all_objects({file: manifest.stamp(folder / name / file) for file in sorted(files)}, me.group())
    if me.rank == 0:
        stamped = {file: stamp for each in stamps for file, stamp in each.items()}
        manifest.commit(folder, manifest.Manifest(layout=str(me._geometry), save=name, files=stamped))
    dist.barrier(me.group())


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Read a checkpoint that was saved under any layout, and return its `extra`. Call it on every rank.

    One that is damaged, partial or of another model is a `CheckpointError`, before anything is changed.
    """
    from raypar.nn.weights import storage

    state = State(model, optimizer)
    me = rank_of(model)
    folder = Path(path)
    listed = manifest.read(folder)
    save = folder / listed.save
    own = sorted(listed.files)[me.rank :: me.world_size]
    faults = [f"{manifest.NAME} does not list {each}" for each in (REST, storage.METADATA) if each not in listed.files]
    faults += filter(None, (manifest.damage(save / file, listed.files[file]) for file in own))
    if faults := [fault for each in ops.all_objects(faults, me.group()) for fault in each]:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {faults[0]}. {manifest.REMEDY}")
    reader = storage.Reader(save)
    rest = torch.load(save / REST, map_location="cpu", weights_only=True)
    answer = state.mismatch(reader.forms, rest["optimizer"]), list(state.held)
    require_fit(f"The checkpoint {folder}", reader.forms, ops.all_objects(answer, me.group()))
    state.expect(reader.forms)
    reader.fill(state.held)
    state.adopt(rest["optimizer"])
    return rest["extra"]


def _plain(value: Any) -> bytes:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UsageError(
            "extra and the optimizer's settings may hold only numbers, strings, tensors, and lists and dicts of them. "
            "For an object such as a scheduler, pass its state_dict()."
        ) from None
    return stream.getvalue()
