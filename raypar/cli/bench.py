"""`raypar bench`: call latency and collective bandwidth on the user's own cluster."""

from __future__ import annotations

import json
import statistics
from typing import Annotated, Any

import typer
from rich.table import Table

from raypar.cli.common import console, plain_errors, read_layout

SIZES = (("64 B", 64), ("4 KiB", 1 << 12), ("1 MiB", 1 << 20), ("64 MiB", 1 << 26))


def bench(
    layout: Annotated[str, typer.Option("--layout", "-l", help="Such as tp=2,dp=2, or a file.")] = "dp=2",
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    collectives: Annotated[str, typer.Option(help="torch or ray.")] = "torch",
    channel: Annotated[str, typer.Option(help="auto or ray.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Measure calls, and all-reduce along each axis, by size. Figures are medians."""
    with plain_errors():
        chosen = read_layout(layout)

        import numpy as np

        from raypar.cli import measures
        from raypar.world.launch import launch

        rows: list[dict[str, Any]] = []
        with launch(chosen, device=device, collectives=collectives, channel=channel) as world:
            for name, size in (("empty", 0), *SIZES):
                args = [np.zeros(size, np.uint8)] if size else []
                samples = measures.times(lambda args=args: world.run(_take, *args), _repeats(size))  # type: ignore[misc]
                seconds = statistics.median(samples)
                rows.append({"what": "call", "size": name, "seconds": seconds, "bandwidth": size / seconds})
            for axis in ("tp", "cp", "dp", "pp", "ep"):
                for name, size in SIZES if getattr(chosen, axis) > 1 else ():
                    slowest = max(
                        world.run(measures.all_reduce, axis, size, _repeats(size)),
                        key=lambda figures: figures["seconds"],
                    )
                    rows.append({"what": f"all_reduce over {axis}", "size": name, **slowest})
    if as_json:
        print(json.dumps(rows))
        return
    table = Table("what", "size", "time", "bandwidth", box=None)
    for row in rows:
        speed = f"{row['bandwidth'] / 1e9:.2f} GB/s" if row["bandwidth"] > 1e7 else ""
        table.add_row(row["what"], row["size"], f"{row['seconds'] * 1e6:,.0f} µs", speed)
    console().print(table)


def _take(*_: object) -> None:
    pass


def _repeats(size: int) -> int:
    return 5 if size > 1 << 20 else 100
