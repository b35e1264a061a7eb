"""A checkpoint's folder. `checkpoint.json` names the whole saves, and replacing that file is what commits the next."""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from raypar.errors import CheckpointError, UsageError
from raypar.storage.folders import locked, names_in, read_range, sync, write_at_once, write_durably
from raypar.storage.paths import AnyPath, RemotePath

FORMAT = "raypar checkpoint"
VERSION = 2
NAME = "checkpoint.json"
REST = "rest.pt"
_LOCK = "lock"
ABANDONED_SECONDS = 24 * 3600  # An object store has no locks, so a save that is this old is taken to have failed.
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
    time: float | None = None  # When it began, in seconds since 1970.
    keep: pydantic.PositiveInt | None = None  # How many saves stay. None is as many as before, or at first one.
    # The other saves that stay, from the oldest. Each has its own manifest in its folder.
    earlier: list[Annotated[str, pydantic.StringConstraints(pattern=_SAVE)]] = []

    @property
    def saves(self) -> list[str]:
        return [*self.earlier, self.save]


def new_save() -> str:
    """Make a name for a save's folder."""
    return f"save-{uuid.uuid4().hex}"


def own_file(rank: int) -> str:
    """Name the file with what is one rank's alone, such as its random generators."""
    return f"rank_{rank}.pt"


def make_room(folder: AnyPath, save: str) -> None:
    """Before a save: remove what failed ones have left, which may be filling the disk."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file, but a checkpoint is a folder. Choose another path.")
    _remove_saves(folder)
    # One of ours that is damaged keeps its saves until the new one is whole.
    if (folder / NAME).exists() and _sound(folder) is None and not _is_ours(folder):
        raise UsageError(f"{folder / NAME} is not raypar's, and would be overwritten. Choose another folder.")
    if isinstance(folder, RemotePath):
        (folder / save).mkdir(parents=True, exist_ok=True)
        (folder / save / _LOCK).write_bytes(b"%d" % time.time())


@contextlib.contextmanager
def writing(save: AnyPath) -> Iterator[None]:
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


def stamp(file: AnyPath) -> Stamp:
    crc = 0
    with file.open("rb") as stream:
        while data := stream.read(1 << 22):
            crc = zlib.crc32(data, crc)
        return Stamp(size=stream.tell(), crc32=crc)


def damage(file: AnyPath, expected: Stamp) -> str | None:
    """Say how a file differs from its stamp, or return None."""
    if not file.is_file():
        return f"{file} is missing"
    if (size := file.stat().st_size) != expected.size:
        return f"{file} has {size:,} bytes instead of {expected.size:,}"
    return None if stamp(file) == expected else f"{file} has changed since it was written"


def commit(folder: AnyPath, manifest: Manifest) -> None:
    """Make a finished save the latest, by replacing one file, and remove those that are no longer to be kept."""
    save = folder / manifest.save
    if unseen := manifest.files.keys() - names_in(save):
        raise CheckpointError(
            f"This rank cannot see {min(unseen)}, which another rank wrote. All nodes must share {folder}."
        )
    if (last := _sound(folder)) is not None:
        if last.save == manifest.save:  # In an object store, two ranks may both think themselves the last to finish.
            return
        keep = manifest.keep or last.keep or 1
        manifest = manifest.model_copy(update={"keep": keep, "earlier": last.saves[::-1][: keep - 1][::-1]})
        if manifest.earlier:
            write_durably(folder / last.save / NAME, last.model_dump_json(indent=1).encode())
    sync(save)
    write_at_once(folder / NAME, manifest.model_dump_json(indent=1).encode(), save / NAME)
    with contextlib.suppress(OSError, CheckpointError):  # The save counts. The next one will clean up.
        if isinstance(save, RemotePath):
            (save / _LOCK).unlink()
        _remove_saves(folder)


def read(folder: AnyPath) -> Manifest:
    """Read a checkpoint's manifest, or raise a CheckpointError that says what is wrong with the folder."""
    if not (file := folder / NAME).is_file():
        if not folder.is_dir():
            raise CheckpointError(f"There is no folder {folder}. A checkpoint is the folder that nn.save was given.")
        why = (
            "Its first save did not finish."
            if _saves_in(folder)
            else "A checkpoint is the folder that nn.save was given."
        )
        raise CheckpointError(f"{folder} holds no checkpoint: it has no {NAME}. {why}")
    return _parsed(file, _start_of(file))


def _start_of(file: AnyPath) -> bytes:
    size = min(file.stat().st_size, MOST_BYTES + 1)
    return read_range(file, 0, size) if size else b""


def _parsed(file: AnyPath, data: bytes) -> Manifest:
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        fields: Any = json.loads(data)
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


def _sound(folder: AnyPath) -> Manifest | None:
    """Return the manifest, unless it is missing or damaged. A failure to read it is neither, and raises."""
    if (file := folder / NAME).is_file():
        data = _start_of(file)
        with contextlib.suppress(CheckpointError):
            return _parsed(file, data)
    return None


def _is_ours(folder: AnyPath) -> bool:
    """Whether its `checkpoint.json`, which cannot be read as one, was written by `save`."""
    if not (folder / NAME).is_file():
        return False
    start = _start_of(folder / NAME)[:4096]
    return FORMAT.encode() in start or (not start.strip(b"\0 \n{") and bool(_saves_in(folder)))


def _saves_in(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in names_in(folder) if re.match(_SAVE, name)]


def _remove_saves(folder: AnyPath) -> None:
    """Remove all saves but those that the manifest names, and those still being written.

    A file that somebody else has put in one stays.
    """
    kept = listed.saves if (listed := _sound(folder)) else []
    for save in _saves_in(folder):
        if save.name in kept or save.is_symlink():
            continue
        with (
            contextlib.suppress(OSError, CheckpointError),
            locked(save / _LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free,
        ):
            names = [name for name in names_in(save) if re.fullmatch(_WRITTEN, name)]
            if not is_free or not names or (isinstance(save, RemotePath) and _LOCK in names and _is_recent(save)):
                continue
            # It is read again, since this save may have been committed just before its writers let go.
            if not ((folder / NAME).exists() and save.name in read(folder).saves):
                for name in names:
                    (save / name).unlink()
                save.rmdir()


def _is_recent(save: RemotePath) -> bool:
    began = (save / _LOCK).read_bytes()
    return began.isdigit() and time.time() - int(began) < ABANDONED_SECONDS
