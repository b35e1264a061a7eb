"""Putting an export's files in the place of an earlier one's, in a folder that may hold other files too.

Readers take `model.safetensors` if it is there, and else the files that the index names. So one rename switches them from
the old weights to the new: that of the single file, or of an index that names the new files where they were written.
In an object store a copy on the server takes the place of a rename or a link, and appears at once too.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from raypar.errors import CheckpointError, UsageError
from raypar.nn.models.tensor_files import INDEX, WEIGHTS
from raypar.storage.folders import locked, names_in, remove_tree, sync, write_at_once
from raypar.storage.paths import AnyPath

_DRAFT = ".export-"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_CONFIGS = "config.json", "adapter_config.json"


@contextlib.contextmanager
def drafting(folder: AnyPath) -> Iterator[AnyPath]:
    """Gives a folder to write into. If the block ends well, its files become those of `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
        if not is_free:
            raise UsageError(f"Another export is writing to {folder}. Wait for it, or choose another folder.")
        _remove_drafts(folder)
        try:
            (draft := folder / f"{_DRAFT}{uuid.uuid4().hex}").mkdir(parents=True, exist_ok=True)
            yield draft
            _publish(draft, folder)
        finally:
            _remove_drafts(folder)


def weight_files(folder: Path) -> list[Path]:
    """List an export's safetensors files."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


def _publish(draft: AnyPath, folder: AnyPath) -> None:
    """Move a draft's files into the folder, in an order that leaves readers either export whole."""
    names = sorted(names_in(draft), key=lambda name: name in _CONFIGS)
    for name in names:
        sync(draft / name)
    for name in set(names).intersection(_CONFIGS):
        # Until the new config is there, readers refuse the folder. With the old one they might misread the new weights.
        if (folder / name).exists() and (draft / name).read_bytes() != (folder / name).read_bytes():
            (folder / name).unlink()
    if INDEX in names:
        _switch_to_shards(draft, folder)
    for name in names:
        if not _SHARD.fullmatch(name):
            (draft / name).replace(folder / name)  # type: ignore[arg-type]
    sync(folder)
    if WEIGHTS in names or INDEX in names:
        for name in set(names_in(folder)).difference(names):
            if name == INDEX or _SHARD.fullmatch(name):
                (folder / name).unlink()


def _switch_to_shards(draft: AnyPath, folder: AnyPath) -> None:
    """Point the folder's index at the draft's files, and then link those into the folder."""
    index = json.loads((draft / INDEX).read_bytes())
    shards = set(index["weight_map"].values())
    index["weight_map"] = {key: f"{draft.name}/{name}" for key, name in index["weight_map"].items()}
    write_at_once(folder / INDEX, json.dumps(index).encode(), draft / "index")
    (folder / WEIGHTS).unlink(missing_ok=True)
    sync(folder)
    for name in shards:
        (folder / name).unlink(missing_ok=True)
        try:
            (folder / name).hardlink_to(draft / name)
        except OSError:  # Mounted buckets have no hard links.
            sync(Path(shutil.copy(str(draft / name), str(folder / name))))


def _remove_drafts(folder: AnyPath) -> None:
    """Remove the drafts of exports that were cut short, but for one that the index still names."""
    with contextlib.suppress(OSError, CheckpointError):
        index = (folder / INDEX).read_bytes() if (folder / INDEX).is_file() else b""
        for name in names_in(folder):
            if name.startswith(_DRAFT) and name.encode() not in index:
                remove_tree(folder / name)
