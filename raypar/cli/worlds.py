"""`raypar status`, `stacks`, `top` and `stop`: the worlds of a running cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.live import Live
from rich.table import Table
from rich.text import Text

from raypar.cli.common import console, plain_errors
from raypar.errors import RayparError, UsageError, WorldClosed
from raypar.util.messages import folded_stacks

if TYPE_CHECKING:
    from raypar.world.coordinator_client import CoordinatorClient

LATEST_EVENTS = 5
REFRESH_SECONDS = 1.0
LINES_AROUND_TABLE = 7
Address = Annotated[str | None, typer.Option(help="Ray's address. By default RAY_ADDRESS, or the Ray on this machine.")]
Name = Annotated[str, typer.Argument(help="A name from `raypar status`.")]


def status(address: Address = None, as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    """List the cluster's worlds, with their latest deaths, replacements and resizes."""
    from raypar.cluster.embedded import connect
    from raypar.protocol.leases import Event
    from raypar.world.discovery import names

    with plain_errors():
        connect(address)
        worlds = [world for name in names() if (world := _describe(name))]
    if as_json:
        print(json.dumps(worlds))
    elif not worlds:
        print("No worlds are running.")
    else:
        columns = ("name", "state", "layout", "ranks", "nodes", "device", "age", "spares")
        table = Table(*columns, box=None)
        table.columns[0].no_wrap = True
        for world in worlds:
            table.add_row(*(str(world.get(column, "")) for column in columns))
        console().print(table)
        for world in worlds:
            if world["problem"]:
                print(f"{world['name']}: {world['problem']}")
            for event in world.get("events", [])[-LATEST_EVENTS:]:
                print(f"{world['name']}: {Event(**event)}")


def stacks(name: Name, address: Address = None) -> None:
    """Show where each rank of a world is. Equal stacks are folded together."""
    with plain_errors():
        print(folded_stacks(dict(enumerate(_client(name, address).stacks()))), end="")


def top(
    name: Annotated[str | None, typer.Argument(help="A name from `raypar status`, unless there is one world.")] = None,
    address: Address = None,
    seconds: Annotated[float, typer.Option(help="How far back the figures go. It should cover several steps.")] = 10,
    once: Annotated[bool, typer.Option("--once", help="Print one table, as it does into a pipe or a file.")] = False,
) -> None:
    """Show each rank's computing, waiting and memory, live, and name the ranks that hold the others up."""
    from raypar.cluster.embedded import connect
    from raypar.world.discovery import names
    from raypar.world.launch import attach

    out = console()
    with plain_errors(), contextlib.suppress(KeyboardInterrupt):
        connect(address)
        if name is None and len(running := names()) != 1:
            raise UsageError(f"Name one of the worlds: {', '.join(running)}." if running else "No worlds are running.")
        world = attach(name or running[0])
        stats = world.stats(seconds)
        if once or not out.is_terminal:
            print(stats._text(len(stats.ranks)))
            return
        with Live(console=out, auto_refresh=False) as live:
            while True:
                live.update(Text(stats._text(max(1, out.height - LINES_AROUND_TABLE))), refresh=True)
                time.sleep(REFRESH_SECONDS)
                try:
                    stats = world.stats(seconds)
                except WorldClosed:
                    return


def stop(name: Name, address: Address = None) -> None:
    """End a world, and free its resources."""
    from raypar.cluster.embedded import connect
    from raypar.world.discovery import coordinator_of, shut_down

    with plain_errors():
        connect(address)
        shut_down(coordinator_of(name))
    print(f"Stopped {name}.")


def _client(name: str, address: str | None) -> CoordinatorClient:
    from raypar.cluster.embedded import connect
    from raypar.world.coordinator_client import CoordinatorClient
    from raypar.world.discovery import find

    connect(address)
    coordinator, summary = find(name)
    return CoordinatorClient(summary.options, coordinator)


def _describe(name: str) -> dict[str, Any] | None:
    from raypar.world.discovery import find

    try:
        _, summary = find(name)
    except UsageError:
        return None  # It has closed since it was listed.
    except RayparError as error:
        return {"name": name, "state": "unknown", "problem": str(error)}
    return {
        "name": name,
        "state": str(summary.status),
        "layout": str(summary.options.layout),
        "ranks": summary.options.layout.world_size,
        "nodes": len({rank.node_id for rank in summary.ranks}),
        "device": summary.ranks[0].device.partition(":")[0] if summary.ranks else "",
        "age": str(timedelta(seconds=round(time.time() - summary.since))),
        "problem": summary.problem,
        "spares": summary.spares,
        "events": [dataclasses.asdict(event) for event in summary.events],
    }
