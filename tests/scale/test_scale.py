"""A sample of `make test-scale`, without its times."""

import pytest

from tests.scale import limits

pytestmark = pytest.mark.launches


def test_eight_billion_parameters_stay_within_the_limits():
    found = list(limits.run(limits.SMALL))
    assert [costs["phase"] for costs in found] == list(limits.ALL)
    assert [fault for costs in found for fault in limits.excesses(limits.SMALL, costs)] == []
    assert found[-1]["rounds"] > 100 and found[-1]["device"] > 16 << 30


def test_the_optimizer_has_a_few_operations_for_each_tensor_among_256_replicas():
    *_, costs = limits.run(limits.WIDE)
    tensors = 291
    assert tensors < costs["operations"] < 8 * tensors and costs["collectives"] < tensors / 4
