"""What checkpoints and exports both need of a folder: locks, and writes that outlast a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(path: Path, how: int) -> Iterator[bool]:
    """Hold a lock of `flock`'s on a file or a folder, and say whether it was free. It ends with the process.

    A file system that has no locks leaves them all free.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield _try_lock(descriptor, how)
    finally:
        _try_lock(descriptor, fcntl.LOCK_UN)  # A DataLoader's workers may have inherited the descriptor.
        os.close(descriptor)


def write_durably(file: Path, data: bytes) -> None:
    """Write a file, and wait until it is on the disk."""
    file.write_bytes(data)
    sync(file)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
