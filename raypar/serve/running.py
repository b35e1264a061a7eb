"""Running an application from a script or a notebook."""

from __future__ import annotations

import socket
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from raypar.cluster.embedded import ensure_ray
from raypar.errors import UsageError

HOST, PORT = "127.0.0.1", 8000


def run(
    app: serve.Application, *, host: str | None = None, port: int | None = None, **options: Any
) -> DeploymentHandle:
    """`ray.serve.run`, on the Ray that `launch` would use: with none running, an embedded one.

    If Serve is not running yet, it listens on `host` and `port`, by default 127.0.0.1:8000.
    """
    start(host, port)
    return serve.run(app, **options)


def start(host: str | None, port: int | None, **options: Any) -> bool:
    """Whether Serve had to be started. It has one address for a whole cluster, and would ignore another."""
    ensure_ray()
    if (client := _get_global_client(raise_if_no_controller_running=False)) is not None:
        running = client.http_config
        if host not in (None, running.host) or port not in (None, running.port):
            raise UsageError(
                f"Serve is running on this cluster already. Use its host {running.host} and port {running.port}."
            )
        return False
    host, port = host or HOST, port or PORT
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port or host.") from None
    serve.start(http_options={"host": host, "port": port}, **options)
    return True
