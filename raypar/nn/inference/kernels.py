"""Functions of tensors that run compiled on CPUs, for all sizes at once, with nobody waiting for the compiler.

A function runs as it is until it has been called often. Then `kernel_builder` compiles it in another process, while
the processor is idle, into a library in the user's cache folder. From then on, and at once in later runs, that is called.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypar.patches import torch_internals

LEAST_PARAMETERS = 10**7  # On a rank. A smaller model would gain too little.
LEAST_CALLS = 1000  # Over all layers. So a short run starts no compiler.
BUILD_SECONDS = 86_400.0  # It gets only what the ranks leave of the processor.

Form = tuple[tuple[int | str, ...], torch.dtype]  # A size that may vary has a letter in its place.
Compiled = Callable[[list[Tensor]], list[Tensor]]


class KernelSpec(NamedTuple):
    """All that a compiled function depends on, beside the machine."""

    function: Callable[..., tuple[Tensor, ...]]
    forms: tuple[Form | None, ...]
    constants: tuple[Any, ...]
    threads: int


class Kernel:
    """Calls `function(constants, *tensors)`, or its compiled form. A tensor may be None."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], sizes: Sequence[str]) -> None:
        """`sizes` has a letter for each of a tensor's first sizes that may vary, and a dot for each that may not.

        The other sizes and the types must be the same in each call.
        """
        self.function = function
        self._sizes = sizes
        self._libraries: dict[object, _Library] = {}

    def compiled(self, constants: tuple[Any, ...], tensors: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
        """Return the compiled function's results, or None if that is not ready."""
        key = constants, *[tensor is None for tensor in tensors]
        if (library := self._libraries.get(key)) is None:
            forms = tuple(map(_form_of, tensors, self._sizes))
            library = self._libraries[key] = _library_for(
                KernelSpec(self.function, forms, constants, torch.get_num_threads())
            )
        run = library.run or library.look()
        return None if run is None else run([tensor.contiguous() for tensor in tensors if tensor is not None])

    def build(self) -> bool:
        """Wait until all the forms that it has been called in are compiled. False if one cannot be."""
        return all(
            library.run or library.look() or (library.build() and library.look())
            for library in self._libraries.values()
        )


class _Library:
    """One compiled function's file, which may be yet to be built."""

    def __init__(self, spec: KernelSpec) -> None:
        self.run: Compiled | None = None
        self._spec = spec
        source = inspect.getsource(sys.modules[spec.function.__module__])
        machine = torch.__version__, sorted(torch.cpu.get_capabilities().items())
        name = hashlib.sha256(repr((spec.function.__name__, spec[1:], source, machine)).encode()).hexdigest()[:32]
        self._path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raypar", "kernels", f"{name}.so")
        self._is_built = os.path.exists(self._path)
        self._calls = 0

    def look(self) -> Compiled | None:
        """Count a call, and load the library if it has been built."""
        self._calls += 1
        if self._is_built:
            self._is_built = False
            with contextlib.suppress(RuntimeError):  # It may be on a file system from which no code may run.
                self.run = torch_internals.load_library(str(self._path))
        elif self._calls == LEAST_CALLS and sys.platform == "linux":
            _builder().submit(self.build)
        return self.run

    def build(self) -> bool:
        """Run the builder, and say whether there is a library now."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            command = [sys.executable, "-m", "raypar.nn.inference.kernel_builder", str(self._path)]
            with (
                open(self._path.with_suffix(".log"), "ab") as log,
                subprocess.Popen(command, 0, None, subprocess.PIPE, log, log, process_group=0) as process,
            ):
                assert process.stdin is not None
                # Any more would hold up the ranks' threads, which wait for one another in each product.
                os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
                process.stdin.write(pickle.dumps(self._spec))
                process.wait(BUILD_SECONDS)  # It also ends when its input closes, as this process's death would do.
        self._is_built = os.path.exists(self._path)
        return self._is_built


class _KernelQueue:
    """Builds one library at a time, in a thread that never keeps the process from ending."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], bool]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="raypar-kernels", daemon=True).start()

    def submit(self, build: Callable[[], bool]) -> None:
        self._waiting.put(build)

    def _work(self) -> None:
        while self._waiting.get()():  # After a failure, as where there is no compiler, no other is tried.
            pass


_builder = functools.cache(_KernelQueue)
_library_for = functools.cache(_Library)


def _form_of(tensor: Tensor | None, letters: str) -> Form | None:
    if tensor is None:
        return None
    pairs = zip(tensor.shape, letters.ljust(tensor.ndim, "."), strict=True)
    return tuple(size if letter == "." else letter for size, letter in pairs), tensor.dtype
