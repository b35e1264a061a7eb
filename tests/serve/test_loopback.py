"""A change in Serve must not put a loopback Ray's replicas on the network."""

import pytest
import ray
from ray.serve._private import replica

import raypar
from raypar.patches import installer
from raypar.serve.loopback import keep_on_loopback


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setattr(installer, "_originals", {})
    monkeypatch.setattr(installer, "_missing", [])
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


@pytest.mark.parametrize("asked", ["[::]:0", "0.0.0.0:0", ":0"])
def test_any_address_that_serve_asks_for_becomes_the_nodes(monkeypatch, asked):
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    keep_on_loopback()
    assert replica.add_port_to_grpc_server(None, asked) == "127.0.0.1:0"


def test_a_replica_does_not_start_if_serve_cannot_be_patched(monkeypatch):
    monkeypatch.delattr(replica, "add_port_to_grpc_server")
    with pytest.warns(), pytest.raises(raypar.RayparError, match=r"lacks .*add_port_to_grpc_server"):
        keep_on_loopback()
