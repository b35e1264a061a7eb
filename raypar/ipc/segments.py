"""Shared memory without a name. Needs no torch.

A segment is a memfd, and passes between processes only as a descriptor over a Unix socket. So no other user can open
it, nothing is left after SIGKILL, and the size of /dev/shm does not matter.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

AnyBytes = ctypes.c_ubyte * 2**46  # One array type for all sizes: ctypes keeps every type that it has made.

_CLOSE_ON_EXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def are_on() -> bool:
    """Whether this system has nameless shared memory, and the user has not turned it off."""
    return hasattr(_libc, "memfd_create") and os.environ.get("RAYPAR_SHARED_MEMORY") != "0"


def memfd(name: str) -> int:
    """As `os.memfd_create`, which conda's Python lacks, and so Ray's own images do."""
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def create(reserve: int = 0) -> int:
    """Return a new segment's descriptor. Memory reserved now is an OSError if it is short, and never a bus error."""
    if not are_on():
        raise OSError("shared memory is off")
    descriptor = memfd("raypar")
    try:
        if reserve:
            os.posix_fallocate(descriptor, 0, reserve)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach(descriptor: int, size: int, writable: bool) -> memoryview:
    """Map a segment until the last view of it goes. Unlike with Python's mmap, no descriptor stays open."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _libc.mmap(None, size, protection, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    array = AnyBytes.from_address(address)
    weakref.finalize(array, _libc.munmap, address, size).atexit = False
    return memoryview(array).cast("B")[:size]


def prefer_huge_pages(address: int, size: int) -> None:
    """Advise the kernel to back this memory with huge pages, which take fewer faults to fill."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
