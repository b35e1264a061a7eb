"""Bringing an export from an object store to this node's disk, where transformers and safetensors can read it."""

from __future__ import annotations

import fcntl
import hashlib
import os
import posixpath
import re
import shutil
import time
from pathlib import Path

from raypar.errors import CheckpointError
from raypar.storage.folders import locked
from raypar.storage.paths import PathOrUrl, RemotePath, path_of

UNUSED_SECONDS = 3600  # After which the copy of an earlier export at the same URL is removed.
_NOT_THE_MODELS = re.compile(r"(checkpoint-\d+|save-\w+|runs)/")
_INDEX = "model.safetensors.index.json"


def local_copy(name: PathOrUrl) -> str:
    """Return a model's name or folder as it is, or for a URL a folder with its files. A node downloads them once."""
    if not isinstance(remote := path_of(name), RemotePath):
        return name if isinstance(name, str) and ":/" not in name else str(remote)
    from huggingface_hub import cached_assets_path

    copies: Path = cached_assets_path("raypar", "exports", _digest(remote))
    with locked(copies, fcntl.LOCK_EX):
        files = _versions(remote)
        if not (folder := copies / _digest(files)).exists():
            shutil.rmtree(draft := copies / "draft", ignore_errors=True)
            for file in files:
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                with (remote / file).reached("read") as (store, path):
                    store.get_file(path, str(draft / file))
            if _versions(remote) != files:
                raise CheckpointError(
                    f"{remote} has changed while it was read. Load it again once its export has ended."
                )
            draft.rename(folder)
        os.utime(folder)
        for other in copies.iterdir():
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    return str(folder)


def _versions(remote: RemotePath) -> dict[str, str]:
    """List an export's files, each with a text that changes when it does."""
    with remote.reached("list") as (store, root):
        found = store.find(root, maxdepth=2, detail=True)
    # An export that was cut short may have left its files in a hidden folder, which its index then names.
    index = (remote / _INDEX).read_bytes() if posixpath.join(root, _INDEX) in found else b""
    files = {
        name: repr(sorted((key, str(value)) for key, value in facts.items() if key != "atime"))
        for path, facts in sorted(found.items())
        if not (name := posixpath.relpath(path, root)).startswith(".") or (".." not in name and name.encode() in index)
        if not _NOT_THE_MODELS.match(name) and not path.endswith("/")
    }
    if not any(name.endswith(".safetensors") for name in files):
        raise CheckpointError(f"{remote} holds no safetensors. Give the URL that nn.export was given.")
    return files


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
