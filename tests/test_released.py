"""A program written for the release at aa62811 finds every name, argument and flag that its docs showed."""

import json
from pathlib import Path

import pytest

from tests.released import interface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def still_fits(old, new):
    """Whether every call that `old` took means the same to `new`."""
    if old is None or new is None:
        return old is None
    by_place = [[each for each in side if each[1].startswith("POSITIONAL")] for side in (old, new)]
    added = [each for each in new if each not in old]
    return (
        all(each in new for each in old)
        and by_place[1][: len(by_place[0])] == by_place[0]
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_nothing_that_was_released_is_gone_or_changed():
    now = interface()
    assert {
        name: now.get(name) for name, old in RELEASED.items() if name not in now or not still_fits(old, now[name])
    } == {}


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "0"]], True),
        ([A, B, ["c", "KEYWORD_ONLY", None]], False),
        ([A, ["c", "POSITIONAL_OR_KEYWORD", "0"], B], False),
        ([A, [*B[:2], "2"]], False),
        ([A], False),
    ],
)
def test_what_counts_as_a_change(new, fits):
    assert still_fits([A, B], new) == fits
