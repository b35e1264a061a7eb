"""Compiling `native/` for the installed torch, once. `python -m tests.standin.build` does so ahead of the tests."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
BUILT = Path(__file__).parents[2] / "build" / "standin"


def library():
    """The path of the module. It takes about a minute to make, with a C++20 compiler."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = [*sorted(SOURCES.iterdir()), torch / "version.py"]
    digest = hashlib.sha256(b"".join([bytes(torch), *(path.read_bytes() for path in inputs)])).hexdigest()
    path = BUILT / f"{digest[:16]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    with open(BUILT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(torch, draft := path.with_suffix(".draft"))
            draft.rename(path)
    return path


def _compile(torch, output):
    includes = torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += [SOURCES / "module.cpp", "-o", output, *(f"-isystem{folder}" for folder in includes)]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    print(library())
