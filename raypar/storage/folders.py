"""What checkpoints and exports need of a folder, on a disk or in an object store: locks, and writes that outlast a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from raypar.storage.paths import AnyPath, PathOrUrl, RemotePath, path_of


@contextlib.contextmanager
def locked(path: AnyPath, how: int) -> Iterator[bool]:
    """Hold a lock of `flock`'s on a file or a folder, and say whether it was free. It ends with the process.

    An object store, or a file system that has no locks, leaves them all free.
    """
    if isinstance(path, RemotePath):
        yield True
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield _try_lock(descriptor, how)
    finally:
        _try_lock(descriptor, fcntl.LOCK_UN)  # A DataLoader's workers may have inherited the descriptor.
        os.close(descriptor)


def names_in(folder: AnyPath) -> list[str]:
    """List a folder, which may be missing."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_range(file: AnyPath, start: int, length: int) -> bytes:
    if isinstance(file, RemotePath):
        return file.read_bytes(start, start + length)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)


def write_durably(file: AnyPath, data: bytes) -> None:
    """Write a file, and wait until it is on the disk."""
    file.write_bytes(data)
    sync(file)


def write_at_once(file: AnyPath, data: bytes, draft: AnyPath) -> None:
    """Write a file so that no reader sees a part of it: on a disk by renaming `draft`. An object appears whole anyway."""
    if isinstance(file, RemotePath):
        return file.write_bytes(data)
    write_durably(draft, data)
    draft.replace(file)
    sync(file.parent)


def sync(path: AnyPath) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(path: PathOrUrl) -> Iterator[Path]:
    """Give a folder for a library that writes only to disks. For a URL it is a temporary one, which is then uploaded."""
    if isinstance(folder := path_of(path), Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="raypar-") as local:
        yield Path(local)
        upload(Path(local), folder)


def upload(source: Path, target: RemotePath) -> None:
    """Copy a file, or a folder with all in it."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for name in names_in(source):
            upload(source / name, target / name)
        return
    with target.reached("write") as (store, path):
        store.put_file(str(source), path)


def remove_tree(path: AnyPath) -> None:
    """Remove a file, or a folder with all in it."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    for name in names_in(path):
        remove_tree(path / name)
    path.rmdir()


def _try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
