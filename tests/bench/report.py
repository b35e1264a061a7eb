"""Writing a benchmark's results into tests/bench/README.md, and the headline ones from there into the manual."""

import os
import platform
import re

import matplotlib
import ray
import torch
from matplotlib.figure import Figure

from tests.bench.common import HEADER
from tests.helpers import ROOT

RESULTS = ROOT / "tests" / "bench" / "README.md"
PAGE = ROOT / "docs" / "performance.md"
# What a user would choose by: the benchmark, the row and its peer, and the manual's words for the row.
HEADLINES = (
    ("training", "a training step of SmolLM2-135M, dp=2", "DDP", "a training step, dp=2"),
    ("training", "a training step of SmolLM2-135M, dp=2", "FSDP2", "a training step, dp=2"),
    ("training", "a training step of the same with 8 and 4 heads, tp=2", "torch's tp", "a training step, tp=2"),
    ("models", "a rank's peak memory, tp=2", "transformers, one process", "a rank's memory in inference, tp=2"),
    ("inference", "a step of decoding 1 sequence", "transformers' generate", "decoding a token of 1 sequence"),
    (
        "inference",
        "8 answers to each of 4 prompts of 512 tokens",
        "transformers' generate",
        "32 rollouts of 4 long prompts",
    ),
    (
        "serving",
        "a token served to 8 clients, tp=2",
        "plain Serve with `generate`",
        "serving a token to 8 clients, tp=2",
    ),
    (
        "state",
        "from a kill to the next call, with a spare",
        "`restart()` and `nn.load`",
        "going on after a kill, with a spare",
    ),
    ("state", "100 steps with the default snapshots and digests", "the time inside those steps", "100 stateful steps"),
    ("launching", "launch to first collective, 2 ranks", "bare Ray actors", "a launch of 2 ranks"),
    ("calls", "empty call, 2 ranks", "bare Ray", "an empty call, 2 ranks"),
    ("collectives", "all-reduce of 1 MiB, 2 ranks", "plain Gloo", "an all-reduce of 1 MiB, 2 ranks"),
)


def write(name, results):
    """Replace one benchmark's table, and all that is made from the tables."""
    machine = f"{os.cpu_count()} {platform.machine()} cores and no GPU in use, with Python {platform.python_version()}"
    about = f"On {machine}, Ray {ray.__version__} and torch {torch.__version__}."
    _replace(RESULTS, name, [about, "", HEADER, *(result.row() for result in results)])
    write_headlines()


def headlines():
    """Each as its words, raypar's figure, the peer, the peer's figure, the ratio, and the benchmark."""
    rows = [line.strip("| ").split(" | ") for line in RESULTS.read_text().splitlines() if line.startswith("| ")]
    cells = {(row[0], row[2]): [re.sub(r" \([\d.]+\)", "", cell) for cell in row[1:5]] for row in rows}
    return [(words, *cells[row, peer], name) for name, row, peer, words in HEADLINES]


def write_headlines():
    rows = headlines()
    lines = [f"| {' | '.join(row[:-1])} | `make bench ARGS={row[-1]}` |" for row in rows]
    _replace(PAGE, "table", ["| what | raypar | beside | which takes | ratio | command |", "| --- " * 6 + "|", *lines])

    ratios = [float(row[4].partition("×")[0]) ** (1 if "fast" in row[4] else -1) for row in rows]
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row[0]}, beside {row[2]}".replace("`", "") for row in rows]
    colours = ["#2a7f62" if ratio >= 1 else "#c0392b" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="the peer's cost over raypar's")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5×", "1×", "2×", "4×", "8×"])
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raypar"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def _replace(page, mark, lines):
    before, _, rest = page.read_text().partition(f"<!-- {mark} -->\n")
    after = rest[rest.index(f"<!-- /{mark} -->") :]
    page.write_text(f"{before}<!-- {mark} -->\n" + "\n".join(lines) + f"\n{after}")
