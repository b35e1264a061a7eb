import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypar import Fields, UsageError
from raypar.layout.shares import weighted_bounds
from raypar.rows import batches as rows
from raypar.rows.columns import Rows
from raypar.rpc import codec

Pair = collections.namedtuple("Pair", "left right")


def shares(value, parts=2, **others):
    """As the ranks get them."""
    batch = rows.Batch({"batch": value, **others}, parts)
    return [codec.decode(codec.encode(batch.cut(*each)["batch"])) for each in batch.bounds()]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 40), st.integers(1, 9))
def test_cutting_and_joining_gives_the_batch_back(count, parts):
    batch = {
        "list": list(range(count)),
        "pair": Pair(torch.arange(count * 2).view(count, 2), np.arange(count)),
        "no": None,
    }
    bounds = rows.Batch({"batch": batch}, parts).bounds()
    lengths = [stop - start for start, stop in bounds]
    assert len(lengths) == parts and max(lengths) - min(lengths) <= 1
    joined = rows.join(shares(batch, parts))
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


@dataclasses.dataclass(frozen=True)
class Pixels:
    x: torch.Tensor
    count: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "x", self.x / 2)
        object.__setattr__(self, "count", len(self.x))


class Registered:
    def __init__(self, x):
        self.x = x


torch.utils._pytree.register_pytree_node(Registered, lambda it: ([it.x], None), lambda xs, _: Registered(*xs))


def containers():
    """Each holds the numbers 0 to 4, and comes with the function that reads them."""
    import datasets
    import pandas
    import pyarrow
    import tensordict
    import transformers

    x, numbers = torch.arange(5), list(range(5))
    by_key, by_name = (lambda it: it["x"].tolist()), (lambda it: it.x.tolist())
    yield Pixels(x * 2.0), by_name
    yield Registered(x), by_name
    yield collections.defaultdict(list, x=x), by_key
    yield transformers.BatchEncoding({"x": x}), by_key
    yield transformers.modeling_outputs.CausalLMOutput(logits=x), lambda it: it.logits.tolist()
    yield tensordict.TensorDict({"x": x, "in": {"y": x}}, batch_size=[5]), lambda it: [int(row["x"]) for row in it]
    yield tensordict.TensorDict({"x": x}), by_key
    yield pandas.DataFrame({"x": numbers}, index=numbers[::-1]), by_key
    yield pandas.Series(numbers), list
    yield pyarrow.table({"x": numbers}), lambda it: it["x"].to_pylist()
    yield pyarrow.record_batch({"x": numbers}), lambda it: it["x"].to_pylist()
    yield pyarrow.chunked_array([[0], [1, 2, 3, 4]]), lambda it: it.to_pylist()
    yield pyarrow.array(numbers), lambda it: it.to_pylist()
    shuffled = datasets.Dataset.from_dict({"x": numbers[::-1]}).select(numbers[::-1])
    yield shuffled.with_format("torch"), lambda it: [row["x"].item() for row in it]
    yield np.ma.masked_array([0, 1, 2, 3, 9], [0, 0, 0, 0, 1]), lambda it: it.filled(4).tolist()
    yield (torch.zeros(5, 3), x), lambda it: it[1].tolist()
    yield ({"x": x}, list("abcde"), x), lambda it: it[0]["x"].tolist()


def test_containers_keep_their_types_and_every_row():
    for batch, read in containers():
        halves = shares(batch)
        assert [read(each) for each in halves] == [[0, 1, 2], [3, 4]], type(batch)
        for joined in (rows.join(halves), rows.join(shares(batch, 7))):
            assert read(joined) == [0, 1, 2, 3, 4] and {type(each) for each in (joined, *halves)} == {type(batch)}
    assert [each.count for each in shares(Pixels(torch.ones(5)))] == [3, 2]


def test_a_share_of_a_table_travels_without_the_rest():
    import pyarrow

    table = pyarrow.table({"x": np.arange(10**5)})
    assert codec.encode(rows.Batch({"table": table}, 10).cut(0, 10**4)).size < table.nbytes / 5


def test_a_list_or_tuple_is_plainly_rows_or_fields_or_is_refused():
    x, y = torch.ones(6, 3), torch.arange(6)
    assert shares(("a", "b", "c")) == [("a", "b"), ("c",)] and shares(([1, 2], [3, 4])) == [([1, 2],), ([3, 4],)]
    for as_rows in ((y, y[:4]), x.unbind(), Rows([y, y]), Rows([x, y])):
        assert [len(each) for each in shares(as_rows)] == [len(as_rows) // 2] * 2
    for as_fields in ((x, y), [x, y], (y, y * 1.0), Fields([y, y])):
        assert [[len(field) for field in each] for each in shares(as_fields)] == [[3, 3]] * 2
    for ambiguous in ((y, y), [y, y], [tuple("abcdef")] * 2):
        with pytest.raises(UsageError, match="of 2 arrays of 6 rows each, which could be"):
            shares(ambiguous)
    assert len(shares((y, y), 1)[0]) == 2
    assert [len(each[0]) for each in shares((y, y), six=y)] == [3, 3]
    assert [len(each[0]) for each in shares((y, y), two=[0, 1])] == [6, 6]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 1000), max_size=9), st.integers(1, 4))
def test_no_other_contiguous_shares_have_a_lighter_heaviest(weights, parts):
    def heaviest(edges):
        return max(sum(weights[start:stop]) for start, stop in itertools.pairwise(edges))

    bounds = weighted_bounds(weights, parts)
    assert [row for each in bounds for row in range(*each)] == list(range(len(weights))) and len(bounds) == parts
    assert sum(start < stop for start, stop in bounds) == min(parts, len(weights))
    cuts = itertools.combinations_with_replacement(range(len(weights) + 1), parts - 1)
    assert heaviest([0, *(stop for _, stop in bounds)]) == min(heaviest([0, *each, len(weights)]) for each in cuts)


@pytest.mark.parametrize("weights", [len, lambda it: [1], lambda it: [1, -1], lambda it: [1, float("nan")]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(UsageError, match="for each of the 2 rows"):
        rows.Batch({"x": ["a", "b"]}, 2).bounds(weights)
