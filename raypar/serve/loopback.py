"""Keeping a replica of a loopback Ray off the network."""

from __future__ import annotations

from typing import Any

import ray

from raypar import patches

_ANY_PORT_ANYWHERE = "[::]:0", "0.0.0.0:0", ":0"


def keep_on_loopback() -> None:
    """Have Serve bind this replica's gRPC port to the node's address, if that is loopback.

    Serve opens the port after the constructor. If it cannot be redirected, this raises, and the replica does not start.
    """
    host = ray.util.get_node_ip_address()

    def binding_to_host(original: Any) -> Any:
        def add_port(server: Any, address: str, *args: Any, **kwargs: Any) -> Any:
            return original(server, f"{host}:0" if address in _ANY_PORT_ANYWHERE else address, *args, **kwargs)

        return add_port

    if host.startswith("127."):
        patches.wrap("grpc.aio._server:Server.add_insecure_port", binding_to_host)
        patches.wrap("grpc.aio._server:Server.add_secure_port", binding_to_host)
