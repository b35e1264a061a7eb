"""The saves that a checkpoint's folder keeps: listing them, and choosing one."""

from __future__ import annotations

import io
import pickle
from datetime import UTC, datetime
from typing import Any, NamedTuple

from raypar.errors import CheckpointError, UsageError
from raypar.nn.collectives import plain_data
from raypar.nn.weights import manifest
from raypar.storage.paths import AnyPath, PathOrUrl, path_of


class SavedCheckpoint(NamedTuple):
    """One save, with its `name`, `time`, `layout` and rank 0's `extra`. `nn.load` takes it as `which`."""

    name: str
    time: datetime | None  # None if its release did not store that.
    layout: str
    extra: Any


def checkpoints(path: PathOrUrl) -> list[SavedCheckpoint]:
    """List the whole saves in a folder or at a URL, from the oldest. It needs no rank."""
    if not ((folder := path_of(path)) / manifest.NAME).exists():
        return []
    latest = manifest.read(folder)
    return [
        SavedCheckpoint(
            listed.save,
            None if listed.time is None else datetime.fromtimestamp(listed.time, UTC),
            listed.layout,
            read_small(folder / listed.save / manifest.REST)["extra"],
        )
        for listed in (*(manifest.read(folder / save) for save in latest.earlier), latest)
    ]


def chosen_save(folder: AnyPath, which: int | SavedCheckpoint) -> manifest.Manifest:
    """Return the manifest of one save, by its place among those kept or by its entry."""
    latest = manifest.read(folder)
    saves = latest.saves
    if isinstance(which, SavedCheckpoint):
        if (save := which.name) not in saves:
            raise CheckpointError(f"{folder} no longer keeps {save}. List its saves again with nn.checkpoints.")
    elif type(which) is int and -len(saves) <= which < len(saves):
        save = saves[which]
    else:
        raise UsageError(
            f"which must be one of nn.checkpoints(path), or its index in that list of {len(saves)}, not {which!r}."
        )
    return latest if save == latest.save else manifest.read(folder / save)


def read_small(file: AnyPath) -> Any:
    """Read one of a save's small files, which may hold only plain data."""
    try:
        return plain_data.load(io.BytesIO(file.read_bytes()))
    except pickle.UnpicklingError:
        raise CheckpointError(f"{file} holds more than plain data, which might run code. It was not loaded.") from None
    except (FileNotFoundError, EOFError, RuntimeError):
        raise CheckpointError(f"{file} is missing or damaged. {manifest.REMEDY}") from None
