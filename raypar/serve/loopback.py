"""Keeping a replica of a loopback Ray off the network."""

from __future__ import annotations

from typing import Any

import ray
from ray.serve._private import replica as ray_replica

from raypar.errors import RayparError
from raypar.private import TESTED


def keep_on_loopback() -> None:
    """After a replica's constructor, Serve opens a gRPC port on every interface, even where all of Ray is on loopback.

    This makes it use the node's address. If that cannot be done, the replica does not start.
    """
    host = ray.util.get_node_ip_address()
    if not host.startswith("127."):
        return
    bind = getattr(ray_replica, "add_port_to_grpc_server", None)
    if bind is None:
        raise RayparError(
            f"With Ray {ray.__version__}, raypar cannot keep this replica from listening on every network interface, "
            f"so it does not start. On every node: pip install 'ray{TESTED['ray']}'"
        )

    def bind_to_host(server: Any, address: str) -> Any:
        return bind(server, f"{host}:{address.rpartition(':')[2]}")

    ray_replica.add_port_to_grpc_server = bind_to_host
