"""Helpers for testing parallel code.

`plugin` is the pytest plugin, and `utils` has the `Utils` of Megatron's tests. pytest loads this package in every run,
so torch is imported only on use.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["Utils"]

if TYPE_CHECKING:
    from raypar.testing.utils import Utils
else:

    def __getattr__(name: str) -> Any:
        if name != "Utils":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from raypar.testing.utils import Utils

        return Utils
