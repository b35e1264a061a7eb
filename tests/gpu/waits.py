"""Finding the places where the host waits for the device."""

import contextlib
import sys
import warnings

import torch


@contextlib.contextmanager
def host_waits():
    """Yields a list that gets, for each wait, the innermost file of raypar's or transformers', and raypar's functions."""
    found = []

    def note():
        frames, frame = [], sys._getframe(1)
        while frame is not None:
            frames.append((frame.f_code.co_filename, frame.f_code.co_name))
            frame = frame.f_back
        if files := [file for file, _ in frames if "/raypar/nn/" in file or "/transformers/" in file]:
            file = "transformers" if "/transformers/" in files[0] else files[0].rpartition("/")[2]
            found.append((file, {name for file, name in frames if "/raypar/nn/" in file}))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "called a synchronizing" in str(message) and note()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
