"""The entry point. Each command imports Ray only when it runs."""

import importlib.metadata
from typing import Annotated

import typer

from raypar.cli import bench, doctor, layout, plan, run, serve, worlds

app = typer.Typer(
    help="Megatron-style parallelism on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raypar {importlib.metadata.version('raypar')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show raypar's version.")] = False,
) -> None:
    pass


app.command(context_settings={"ignore_unknown_options": True})(layout.layout)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(plan.plan)
app.command()(serve.serve)
app.command()(worlds.status)
app.command()(worlds.stacks)
app.command()(worlds.top)
app.command()(worlds.stop)
app.command()(doctor.doctor)
app.command()(bench.bench)
