"""Pickling a handle without giving up its object, which would otherwise stay on the ranks until the world closes."""

from __future__ import annotations

import contextvars
import pickle
from collections.abc import Callable
from typing import Any

is_lending = contextvars.ContextVar("is_lending", default=False)


class Loan:
    """Unpickles as `value`. The handles in that work for as long as this process has the loan, or the handles."""

    def __init__(self, value: Any, dumps: Callable[[Any], bytes]) -> None:
        self._value = value
        self._dumps = dumps

    def __deepcopy__(self, memo: Any) -> Loan:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        context = contextvars.copy_context()
        context.run(is_lending.set, True)
        return pickle.loads, (context.run(self._dumps, self._value),)
