"""Keeps every Ray that the tests and benchmarks start on this machine. Call `confine` before importing Ray."""

import os
import tempfile
from pathlib import Path


def confine():
    # A Ray head with a dashboard asks cloud metadata addresses where it is, unless its HOME has this file.
    home = Path(tempfile.gettempdir(), f"raypar-tests-home-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off://",  # A head that `ray.init` did not start reports even that they are off.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
