"""Keeping a replica of a loopback Ray off the network."""

from __future__ import annotations

from typing import Any

import ray

from raypar import patches


def keep_on_loopback() -> None:
    """Have Serve bind this replica's gRPC port to the node's address, if that is loopback.

    Serve opens the port after the constructor. If it cannot be redirected, this raises, and the replica does not start.
    """
    host = ray.util.get_node_ip_address()

    def binding_to_host(original: Any) -> Any:
        return lambda server, address: original(server, f"{host}:{address.rpartition(':')[2]}")

    if host.startswith("127."):
        patches.wrap("ray.serve._private.replica:add_port_to_grpc_server", binding_to_host)
