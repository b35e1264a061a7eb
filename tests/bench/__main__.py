"""`python -m tests.bench [NAME ...]` runs benchmarks, each beside its peer, and prints a table.

With no names it runs them all. Each writes its part of README.md here, and of docs/performance.md. It exits with 1 if a
target is missed.
"""

import compileall
import importlib
import sys

from tests import loopback

NAMES = (
    "layouts",
    "planning",
    "scale",
    "launching",
    "collectives",
    "overhead",
    "calls",
    "models",
    "inference",
    "batches",
    "training",
    "state",
    "serving",
    "seeing",
)


def main():
    loopback.confine()
    import ray

    from raypar.cluster.embedded import start_embedded
    from tests.bench.common import HEADER
    from tests.helpers import ROOT

    compileall.compile_dir(ROOT / "raypar", quiet=1)  # As an installed package is, and as the peers are.
    print(HEADER)
    all_met = True
    for name in sys.argv[1:] or NAMES:
        if not ray.is_initialized():
            start_embedded(log_to_driver=False)
        results = []
        for result in importlib.import_module(f"tests.bench.{name}").measure():
            print(result.row(), flush=True)
            results.append(result)
        importlib.import_module("tests.bench.report").write(name, results)
        all_met &= all(result.met for result in results)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
