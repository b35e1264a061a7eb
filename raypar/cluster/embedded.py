"""Finding the Ray to use, or starting a private one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import ray

from raypar import patches
from raypar.errors import UsageError
from raypar.patches.ray_internals import constants, services
from raypar.util.tracebacks import current_shell

EMBEDDED_LABEL = "raypar-embedded"
_CLUSTER = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
LOOPBACK = (
    ("RAY_USAGE_STATS_ENABLED", "0"),
    ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),  # On Linux too, this makes the node's address 127.0.0.1.
)


def ensure_ray() -> None:
    """Use the Ray that this process, `RAY_ADDRESS` or `ray start` has set up. With none, start an embedded one."""
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local") or _started_here():
        connect()
    elif threading.current_thread() is threading.main_thread():
        start_embedded()
    else:
        # Linux ends Ray's processes when the thread that started them ends. So use one that never does.
        started: Future[None] = Future()

        def keep_ray() -> None:
            try:
                start_embedded()
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(None)
                threading.Event().wait()

        threading.Thread(target=keep_ray, name="raypar-ray", daemon=True).start()
        started.result()


def connect(address: str | None = None) -> None:
    """Join a running Ray, and never start one."""
    address = (
        address or os.environ.get("RAY_ADDRESS") or _started_here() or next(iter(services.find_gcs_addresses()), None)
    )
    if address is None:
        raise UsageError("No Ray is running on this machine. Set RAY_ADDRESS to the cluster's address.")
    # Ray swaps a loopback address for the machine's outside one, where an embedded Ray does not listen.
    local = address.startswith("127.") and address in services.find_gcs_addresses()
    with patches.replaced(_CLUSTER, constants.ENABLE_RAY_CLUSTER and not local):
        ray.init(address, logging_level=logging.ERROR)


def start_embedded(**init: Any) -> None:
    """Start Ray on loopback, with no usage statistics and no dashboard."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        for name, value in LOOPBACK:
            stack.enter_context(_variable(name, value))
        stack.enter_context(patches.replaced(_CLUSTER, False))  # It was read at import.
        stack.enter_context(patches.replaced("ray._private.node:Node.start_api_server", lambda *args, **kwargs: None))
        ray.init("local", include_dashboard=False, labels={EMBEDDED_LABEL: "1"}, logging_level=logging.ERROR, **init)
    if hasattr(current_shell(), "kernel") and threading.current_thread() is threading.main_thread():
        # Jupyter ends a kernel that has child processes by SIGTERM, for which Ray's handler prints a crash's stack.
        signal.signal(signal.SIGTERM, on_sigterm)


def _started_here() -> str | None:
    """The address that `ray start` left on this machine, unless that Ray is gone."""
    services.find_gcs_addresses.cache_clear()
    address = services.find_bootstrap_address(None)
    return address if address and (services.find_gcs_addresses() or services.find_node_ids()) else None


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for a block."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
