from types import SimpleNamespace

import pytest

from raypar import Layout
from raypar.coordinator.lifecycle.smaller_layouts import smaller_layouts


@pytest.mark.parametrize(
    ("layout", "min_dp", "footprint", "expected"),
    [
        ("tp=2,dp=3", 1, 0.1, ["tp=2,dp=2", "tp=2", "dp=1"]),
        ("tp=2,dp=3", 2, 0.1, ["tp=2,dp=2", "dp=2"]),
        ("tp=4", 1, 0.6, ["tp=3"]),
        ("pp=4", 1, 0.4, ["pp=3", "pp=2"]),
        ("tp=2,pp=2", 1, 0.4, ["tp=2", "pp=2"]),
        ("tp=4", 1, 0.9, []),
    ],
)
def test_dp_drops_first_and_then_tp_or_pp_while_the_model_fits(layout, min_dp, footprint, expected):
    layout = Layout.parse(layout)._plain()
    snapshot = SimpleNamespace(layout=layout, parts=[SimpleNamespace(footprint=footprint)])
    assert smaller_layouts(layout, min_dp, snapshot) == [Layout.parse(each)._plain() for each in expected]
