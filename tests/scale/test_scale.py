"""A sample of `make test-scale`, without its times."""

import pytest

from tests.scale import limits

pytestmark = pytest.mark.launches


def test_eight_billion_parameters_stay_within_the_limits():
    found = list(limits.run(limits.SMALL))
    assert [costs["phase"] for costs in found] == list(limits.ALL)
    assert [fault for costs in found for fault in limits.excesses(limits.SMALL, costs)] == []
    assert found[-1]["rounds"] > 100 and found[-1]["device"] > 16 << 30


def test_the_optimizer_of_256_replicas_has_fewer_operations_than_the_model_has_tensors():
    *_, costs = limits.run(limits.WIDE)
    assert 0 < costs["collectives"] < 30 and 0 < costs["operations"] < 30
