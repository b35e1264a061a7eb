"""The pytest plugin: `@pytest.mark.raypar("tp=2")` runs a test's body on every rank of a world that is reused."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from raypar.errors import PlacementError, RankError, RayparError

if TYPE_CHECKING:
    from raypar.world.world import World


class Worlds:
    """One world for each number of ranks and set of launch options. Layouts of one size share it."""

    def __init__(self) -> None:
        self._worlds: dict[str, World] = {}

    def get(self, layout: Any = "dp=1", **options: Any) -> World:
        """Return a world of this layout, which is launched if none of its size is running."""
        from raypar.layout.model import as_layout
        from raypar.world.launch import launch

        layout = as_layout(layout)
        key = repr((layout.world_size, sorted(options.items())))
        if key in self._worlds:
            with contextlib.suppress(RayparError):
                return self._worlds[key].with_layout(layout)
            self._worlds.pop(key).close()  # An earlier test killed it.
        try:
            self._worlds[key] = launch(layout, **options)
        except PlacementError:
            if not self._worlds:
                raise
            self.close()
            self._worlds[key] = launch(layout, **options)
        return self._worlds[key]

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()


_WORLDS = pytest.StashKey[Worlds]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "raypar(layout, **launch_options): run the test's body on every rank of a world")
    worlds = config.stash[_WORLDS] = Worlds()
    config.add_cleanup(worlds.close)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    mark = pyfuncitem.get_closest_marker("raypar")
    if mark is None:
        return None
    __tracebackhide__ = True
    world = pyfuncitem.config.stash[_WORLDS].get(*mark.args, **mark.kwargs)
    fixtures = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    try:
        with _by_value(pyfuncitem.module):
            early = next(filter(None, world.run(_run_test, pyfuncitem.obj, fixtures)), None)
    except RankError as error:
        failure = error
    else:
        if early:
            getattr(pytest, early[0])(early[1])
        return True
    # Keep the type, for `xfail(raises=...)`; the note says which rank it was, and where.
    cause = failure.__cause__ if isinstance(failure.__cause__, Exception) else AssertionError(str(failure.__cause__))
    cause.add_note(f"\n{failure}")
    raise cause


@contextlib.contextmanager
def _by_value(module: Any) -> Iterator[None]:
    """Send the test's own code, with the assertions as pytest has rewritten them, instead of a name to import."""
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _run_test(test: Callable[..., Any], fixtures: dict[str, Any]) -> Any:
    if utils := sys.modules.get("raypar.testing.utils"):
        utils.reset()
    elif parallel_state := sys.modules.get("raypar.compat.parallel_state"):
        parallel_state._reset()
    try:
        if inspect.iscoroutine(result := test(**fixtures)):
            import asyncio

            asyncio.run(result)
    except pytest.skip.Exception as outcome:
        return "skip", outcome.msg or ""
    except pytest.xfail.Exception as outcome:
        return "xfail", outcome.msg or ""
    return None
