"""The key-value cache's memory: how much it may take, and taking it as requests need it."""

from __future__ import annotations

import psutil
import torch
from torch import Tensor

from raypar.errors import UsageError
from raypar.nn.collectives import host
from raypar.rank.context import Rank

USABLE = 0.9  # Of a GPU's memory. The rest is for CUDA, NCCL, a step of generation and the gaps between tensors.
SMALL_BYTES = 1 << 20  # Up to this size, torch cuts tensors out of shared blocks.
REPLICA = ("tp", "cp", "pp")


class KVCache:
    """The tensors of one rank's key-value cache.

    Of a given size it is taken whole. By default it grows, and so leaves to training what no request needs. All ranks
    of a replica make it, and call `grow`, together.
    """

    def __init__(self, forms: list[Tensor], cache_bytes: int | None, me: Rank, page_tokens: int) -> None:
        """`forms` are the tensors with no slots."""
        self.page_tokens = page_tokens
        self._forms = forms
        self._me = me
        self._page_bytes = self.page_tokens * sum(form.shape[1:].numel() * form.itemsize for form in forms)
        self.most_pages = self._pages_in(_spare_bytes(me) if cache_bytes is None else int(cache_bytes))
        if self.most_pages < 1:
            raise UsageError(
                f"The cache has no room for one page, of {self._page_bytes:,} bytes. Give more cache_bytes."
            )
        self._least_pages = 1 if cache_bytes is None else self.most_pages
        self.release()

    @property
    def is_final(self) -> bool:
        """Whether it cannot grow any more."""
        return self.pages >= self.most_pages

    def reset(self, pages: int) -> None:
        """Go on with these of its pages, whose contents no longer count."""
        self.pages = max(pages, self._least_pages)
        self._is_full = False

    def release(self) -> None:
        """Free all the memory."""
        self.tensors = list(self._forms)
        self._allocated = 0
        self.reset(0)

    def take(self, pages: int) -> None:
        """Allocate that many, and keep what is there. One layer is copied at a time."""
        if self._allocated < pages:
            for at, old in enumerate(self.tensors):
                if len(old) < pages * self.page_tokens:
                    self.tensors[at] = old.new_empty(pages * self.page_tokens, *old.shape[1:])
                    self.tensors[at][: len(old)] = old
        self.pages = self._allocated = pages

    def grow(self, running: int, largest: int, idle: int) -> None:
        """Make room, in pages, for the `running` requests if memory allows, and for the `largest` in any case.

        For the `idle` pages, which hold prefixes that a later request may share, it grows only to half of its limit.
        """
        limit = self.most_pages if running > self.pages else self.most_pages // 2
        if self.pages >= min(running + idle, limit) or (self._is_full and self.pages >= largest):
            return
        wanted = min(max(running + idle, 2 * self.pages), limit)
        copied = max((tensor.nbytes for tensor in self.tensors), default=0)
        fitting = self.pages + max(0, self._pages_in(_spare_bytes(self._me) - copied))
        self._is_full = fitting < wanted
        self.take(min(max(min(wanted, fitting), largest), self.most_pages))
        if copied > SMALL_BYTES:
            torch.cuda.empty_cache()  # No larger tensor fits in the old blocks, and NCCL cannot make torch free them.

    def _pages_in(self, size: int) -> int:
        """The fewest that any rank of the replica has room for."""
        return -host.highest([-(size // self._page_bytes)], self._me, *REPLICA)[0]


def _spare_bytes(me: Rank) -> int:
    """How much more memory this rank may take for its cache."""
    if me.device.type != "cuda":
        return int(psutil.virtual_memory().available) // 4 // me.local_size
    free, total = torch.cuda.mem_get_info(me.device)
    own = total * min(me.process.gpu_share, torch.cuda.get_per_process_memory_fraction(me.device))
    allocated = torch.cuda.memory_allocated(me.device)
    free += torch.cuda.memory_reserved(me.device) - allocated
    return int(min(own - allocated, free) - (1 - USABLE) * own)
