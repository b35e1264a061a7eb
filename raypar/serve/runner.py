"""Running an application from a script or a notebook."""

from __future__ import annotations

import socket
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from raypar.cluster.embedded import ensure_ray
from raypar.errors import RayparError, UsageError
from raypar.patches import ray_internals

HOST, PORT = "127.0.0.1", 8000


def run(
    app: serve.Application, *, host: str | None = None, port: int | None = None, **options: Any
) -> DeploymentHandle:
    """`ray.serve.run`, on the Ray that `launch` would use: with none running, an embedded one.

    If Serve is not running yet, it listens on `host` and `port`, by default 127.0.0.1:8000.
    """
    start(host, port)
    return deploy_now(app, **options)


def deploy_now(app: serve.Application, **options: Any) -> DeploymentHandle:
    """Call `serve.run`, and raise the cause of a failure. Serve's own error only says which deployment has failed."""
    try:
        return serve.run(app, **options)
    except RuntimeError as error:
        status = serve.status().applications.get(options.get("name", "default"))
        causes = (
            [deployment.message for deployment in status.deployments.values() if deployment.message] if status else []
        )
        if not causes:
            raise
        raise _NotDeployed(f"{error}\n{causes[0]}") from None


def listening_host() -> str | None:
    host: str | None = ray_internals.serve_client().http_config.host
    return host


class _NotDeployed(RayparError, RuntimeError):
    """Serve's own error is a RuntimeError."""


def start(host: str | None, port: int | None, **options: Any) -> bool:
    """Start Serve, and return whether that was needed. It has one address for a whole cluster, and would ignore another."""
    ensure_ray()
    if (client := ray_internals.serve_client(required=False)) is not None:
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
