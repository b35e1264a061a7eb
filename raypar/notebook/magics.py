"""`%raypar`, `%%ranks` and `%rankdebug`."""

from __future__ import annotations

import ast
import contextlib
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.error import UsageError as MagicError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.display import display

from raypar.errors import LayoutError, RankDied, UsageError, did_you_mean
from raypar.notebook import wire
from raypar.notebook.cells import Namespace, compile_cell
from raypar.notebook.screen import Screen
from raypar.notebook.selection import select
from raypar.util.messages import folded_stacks
from raypar.util.tracebacks import for_ipython, with_cells
from raypar.world.handle import Handle
from raypar.world.launch import attach, launch
from raypar.world.world import World

COMMANDS = ("launch", "use", "status", "stacks", "restart", "close", "push", "pull")


@magics_class
class RayparMagics(Magics):
    """The magics, and the world that they run on."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        # A name of its own, so that it never replaces another notebook's world.
        self._name = f"notebook-{uuid.uuid4().hex[:6]}"
        self._chosen: World | None = None
        self._namespaces: dict[str, Handle] = {}  # By the identity of a set of ranks: their layouts share one.

    @line_magic
    def raypar(self, line: str) -> None:
        """Start and manage the world that `%%ranks` runs on.

        %raypar launch LAYOUT [--OPTION VALUE ...]   start one, as `world`, in place of the last; options are launch's
        %raypar use WORLD                            adopt a variable's world, or a named one of the cluster
        %raypar status | stacks | restart | close
        %raypar push NAME ... [--ranks RANKS]        copy variables to the ranks
        %raypar pull NAME ... [--ranks RANKS]        copy them here: a list in rank order, or one rank's value
        """
        command, _, rest = line.strip().partition(" ")
        with _plain_errors():
            if command not in COMMANDS:
                raise UsageError(f"%raypar takes one of {', '.join(COMMANDS)}.{did_you_mean(command, COMMANDS)}")
            if command in ("status", "stacks", "restart", "close") and rest.partition("#")[0].strip():
                raise UsageError(f"%raypar {command} takes no arguments. `%raypar use` chooses the world.")
            getattr(self, f"_{command}")(rest.strip())

    @cell_magic
    def ranks(self, line: str, cell: str) -> None:
        """Run this cell on every rank, in a namespace that lasts between cells. `ctx` is `raypar.current()`.

        `%%ranks 0`, `%%ranks 0,2-3` and `%%ranks pp=1` run it on some.
        """
        with _plain_errors():
            chosen = select(line, self._world.layout)
        name = f"<cell In[{len(self.shell.history_manager.input_hist_raw) - 1}]>"
        source = f"\n{cell}"  # Line 1 is the magic's own.
        try:
            compile_cell(source, name)
        except SyntaxError as error:
            place = f"line {error.lineno} of this cell: {(error.text or '').strip()}"
            raise MagicError(f"{type(error).__name__}: {error.msg}, in {place}\nNothing ran on the ranks.") from None
        mark = wire.new_mark()
        self._call(Namespace.run, source, name, chosen, mark, mark=mark)

    @line_magic
    def rankdebug(self, line: str) -> None:
        """After an error on the ranks, open pdb on the failed frames. `%rankdebug 2` starts on rank 2."""
        with _plain_errors():
            world = self._chosen or self._only_world()
            world.debug(select(line, world.layout)[0] if line.partition("#")[0].strip() else None)

    def _launch(self, line: str) -> None:
        layout, *flags = f" {line}".split(" --")
        options: dict[str, Any] = {"name": self._name, "replace": True}
        for flag in flags:
            name, value, *_ = [*re.split(r"[\s=]+", flag.strip(), maxsplit=1), ""]
            if (name := name.replace("-", "_")) not in (known := launch.__kwdefaults__ or {}):
                raise UsageError(f"launch has no option {name!r}.{did_you_mean(name, known)}")
            options[name] = value.strip().strip("'\"") if name == "name" else _value(value.partition(" #")[0].strip())
        if not layout.partition("#")[0].strip():
            raise UsageError("Give a layout: %raypar launch tp=2,dp=2")
        self._chosen = launch(layout.partition("#")[0], **options)
        if isinstance(self.shell.user_ns.get("world"), World | None):
            self.shell.user_ns["world"] = self._chosen
        self._status()

    def _use(self, line: str) -> None:
        if not (name := line.partition("#")[0].strip()):
            raise UsageError("Name a variable that holds a world, or a world of the cluster: %raypar use world")
        world = self.shell.user_ns[name] if name in self.shell.user_ns else attach(name)
        if not isinstance(world, World):
            raise UsageError(f"{name} is a {type(world).__name__}, not a world from raypar.launch.")
        self._chosen = world

    def _status(self, line: str = "") -> None:
        display(self._world)

    def _stacks(self, line: str) -> None:
        print(with_cells(folded_stacks(dict(enumerate(self._world.stacks())))), end="")

    def _restart(self, line: str) -> None:
        self._world.restart()
        print("The ranks are new processes, and their variables are gone.")

    def _close(self, line: str) -> None:
        self._world.close()
        self._chosen = None

    def _push(self, line: str) -> None:
        names, chosen = self._variables(line)
        for name in names:
            if name not in self.shell.user_ns:
                raise UsageError(f"There is no variable {name!r} to push.{did_you_mean(name, self.shell.user_ns)}")
        self._call(Namespace.push, {name: self.shell.user_ns[name] for name in names}, chosen)

    def _pull(self, line: str) -> None:
        names, chosen = self._variables(line)
        rows = [row for row in self._call(Namespace.pull, names, chosen) if row is not None]
        for name, values in zip(names, zip(*rows, strict=True), strict=True):
            self.shell.user_ns[name] = values[0] if len(chosen) == 1 and "--ranks" in line else list(values)

    def _variables(self, line: str) -> tuple[list[str], list[int]]:
        listed, _, ranks = line.partition("#")[0].partition("--ranks")
        names = listed.replace(",", " ").split()
        if not names or not all(name.isidentifier() for name in names):
            raise UsageError("Name the variables, and perhaps the ranks: %raypar pull x y --ranks 0")
        return names, select(ranks.lstrip("="), self._world.layout)

    @property
    def _world(self) -> World:
        if self._chosen is None:
            raise UsageError("There is no world yet. Run `%raypar launch tp=2,dp=2`, or `%raypar use world`.")
        return self._chosen

    def _only_world(self) -> World:
        """Find the one world among the variables, for a notebook that calls `raypar.launch` itself."""
        worlds = {
            value.name: value for value in self.shell.user_ns.values() if isinstance(value, World) and value._is_open()
        }
        if len(worlds) != 1:
            raise UsageError("Say which world: run `%raypar use world` first, or call world.debug().")
        return worlds.popitem()[1]

    def _call(self, method: Callable[..., Any], *args: Any, mark: str = "") -> Any:
        """Call a method of the ranks' namespace, and show its output under the cell."""
        world = self._world
        identity = world._session.options.identity
        try:
            if identity not in self._namespaces:
                self._namespaces[identity] = world.spawn(Namespace)
            job = world._call(method, (self._namespaces[identity], *args), {}).waited_for()
            job.sink = Screen(live=hasattr(self.shell, "kernel"), mark=mark or wire.new_mark())
            return world._session.dispatcher.run(job)
        except RankDied as error:
            self._namespaces.pop(identity, None)
            if "raypar.stateful" in str(error):
                raise UsageError(f"The ranks' variables are gone: {error.reason} Run the cells again.") from None
            raise
        except KeyboardInterrupt:
            stopped: Any = KeyboardInterrupt("the cell is stopped on every rank, and their variables are kept")
            stopped._render_traceback_ = lambda: for_ipython(stopped)
            raise stopped from None


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"": "True", "true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Turn raypar's usage errors into IPython's. IPython shows its own kind of usage error as one line."""
    try:
        yield
    except (UsageError, LayoutError) as error:
        raise MagicError(str(error)) from None
