import httpx
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import raypar
from raypar.world.discovery import names


def worlds(app):
    return [raypar.attach(name) for name in names() if name.startswith(f"serve.{app}.")]


def reservations(app):
    groups = ray.util.placement_group_table().values()
    return [each for each in groups if f"::{app}#" in each["name"] and each["state"] != "REMOVED"]


def metric(name, **labels):
    """The sum of what Ray's metrics endpoint shows."""
    address = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
    page = httpx.get(address, headers=get_auth_headers_if_auth_enabled({}), timeout=30).raise_for_status()
    samples = [each for family in text_string_to_metric_families(page.text) for each in family.samples]
    found = [each.value for each in samples if each.name == f"ray_{name}" and labels.items() <= each.labels.items()]
    return sum(found) if found else None
