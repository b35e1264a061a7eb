"""What the ranks find, and the one result that they make of it."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from raypar.util.messages import name_ranks

FindingKind = Literal["weight", "input", "output", "gradient", "nan"]


class Phase(enum.IntEnum):
    """When in a step a fault shows. A fault in an earlier phase may be the cause of all in the later ones."""

    WEIGHTS = 0
    FORWARD = 1
    BLOCK_GRADIENTS = 2
    BACKWARD = 3
    STORED_GRADIENTS = 4


class Finding(NamedTuple):
    """One fault that a rank has seen."""

    order: tuple[int, ...]  # Its phase, and then its place in that.
    kind: FindingKind
    module: str
    what: str
    advice: str
    error: float | None = None


@dataclass(frozen=True)
class Comparison:
    """What `nn.compare` returns, the same on every rank. It prints as a sentence.

    `module` is the path of the first that is wrong, or None. `kind` says how: in its "weight", "input", "output" or
    "gradient", or by making a "nan". `ranks` are those on which it is, and `error` the norm of the difference over that
    of the right value. With nothing wrong, that is the largest that rounding has made. `unchecked` has the blocks
    that could not be run whole, each with the reason.
    """

    module: str | None
    kind: FindingKind | None
    error: float | None
    ranks: Sequence[int]
    unchecked: Mapping[str, str]
    _text: str

    def __repr__(self) -> str:
        return self._text


class RankReport(NamedTuple):
    """All that one rank has found."""

    findings: Sequence[Finding]
    compared: frozenset[str]  # The names of blocks.
    largest_error: float
    unchecked: Mapping[str, str]


def conclude(reports: Sequence[RankReport]) -> Comparison:
    """Merge the ranks' reports into one result, which names the earliest finding."""
    unchecked = {path: why for report in reports for path, why in report.unchecked.items()}
    notes = [f"{path} could not be run whole, and is not checked: {why}" for path, why in list(unchecked.items())[:1]]
    notes += [f"Nor could {len(unchecked) - 1} other blocks."] * (len(unchecked) > 1)
    first = min(
        (finding for report in reports for finding in report.findings), key=lambda finding: finding.order, default=None
    )
    if first is None:
        largest = max(report.largest_error for report in reports)
        count = len(frozenset().union(*(report.compared for report in reports)))
        agreed = f"{count} sharded blocks agree with the whole ones, to {largest:.1g}. " if count else ""
        text = f"No difference found. {agreed}All copies of each weight are alike, and there is no NaN."
        return Comparison(None, None, largest, [], unchecked, "\n".join([text, *notes]))
    alike = {
        rank: finding.error
        for rank, report in enumerate(reports)
        for finding in report.findings
        if finding[1:4] == first[1:4]
    }
    error = max((difference for difference in alike.values() if difference is not None), default=None)
    amount = "" if error is None else f", by {error:.2g} of its norm,"
    text = f"{first.module or 'The model'}: {first.what}{amount} on {name_ranks(list(alike))}. {first.advice}"
    return Comparison(first.module, first.kind, error, list(alike), unchecked, "\n".join([text, *notes]))


def relative_error(given: Tensor, right: Tensor, floor: float = 0.0) -> float:
    """Return the norm of the difference over the norm of the right value.

    `floor` is a size for each element, below which a value is taken to be rounding. NaN counts as no difference.
    """
    if given.shape != right.shape:
        return float("inf")
    given, right = given.detach().float(), right.detach().float()
    difference = float((given - right).nan_to_num(0, 0, 0).norm())
    scale = max(float(right.nan_to_num(0, 0, 0).norm()), floor * right.numel() ** 0.5)
    return difference / scale if scale else float(difference > 0)
