"""The arithmetic in a LayoutError, and the nearest sizes that would fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping


def product(sizes: Mapping[str, int]) -> str:
    """
    >>> product({"tp": 2, "pp": 3})
    'tp·pp = 2·3 = 6'
    """
    return f"{'·'.join(sizes)} = {'·'.join(map(str, sizes.values()))} = {math.prod(sizes.values()):,}"


def divisors(number: int) -> list[int]:
    """Return all the divisors of a number, in rising order."""
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def nearest(
    total: int, wanted: Mapping[str, int], rest: str, describe: Callable[[dict[str, int]], str | None], most: int = 3
) -> list[str]:
    """Describe the factorings of `total` closest to `wanted`. Axis `rest` takes what the others leave.

    `describe` returns None for sizes that are no valid layout.
    """
    options: list[dict[str, int]] = [{}]
    for axis, size in wanted.items():
        if axis == rest:
            continue
        options = [
            {**option, axis: choice}
            for option in options
            for choice in sorted(divisors(total // math.prod(option.values())), key=lambda d: _gap(d, size))[:4]
        ]
    for option in options:
        option[rest] = total // math.prod(option.values())

    def distance(option: dict[str, int]) -> float:
        # Changing the remainder is cheap. Bringing in an axis that was not in use is dear.
        weights = {axis: 0.25 if axis == rest else 1 if size > 1 else 4 for axis, size in wanted.items()}
        return sum(weights[axis] * _gap(option[axis], size) for axis, size in wanted.items())

    found = [text for option in sorted(options, key=distance) if (text := describe(option))]
    return found[:most]


def _gap(size: int, wanted: int) -> float:
    """How far apart two sizes are, as a ratio."""
    return abs(math.log(size / wanted))
