"""`make test-torch`: torch's own distributed tests on plain Gloo, and then in a raypar world.

Every test that passes on plain Gloo must pass in the world, or be in DIFFERENCES. Names on the command line pick tests.
"""

import contextlib
import os
import resource
import sys
import tempfile
import unittest
import warnings
from pathlib import Path

from tests import loopback

SIZE = 3  # Many of the tests make a group of ranks 1 and 2.
SECONDS = 60
MEMORY_BYTES = 4 << 30  # For each rank.
_TIMEOUT = "A barrier that is missing a rank fails the whole call, and cannot be caught on a rank."
DIFFERENCES = {
    "test_barrier_timeout_full_group": _TIMEOUT,
    "test_monitored_barrier_gloo": _TIMEOUT,
    "test_monitored_barrier_gloo_rank_0_timeout": _TIMEOUT,
    "test_monitored_barrier_gloo_subgroup": _TIMEOUT,
    "test_ddp_logging_data_cpu": "DDP's log names the backend raypar-gloo.",
}


def suite(folder):
    """The class of the tests. Importing it reads these variables."""
    os.environ.update(BACKEND="gloo", TEMP_DIR=folder)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("ignore")
    from torch.testing._internal.distributed import distributed_test

    bases = distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
    return distributed_test, type("Tests", bases, {})


def list_tests(folder):
    kind = suite(folder)[1]
    return [
        name for name in dir(kind) if name.startswith("test_") and not hasattr(getattr(kind, name), "__unittest_skip__")
    ]


def run_test(name, folder):
    import torch
    import torch.distributed as dist

    module, kind = suite(folder)
    module.Barrier.barrier_id = 0
    test = kind(name)
    test.rank, test.file_name = dist.get_rank(), f"{folder}/store"
    torch.manual_seed(0)
    try:
        getattr(kind, name)(test)
    except (unittest.SkipTest, SystemExit):  # Those that need GPUs exit.
        return "skipped"
    finally:
        torch._dynamo.reset()
        dist.set_debug_level(dist.DebugLevel.OFF)
    return "passed"


def outcomes(names, **options):
    """Each test's outcome. A failure or a timeout may close Gloo's connections, so a restart follows those."""
    import raypar

    found = {}
    with raypar.launch(f"dp={SIZE}", device="cpu", collective_timeout=SECONDS / 2, **options) as world:
        with tempfile.TemporaryDirectory() as folder:
            names = names or world.run(list_tests, folder)[0]
        for name in names:
            with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet:
                for each in ("barrier", "test_dir", "init_dir"):
                    Path(folder, each).mkdir()
                try:
                    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
                        found[name] = max(world.submit(run_test, name, folder).result(SECONDS))
                except (raypar.RayparError, TimeoutError) as error:
                    found[name] = f"{type(error).__name__}: {' '.join(str(error).splitlines()[:2])[:300]}"
                if "timeout" in name or "monitored" in name or found[name] not in ("passed", "skipped"):
                    world.restart()
            if found[name] != "skipped":
                print(f"  {name}: {found[name]}", flush=True)
    return found


def main(names):
    loopback.confine()
    print("On plain Gloo:")
    passing = [name for name, outcome in outcomes(names, recover=False).items() if outcome == "passed"]
    print("In a raypar world:")
    failing = {name for name, outcome in outcomes(passing).items() if outcome != "passed"} if passing else set()
    print(f"{len(passing) - len(failing)} of the {len(passing)} tests that pass on plain Gloo pass in a raypar world.")
    for name in sorted(failing):
        print(f"{name}: {DIFFERENCES.get(name, 'FAILED')}")
    return int(not passing or bool(failing - set(DIFFERENCES)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
