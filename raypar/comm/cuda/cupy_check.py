"""Whether the right CuPy is installed. This does not import it."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from raypar.errors import UsageError


def cupy_problem(installed: Iterable[str], torch_cuda: str | None) -> str | None:
    """What is wrong with these installed distributions for a torch built on this CUDA, if anything is."""
    major = (torch_cuda or "").partition(".")[0]
    found = sorted(
        {name.lower().replace("_", "-") for name in installed if re.fullmatch(r"cupy([-_]cuda\d+x?)?", name.lower())}
    )
    remedy = f"pip install 'raypar[cuda{major}]'"
    if not major:
        return "Ray collective on GPUs needs a CUDA build of torch."
    if not found:
        return f"Ray collective on GPUs needs CuPy, which is missing. On every node: {remedy}"
    if wrong := [name for name in found if name != "cupy" and not name.startswith(f"cupy-cuda{major}")]:
        return f"{wrong[0]} does not match torch's CUDA {torch_cuda}. Uninstall it, then: {remedy}"
    return None


def require_cupy() -> None:
    """Raise a UsageError, with the command that installs it, unless the right CuPy is here."""
    import importlib.metadata

    installed = (distribution.name for distribution in importlib.metadata.distributions())
    if problem := cupy_problem(installed, torch.version.cuda):
        raise UsageError(problem)
