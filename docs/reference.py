"""`python docs/reference.py` writes reference.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import raypar
from raypar.data.distributed_sampler import Sampler
from raypar.data.replica_batches import Batches
from raypar.nn.comparison.findings import Comparison
from raypar.nn.weights.kept_saves import SavedCheckpoint
from raypar.planner.memory import Row
from raypar.planner.search import Plan
from raypar.protocol.leases import Event
from raypar.rank.context import Rank
from raypar.world.calls import Stream
from raypar.world.future import Future
from raypar.world.handle import Handle
from raypar.world.reports import Report, Reports
from raypar.world.stats import Stats

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Reference

`python docs/reference.py` writes this page from the docstrings. [Migrating](migrating.md) covers `raypar.compat` and
`raypar.testing`, and [Porting](porting.md) `raypar.integrations`.
"""


def reference() -> str:
    sections = {
        each.__name__: {name: getattr(each, name) for name in each.__all__}
        for each in (raypar, raypar.data, raypar.nn, raypar.serve, raypar.storage)
    }
    errors = {name: each for name, each in sections["raypar"].items() if each.__module__ == "raypar.errors"}
    sections["raypar"] = {name: each for name, each in sections["raypar"].items() if name not in errors}
    sections["What they return"] = {
        each.__name__: each
        for each in (
            Rank,
            Handle,
            Future,
            Stream,
            Event,
            Reports,
            Report,
            SavedCheckpoint,
            Stats,
            Comparison,
            Plan,
            Row,
            Sampler,
            Batches,
        )
    }
    sections["Errors and warnings"] = errors
    parts = [INTRODUCTION]
    for title, members in sections.items():
        parts.append(f"## {title}\n")
        for name in sorted(members, key=str.lower):
            parts += _entry(name, members[name])
    return "\n".join(parts)


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if inspect.isfunction(value):
        yield f"`{name}{_signature(value)}`\n"
    elif issubclass(value, raypar.nn.ShardedLayer | raypar.nn.Experts):
        yield f"`{name}{_signature(value.__init__)}`\n"
    yield _markdown(value.__doc__)
    if value is raypar.serve.Arguments:
        yield "| name | default | meaning |\n| --- | --- | --- |"
        for key, field in value.model_fields.items():
            yield f"| `{key}` | {'' if field.is_required() else f'`{field.default}`'} | {field.description} |"
        yield ""
    for base in (each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("raypar.")):
        for key, member in vars(base).items():
            function = getattr(member, "__func__", member)
            documented = (inspect.isfunction(function) or hasattr(member, "__get__")) and member.__doc__
            if documented and (key == "__call__" or not key.startswith(("_", "model_"))):
                yield f"**`{name}.{key}{_signature(function) if inspect.isfunction(function) else ''}`**\n"
                yield _markdown(function.__doc__)


def _signature(function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    kept = [
        each.replace(annotation=each.empty)
        for each in given
        if each.name != "self" or each.kind is each.POSITIONAL_ONLY
    ]
    return str(inspect.Signature(kept))


def _markdown(docstring: str) -> str:
    text, _, arguments = inspect.cleandoc(docstring).partition("\nArgs:\n")
    if (start := text.find(">>>")) >= 0:
        text = f"{text[:start]}```pycon\n{text[start:]}\n```"
    listed = re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(arguments))
    return f"{text.strip()}\n" + (f"\n{listed}\n" if listed else "")


if __name__ == "__main__":
    PAGE.write_text(reference())
