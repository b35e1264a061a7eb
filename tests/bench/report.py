"""Writing the results into docs/performance.md."""

import os
import platform
import re

import matplotlib
import ray
import torch
from matplotlib.figure import Figure

from tests.bench.common import HEADER
from tests.helpers import ROOT


def write(results):
    page = ROOT / "docs" / "performance.md"
    machine = f"{os.cpu_count()} {platform.machine()} cores and no GPU in use, with Python {platform.python_version()}"
    lines = [
        f"Measured on {machine}, Ray {ray.__version__} and torch {torch.__version__}.",
        "",
        HEADER,
        *(r.row() for r in results),
    ]
    page.write_text(
        re.sub(
            r"(?s)(<!-- table -->\n).*(<!-- /table -->)",
            lambda m: m[1] + "\n".join(lines) + "\n" + m[2],
            page.read_text(),
        )
    )

    results = [each for each in results if each.at_least or each.at_most]
    margins = [each.ratio / each.at_least if each.at_least else each.at_most / each.ratio for each in results]
    figure = Figure(figsize=(10, 0.25 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    labels = [f"{each.name}, against {each.peer}".replace("`", "") for each in results]
    axes.barh(
        labels, [each - 1 for each in margins], left=1, color=["#2a7f62" if each.met else "#c0392b" for each in results]
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log",
        xlim=(0.5, None),
        ylim=(len(results), -1),
        xlabel="multiple of the target (to the right of 1, it is met)",
    )
    axes.tick_params(labelsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raypar"}):
        figure.savefig(page.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
