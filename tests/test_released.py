"""A program written for the release at 5ea923c finds every name, argument and flag. `tests/serve` covers its routes."""

import json
import pickle
from pathlib import Path

import pytest

import raypar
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


def test_errors_and_ranks_that_the_release_pickled_still_open():
    """The file has (the value pickled, its class's name, its text, its fields' repr, its cause's repr) for each."""
    stored = pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())
    for data, name, text, fields, cause in stored:
        value = pickle.loads(data)
        own = {key: each for key, each in vars(value).items() if key != "_original"}  # That is the cause.
        assert (type(value).__name__, str(value), repr(own)) == (name, text, fields)
        assert repr(getattr(value, "__cause__", None)) == cause
    errors = {
        name for name in raypar.__all__ if f"raypar.{name}" in RELEASED and name.endswith(("Error", "Died", "Timeout"))
    }
    assert {name for _, name, *_ in stored} >= errors | {"Cancelled", "RankInfo", "Layout"}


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
