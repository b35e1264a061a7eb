"""raypar's files in Ray's log folder."""

from __future__ import annotations

import logging
import os
from logging.handlers import RotatingFileHandler

from raypar.patches import ray_internals

MOST_BYTES = 8 << 20


def log_path(name: str) -> str:
    """Return the path of a file in Ray's log folder, on this process's node."""
    return os.path.join(ray_internals.global_worker.node.get_logs_dir_path(), f"raypar-{name}")


def log_to_file(name: str) -> None:
    """For a process that runs no user code: write what raypar logs in it to a file, and nowhere else."""
    handler = RotatingFileHandler(log_path(name), maxBytes=MOST_BYTES, backupCount=1, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("raypar")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
