"""The real coordinator and call runner against simulated workers. The CPU time includes the simulation's own."""

import logging
import sys
import time
import warnings

import raypar
from tests import simulation
from tests.bench.common import Result

LARGE, TENTH = 4096, 408


def _healthy(size):
    with simulation.simulated(size) as world:
        began = world.clock.now
        for _ in range(2):
            world.caller()(simulation.step(7, simulation.straggles))
        return world.clock.now - began


def _cpu_seconds(scenario, size):
    began = time.process_time()
    simulated_seconds = scenario(size)
    return time.process_time() - began, simulated_seconds


def measure():
    warnings.simplefilter("ignore", raypar.SlowRankWarning)
    logging.getLogger("raypar.coordinator").setLevel(logging.ERROR)
    scenarios = {"two callers and a straggler": _healthy}
    for fault in (simulation.raises, simulation.disagrees, simulation.skips, simulation.hangs, simulation.dies):
        scenarios[f"a rank that {fault.__name__}"] = lambda size, fault=fault: simulation.run_fault(size, fault)
    for name, scenario in scenarios.items():
        large, tenth = ([_cpu_seconds(scenario, size) for _ in range(3)] for size in (LARGE, TENTH))
        print(f"{name}: {large[0][1]:.0f} simulated seconds, and {tenth[0][1]:.0f} for a tenth", file=sys.stderr)
        ours, theirs = ([cpu for cpu, _ in samples] for samples in (large, tenth))
        yield Result(f"simulated: 4,096 ranks, {name}", ours, "408 ranks", theirs, at_most=12)
