"""The paths that users give for what raypar writes and reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from raypar.errors import UsageError


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return the user's path as a `Path`.

    Raises for a URL, which would become a folder of this machine. `Path` has made one slash of a URL's two.
    """
    if scheme := re.match(r"(?:\w+::)*([A-Za-z][\w+.-]*):/", os.fspath(path)):
        raise UsageError(f"This path is a URL, of {scheme[1]}, but raypar takes only paths on a file system. Mount it.")
    return Path(path)
