"""Lists the public interface. `python -m tests.released > tests/released.json`, in a release's checkout, pins it.

Only what the user docs show is to be pinned: the reference's names, the commands' flags, and the interfaces in `compat`.
"""

import importlib
import inspect
import json
import pkgutil

import typer

import raypar
import raypar.compat
import raypar.testing
from raypar.cli.main import app

# What public functions return, under names that do not depend on their modules.
RETURNED = {
    "Rank": "raypar.rank.context",
    "Handle": "raypar.world.handle",
    "Future": "raypar.world.future",
    "Stream": "raypar.world.calls",
}


def interface():
    """Each name, with a function's parameters as (name, kind, default or None), or else None."""
    found = {}
    for module in (raypar, raypar.nn, raypar.serve, raypar.testing):
        for name in module.__all__:
            found |= _entries(f"{module.__name__}.{name}", getattr(module, name))
    for each in pkgutil.iter_modules(raypar.compat.__path__, "raypar.compat."):
        for name, value in vars(importlib.import_module(each.name)).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == each.name:
                found |= _entries(f"{each.name}.{name}", value)
    for name, module in RETURNED.items():
        found |= _entries(name, getattr(importlib.import_module(module), name), constructor=False)
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            for flag in (*each.opts, *each.secondary_opts):
                found[f"raypar {name} {flag}"] = [[flag, each.param_type_name, repr(each.default)]]
    return found


def _entries(name, value, constructor=True):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    found = dict.fromkeys([name, *(f"{name}.{field}" for field in getattr(value, "model_fields", ()))])
    for base in reversed([each for each in value.__mro__ if each.__module__.startswith("raypar.")]):
        for key, member in {**dict.fromkeys(inspect.get_annotations(base)), **vars(base)}.items():
            if (
                not key.startswith(("_", "model_", "extra_repr"))
                or key == "__call__"
                or (key == "__init__" and constructor)
            ):
                found[f"{name}.{key}"] = _parameters(getattr(member, "__func__", member))
    return found


def _parameters(function):
    if not inspect.isfunction(function):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(interface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
