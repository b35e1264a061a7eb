"""Following IPython's `%autoreload` on the ranks."""

from __future__ import annotations

import time
from typing import Any

from raypar.protocol.calls import Run, Task
from raypar.rpc import codec
from raypar.rpc.module_reload import edited_modules, refresh
from raypar.world.dispatch.job import Alike, Job


class Reloads:
    """Tells when a notebook's edited modules must be run again on the ranks."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._since = time.time()
        self._cell: int | None = None

    def due(self) -> Job | None:
        """The call to make before a cell's first other one, while autoreload is on."""
        if self._cell == self._shell.execution_count:
            return None
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        if magics is None or not magics._reloader.enabled:
            return None
        self._cell = self._shell.execution_count
        payload = codec.encode((refresh, (dict(edited_modules(self._since)), self._since), {}))
        return Job("autoreload", Alike(Task("autoreload", "", Run(None), [payload])))
