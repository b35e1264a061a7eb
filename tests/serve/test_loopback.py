"""A change in Serve must not put a loopback Ray's replicas on the network."""

import pytest
import ray
from grpc.aio._server import Server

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
    for name in ("add_insecure_port", "add_secure_port"):
        monkeypatch.setattr(Server, name, lambda server, address, *credentials: address)
    keep_on_loopback()
    assert Server.add_insecure_port(None, asked) == Server.add_secure_port(None, asked, None) == "127.0.0.1:0"


def test_a_replica_does_not_start_if_serve_cannot_be_patched(monkeypatch):
    monkeypatch.setattr(Server, "add_insecure_port", None)
    with pytest.warns(), pytest.raises(raypar.RayparError, match=r"lacks .*add_insecure_port"):
        keep_on_loopback()
