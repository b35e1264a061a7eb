"""The cases, and what they may cost. `python -m tests.scale.limits` runs them all, and exits with 1 if one costs more."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import raypar
from raypar.nn.weights.dcp_files import CHUNK_BYTES
from raypar.nn.weights.rounds import ROUND_BYTES
from raypar.util.messages import amount_of_bytes
from tests import standin
from tests.helpers import ROOT

ALL = "loading", "step", "optimizing", "digests", "snapshot", "save", "resume", "export", "reshard"
COUNTS = "operations", "collectives", "rounds", "waits"
SIZES = "host", "pinned", "device"
GROWTH = 1.2  # Ten times the ranks or the parameters may cost twelve times as much.
# A smaller cost counts as this much, since its ratios would be noise.
LEAST = {"seconds": 0.05, **dict.fromkeys(COUNTS, 10), **dict.fromkeys(SIZES, 32 << 20)}
OPTIMIZER_SECONDS = 0.02
PINNED_BYTES = 512 << 20
LISTED_BYTES = 1 << 20  # On the host for each rank of the world, to describe its tensors.


class Case(NamedTuple):
    model: str
    layout: str
    other_layout: str  # That the weights are resharded to.
    phases: tuple[str, ...] = ALL

    @property
    def ranks(self):
        return raypar.Layout.parse(self.layout).world_size

    def __str__(self):
        return f"{self.model} on {self.ranks:,} ranks"


SMALL = Case("Llama-3-8B", "tp=4,dp=2", "tp=2,dp=4")
WIDE = Case("Llama-3-8B", "dp=256", "dp=256", ALL[:3])
SPREAD = Case("Llama-3-8B", "tp=8,pp=4,dp=2", "tp=8,dp=8")
LARGE = Case("Llama-3-70B", "tp=8,pp=4,dp=2", "tp=8,dp=8")
LARGEST = Case("Llama-3-70B", "tp=8,pp=4,dp=32", "tp=8,dp=128")
EXPERTS = Case("Qwen3-235B", "tp=4,pp=8,dp=8,ep=8", "tp=4,dp=64,ep=8")


def run(case):
    """Yields each phase's costs, on a device of 80 GiB."""
    env = os.environ | standin.environment(1) | {"STANDIN_GPU_BYTES": str(80 << 30)}
    command = [sys.executable, "-m", "tests.scale.rank", case.model, case.layout, case.other_layout, *case.phases]
    with subprocess.Popen(command, env=env, cwd=ROOT, stdout=subprocess.PIPE) as process:
        yield from map(json.loads, process.stdout)
    assert process.returncode == 0, f"{case} failed."


def excesses(case, costs):
    """What is too much whatever the machine's speed."""
    phase = costs["phase"]
    limits = {"pinned": PINNED_BYTES}
    if phase in ("save", "resume"):
        limits["host"] = 4 * CHUNK_BYTES + case.ranks * LISTED_BYTES
    if phase in ("export", "reshard"):
        limits["rounds"] = 2 * -(-costs["busiest"] // ROUND_BYTES)
    if phase == "snapshot":
        limits["kept"] = costs["room"]
    for name, limit in limits.items():
        if costs[name] > limit:
            yield f"{case}, {phase}: {name} is {costs[name]:,}, and may be {limit:,}."


def growth(found, smaller, larger):
    """The largest ratio of costs, as a share of the ratio of sizes, with its phase and its name."""
    size = {case: case.ranks * found[case]["loading"]["parameters"] for case in (smaller, larger)}
    return max(
        (costs[name] / max(found[smaller][phase][name], least) * size[smaller] / size[larger], phase, name)
        for phase, costs in found[larger].items()
        for name, least in LEAST.items()
    )


def main():
    found, faults = {}, []
    print(f"| case | phase | Python | {' | '.join(COUNTS + SIZES)} |\n|{' --- |' * 10}")
    for case in (SMALL, WIDE, SPREAD, LARGE, LARGEST, EXPERTS):
        for costs in run(case):
            found.setdefault(case, {})[costs["phase"]] = costs
            faults += excesses(case, costs)
            cells = [f"{costs['seconds']:.3f} s", *(f"{costs[name]:,}" for name in COUNTS)]
            cells += [amount_of_bytes(costs[name]) for name in SIZES]
            print(f"| {case} | {costs['phase']} | {' | '.join(cells)} |", flush=True)
    for case, costs in ((case, each["snapshot"]) for case, each in found.items() if "snapshot" in each):
        print(f"{case}: a rank's snapshots take {amount_of_bytes(costs['kept'])} of {amount_of_bytes(costs['room'])}.")
    if (seconds := found[WIDE]["optimizing"]["seconds"]) > OPTIMIZER_SECONDS:
        faults.append(f"{WIDE}: the optimizer's Python takes {seconds * 1e3:.0f} ms.")
    for smaller, larger in ((SPREAD, LARGE), (LARGE, LARGEST)):
        share, phase, name = growth(found, smaller, larger)
        print(line := f"From {smaller} to {larger}, {phase}'s {name} grow most: {10 * share:.1f}× for 10× the size.")
        faults += [line] * (share > GROWTH)
    print(*faults or ["All is within its limits."], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
