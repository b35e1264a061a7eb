"""Sorting the tests by what they start, so that the quick ones can run alone and the shared world is launched once."""

import pytest

TIERS = ("unit", "quick", "all")
# Fixtures that start processes beyond the shared world's.
LAUNCHING = {"local_ray", "worlds", "address", "cluster", "pair", "other", "kernel", "start"}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="all", help="unit: no Ray; quick: also the one shared world")
    parser.addoption("--long", action="store_true", help="run the sweeps whole, and not only a sample of each")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        in_tier = tier_of(item) <= TIERS.index(config.getoption("tier"))
        return in_tier and (config.getoption("long") or not item.get_closest_marker("long"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # A test that needs a cluster of its own ends the shared Ray, so those go last.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: (tier_of(item), "cluster" in item.fixturenames))


def tier_of(item):
    if LAUNCHING.intersection(item.fixturenames) or item.get_closest_marker("launches"):
        return 2
    return int("shared" in item.fixturenames)


@pytest.fixture
def long(request):
    """Whether a sweep is to run whole."""
    return request.config.getoption("long")
