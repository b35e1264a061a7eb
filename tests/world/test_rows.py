import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypar import UsageError
from raypar.layout.shares import share_bounds
from raypar.world.dispatch import rows

Pair = collections.namedtuple("Pair", "left right")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 40), st.integers(1, 9))
def test_cutting_and_joining_gives_the_batch_back(count, parts):
    batch = {
        "list": list(range(count)),
        "pair": Pair(torch.arange(count * 2).view(count, 2), np.arange(count)),
        "no": None,
    }
    bounds = share_bounds(rows.count_rows({"batch": batch}), parts)
    lengths = [stop - start for start, stop in bounds]
    assert len(lengths) == parts and max(lengths) - min(lengths) <= 1
    joined = rows.join([rows.cut(batch, *bound) for bound in bounds])
    assert (joined["list"], joined["no"]) == (batch["list"], None)
    assert torch.equal(joined["pair"].left, batch["pair"].left)
    assert np.array_equal(joined["pair"].right, batch["pair"].right)


def test_an_empty_share_does_not_change_the_type_or_shape():
    joined = rows.join([torch.ones(2, 3, dtype=torch.int64), torch.empty(0), None, []])
    assert (joined.shape, joined.dtype) == ((2, 3), torch.int64)


def test_dataclasses_are_joined_field_by_field():
    Result = dataclasses.make_dataclass("Result", ["labels"])
    assert rows.join([Result(["a"]), Result(["b"])]) == Result(["a", "b"])


@pytest.mark.parametrize(
    "parts",
    [[1.0, 2.0], ["a", "b"], [torch.tensor(1.0)] * 2, [torch.ones(1, 2), torch.ones(1, 3)], [{"a": [1]}, {"b": [1]}]],
)
def test_what_has_no_rows_is_not_joined(parts):
    with pytest.raises(UsageError, match='join="list"'):
        rows.join(parts)
