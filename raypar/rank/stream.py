"""A generator on a rank, advanced one step per call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from raypar.rank.modes import Autocast, read_autocast, write_autocast


class RankStream:
    """Keeps a generator's torch modes to itself.

    Other calls run between its steps. Without this, a `with torch.no_grad():` around a `yield` would apply to them.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._modes = self._read()

    def advance(self, end: Any) -> Any:
        """The next value, or `end`."""
        with self._own_modes():
            return next(self._iterator, end)

    def close(self) -> None:
        with self._own_modes():
            getattr(self._iterator, "close", lambda: None)()

    @contextlib.contextmanager
    def _own_modes(self) -> Iterator[None]:
        outer = self._read()
        with torch.inference_mode(self._modes[0]):  # Leaving this guard also undoes one that the generator holds.
            self._write(self._modes)
            try:
                yield
            finally:
                self._modes = self._read()
        self._write(outer)

    def _read(self) -> tuple[bool, bool, Autocast]:
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), read_autocast()

    def _write(self, modes: tuple[bool, bool, Autocast]) -> None:
        torch.set_grad_enabled(modes[1])
        write_autocast(modes[2])
