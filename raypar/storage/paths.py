"""The paths and URLs that users give for what raypar writes and reads."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from raypar.errors import CheckpointError, RayparError, UsageError, describe_exception

_URL = re.compile(r"(?P<chain>(?:\w+::)*)(?P<scheme>[A-Za-z][\w+.-]*):/")
_SECRETS = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")  # A password, or a query with a signature.


class _Stat(NamedTuple):
    st_size: int


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or a folder behind fsspec, with those methods of `Path` that raypar needs.

    fsspec's own `exists` is False when the server fails, and a run would then start afresh over its checkpoint. These raise.
    """

    root: str  # The URL that the user gave, which may hold credentials.
    parts: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.root, (*self.parts, *name.split("/")))

    def __repr__(self) -> str:
        return "/".join([_SECRETS.sub("", self.root).rstrip("/"), *self.parts])

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> RemotePath:
        if self.parts:
            return RemotePath(self.root, self.parts[:-1])
        return RemotePath(posixpath.dirname(self.root.rstrip("/")))

    def absolute(self) -> RemotePath:
        return self

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> _Stat:
        with self.reached("read") as (store, path):
            return _Stat(store.info(path)["size"])

    def iterdir(self) -> Iterator[RemotePath]:
        with self.reached("list") as (store, path):
            found = {posixpath.relpath(entry, path) for entry in store.ls(path, detail=False)}
        return (self / name for name in sorted(found - {"."}))

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self.reached("read") as (store, path):
            return store.cat_file(path, start=start, end=end)  # type: ignore[no-any-return]

    def write_bytes(self, data: bytes) -> None:
        with self.reached("write") as (store, path):
            store.pipe_file(path, data)

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        with self.reached("read" if "r" in mode else "write") as (store, path), store.open(path, mode) as stream:
            yield stream

    def touch(self, exist_ok: bool) -> None:
        if not exist_ok and self.exists():
            raise FileExistsError(str(self))
        self.write_bytes(b"\n")

    def hardlink_to(self, source: Any) -> None:
        """Copy a file of the same store to this path, on the server."""
        with source.reached("read") as (_, origin), self.reached("write") as (store, path):
            store.cp_file(origin, path)

    def replace(self, target: Any) -> None:
        target.hardlink_to(self)
        self.unlink()

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), self.reached("remove") as (store, path):
            store.rm_file(path)

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        with self.reached("write") as (store, path):
            if path.startswith("/"):  # An object store has no folders, and fsspec would make a mistyped bucket.
                store.makedirs(path, exist_ok=exist_ok)

    def rmdir(self) -> None:
        with self.reached("remove") as (store, path):
            if path.startswith("/"):
                store.rmdir(path)

    @contextlib.contextmanager
    def reached(self, verb: str) -> Iterator[tuple[Any, str]]:
        """Give fsspec's file system and the path in it. What fails in the block is an error without the credentials."""
        import fsspec

        try:
            store, path = fsspec.url_to_fs(self.root)
            store.invalidate_cache()  # Other ranks write there too.
            yield store, posixpath.join(path, *self.parts).rstrip("/")
        except RayparError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and verb != "write":
                raise FileNotFoundError(f"There is no {self}") from None
            raise CheckpointError(
                f"Cannot {verb} {self}: {_SECRETS.sub('', describe_exception(error)).rstrip('.')}. Check the URL, and "
                "that every node has fsspec's package for it, such as s3fs, and the credentials."
            ) from None

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), self.reached("read") as (store, path):
            return store.info(path)["type"]  # type: ignore[no-any-return]
        return None


AnyPath = Path | RemotePath
PathOrUrl = str | os.PathLike[str] | RemotePath


def path_of(path: PathOrUrl) -> AnyPath:
    """Return the user's path as a `Path`, or their URL as a `RemotePath`."""
    if isinstance(path, RemotePath):
        return path
    if not (url := _URL.match(text := os.fspath(path))):
        return Path(text)
    if url["chain"]:
        raise UsageError(f"A cache in front of a URL would hide what other ranks write. Leave out {url['chain']}")
    if url["scheme"] in ("file", "local"):
        return Path("/", text[url.end() :].lstrip("/"))
    return RemotePath(f"{url[0]}/{text[url.end() :].removeprefix('/')}")  # `Path` makes one slash of a URL's two.


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return the user's path as a `Path`. Raises for a URL, which would become a folder of this machine."""
    if isinstance(found := path_of(path), RemotePath):
        raise UsageError(f"{found} is a URL, but this takes only a path on a file system. Mount it, or copy it.")
    return found
