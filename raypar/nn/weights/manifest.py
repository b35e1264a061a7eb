"""A checkpoint's folder. `checkpoint.json` names one whole save, and replacing that file is what commits the next."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import pydantic

from raypar.errors import CheckpointError, UsageError
from raypar.nn.weights.folders import locked, sync, write_durably

FORMAT = "raypar checkpoint"
VERSION = 2
NAME = "checkpoint.json"
REST = "rest.pt"
_LOCK = "lock"
MOST_BYTES = 64 << 20
_SAVE = r"^save-[0-9a-f]{32}$"
# The files of a save's folder.
_WRITTEN = r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|rest\.pt|rank_\d+\.(pt|done|tmp)|committing|lock|checkpoint\.json"
REMEDY = "Restore it from a copy, or use an earlier checkpoint."


class Stamp(pydantic.BaseModel):
    """What shows that a file is as it was written."""

    size: int
    crc32: int


class Manifest(pydantic.BaseModel):
    """The contents of `checkpoint.json`. Its fields are part of the stored format."""

    format: str = FORMAT
    version: int = VERSION
    layout: str  # Under this layout, each rank gets its own file back.
    save: Annotated[str, pydantic.StringConstraints(pattern=_SAVE)]
    files: dict[Annotated[str, pydantic.StringConstraints(pattern=r"^\.?\w[\w.]*$")], Stamp]


def new_save() -> str:
    """Make a name for a save's folder."""
    return f"save-{uuid.uuid4().hex}"


def own_file(rank: int) -> str:
    """Name the file with what is one rank's alone, such as its random generators."""
    return f"rank_{rank}.pt"


def make_room(folder: Path) -> None:
    """Before a save: remove what failed ones have left, which may be filling the disk."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, but a checkpoint is a folder. Choose another path.")
    _remove_saves(folder)
    try:
        if (folder / NAME).exists():
            read(folder)
    except CheckpointError:
        if not _is_ours(folder):  # Else it is damaged, and its saves stay until the new one is whole.
            raise UsageError(
                f"{folder / NAME} is not raypar's, and would be overwritten. Choose another folder."
            ) from None


@contextlib.contextmanager
def writing(save: Path) -> Iterator[None]:
    """Make a save's folder. While any rank is in this block, no other save to the same checkpoint removes it."""
    with contextlib.ExitStack() as stack:
        for is_last in (False, False, True):  # Another save may remove it between these steps, while it is empty.
            try:
                save.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(save / _LOCK, fcntl.LOCK_SH))
                (save / _LOCK).stat()
                break
            except FileNotFoundError:
                if is_last:
                    raise
        yield


def is_being_written(save: Path) -> bool:
    """Whether any process still holds a save's lock."""
    with contextlib.suppress(FileNotFoundError), locked(save / _LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
        return not is_free
    return False


def stamp(file: Path) -> Stamp:
    crc = 0
    with open(file, "rb") as stream:
        while data := stream.read(1 << 22):
            crc = zlib.crc32(data, crc)
        return Stamp(size=stream.tell(), crc32=crc)


def damage(file: Path, expected: Stamp) -> str | None:
    """Say how a file differs from its stamp, or return None."""
    if not file.is_file():
        return f"{file} is missing"
    if (size := file.stat().st_size) != expected.size:
        return f"{file} has {size:,} bytes instead of {expected.size:,}"
    return None if stamp(file) == expected else f"{file} has changed since it was written"


def commit(folder: Path, manifest: Manifest) -> None:
    """Make a finished save the checkpoint, by one rename, and remove the earlier ones."""
    if unseen := [name for name in manifest.files if not (folder / manifest.save / name).exists()]:
        raise CheckpointError(
            f"Rank 0 cannot see {unseen[0]}, which another rank wrote. All nodes must share {folder}."
        )
    draft = folder / manifest.save / NAME
    write_durably(draft, manifest.model_dump_json(indent=1).encode())
    sync(draft.parent)
    os.replace(draft, folder / NAME)
    sync(folder)
    _remove_saves(folder)


def read(folder: Path) -> Manifest:
    """Read a checkpoint's manifest, or raise a CheckpointError that says what is wrong with the folder."""
    file = folder / NAME
    if not file.is_file():
        if not folder.is_dir():
            raise CheckpointError(f"There is no folder {folder}. A checkpoint is the folder that nn.save was given.")
        why = (
            "Its first save did not finish."
            if any(folder.glob("save-*"))
            else "A checkpoint is the folder that nn.save was given."
        )
        raise CheckpointError(f"{folder} holds no checkpoint: it has no {NAME}. {why}")
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        fields: Any = json.loads(file.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if type(fields.get("version")) is not int or fields["version"] < 1:
            raise ValueError("its version is not a whole number above 0")
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{file} is of version {fields.get('version')!r}, and this raypar reads {VERSION}. Upgrade it."
            )
        return Manifest(**fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise CheckpointError(
            f"{file} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}. {REMEDY}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {error}. {REMEDY}") from None


def _is_ours(folder: Path) -> bool:
    """Whether its `checkpoint.json`, which cannot be read as one, was written by `save`."""
    if not (folder / NAME).is_file():
        return False
    with open(folder / NAME, "rb") as stream:
        start = stream.read(4096)
    return FORMAT.encode() in start or (not start.strip(b"\0 \n{") and any(folder.glob("save-*")))


def _remove_saves(folder: Path) -> None:
    """Remove all saves but the one that is committed, and those still being written.

    A file that somebody else has put in one stays.
    """
    for save in folder.glob("save-*"):
        if not re.match(_SAVE, save.name) or save.is_symlink():
            continue
        with (
            contextlib.suppress(OSError, CheckpointError),
            locked(save / _LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free,
        ):
            # It is read only now, since this save may have been committed just before its writers let go.
            if is_free and not ((folder / NAME).exists() and read(folder).save == save.name):
                for file in save.iterdir():
                    if re.fullmatch(_WRITTEN, file.name):
                        file.unlink()
                save.rmdir()
