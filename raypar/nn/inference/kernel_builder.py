"""The process that compiles one function for `kernels`. It reads a `KernelSpec`, and writes the library that it is told."""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import sys
import tempfile
import threading
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from raypar.nn.inference.kernels import KernelSpec
from raypar.patches import torch_internals

OPTIONS = {"compile_threads": 1, "emulate_precision_casts": True}


class _WithConstants(torch.nn.Module):
    """The function as a module, which takes only the tensors that are not None."""

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        self._spec = spec

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        given = iter(tensors)
        results = self._spec.function(self._spec.constants, *(form and next(given) for form in self._spec.forms))
        return tuple(result.contiguous() for result in results)


@torch.no_grad()
def build(spec: KernelSpec, path: Path) -> None:
    """Compile the function, and put its library at `path` if that gives the function's own results."""
    torch.set_num_threads(spec.threads)
    shapes = [form[0] for form in spec.forms if form]
    letters = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    dims = {letter: torch.export.Dim(letter) for letter in letters}
    varying = [{at: dims[size] for at, size in enumerate(shape) if isinstance(size, str)} for shape in shapes]
    usual = {letter: 3 + at for at, letter in enumerate(letters)}
    program = torch.export.export(module := _WithConstants(spec), (_examples(spec, usual),), dynamic_shapes=(varying,))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch_internals.compile_package(program, package := f"{folder}/package.pt2", OPTIONS)
        with zipfile.ZipFile(package) as archive:
            library = archive.extract(next(name for name in archive.namelist() if name.endswith(".so")), folder)
        run = torch_internals.load_library(library)
        for sizes in (usual, defaultdict(lambda: 1), defaultdict(lambda: 2), {**usual, "t": 70}):
            examples = _examples(spec, sizes)
            for found, expected in zip(run(list(examples)), module(examples), strict=True):
                error = (found - expected).float().norm() / expected.float().norm()
                assert error < max(1e-4, 4 * torch.finfo(found.dtype).eps), f"Its results differ by {error}."
        os.replace(library, path)


def _examples(spec: KernelSpec, sizes: Mapping[str, int]) -> list[Tensor]:
    """Make random arguments."""
    found = []
    for letters, dtype in filter(None, spec.forms):
        shape = [sizes[size] if isinstance(size, str) else size for size in letters]
        values = torch.randn(shape) * shape[-1] ** -0.25
        found.append(values > 0 if dtype == torch.bool else values.to(dtype))
    return found


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # The compiler too.


if __name__ == "__main__":
    wanted, target = pickle.load(sys.stdin.buffer), Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    fcntl.flock(sys.stdout, fcntl.LOCK_EX)  # That is its log, which other ranks' builders of this library share.
    if not target.exists():
        build(wanted, target)
