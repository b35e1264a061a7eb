"""Which tensor of the key-value cache, and which of a request's pages, each layer uses.

Layers with a sliding window give their pages up sooner than the others. So that any request can then take such a page
for any of its layers, the layers are put in groups of equal size, each with one window. A page holds a few tokens for one
group, and the groups share the tensors: the first layer of every group has its pages in the first, and so on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from raypar.nn.collectives import host, mappings
from raypar.nn.inference.pages import FLASH_PAGE_TOKENS, PAGE_TOKENS
from raypar.rank.context import Rank

MOST_GROUPS = 8  # Each costs the host some work in every step. With more, all layers are one group, and keep all pages.

Use = tuple[int, int]  # A layer's number, and how often it has attended before in the same pass.


class KVCacheSpec(NamedTuple):
    """What one use of attention keeps for each token, and for how long."""

    form: Tensor  # [no slots, heads, the key's size and the value's]
    window: int | None
    takes_flash: bool


class CacheLocation(NamedTuple):
    """Where a layer's keys and values are."""

    tensor: int
    group: int


class CacheLayout:
    """The cache's groups and tensors, for a model and perhaps its draft. A replica's ranks make it together."""

    def __init__(self, models: Sequence[dict[Use, KVCacheSpec]], me: Rank) -> None:
        lacks_flash = not all(need.takes_flash for needs in models for need in needs.values())
        self.page_tokens = PAGE_TOKENS if host.highest([lacks_flash], me, "tp", "cp", "pp")[0] else FLASH_PAGE_TOKENS
        own = [need.window or 0 for needs in models for need in needs.values()]
        counts = Counter(window for stage in mappings.all_objects(own, me.host_group("pp")) for window in stage)
        size = min(counts.values())
        windows = [window or None for window in sorted(counts) for _ in range(0, counts[window], size)]
        self.windows = windows if len(windows) <= MOST_GROUPS else [None]  # Of each group.
        self.forms: list[Tensor] = []  # Of each tensor.
        self.locations: list[dict[Use, CacheLocation]] = [{} for _ in models]
        tensors: dict[object, int] = {}
        dealt: Counter[object] = Counter()
        for locations, needs in zip(self.locations, models, strict=True):
            for use, (form, window, _) in needs.items():
                groups = [at for at, own_window in enumerate(self.windows) if own_window == window] or [0]
                kind = form.shape, form.dtype
                depth, at = divmod(dealt[kind, groups[0]], len(groups))
                dealt[kind, groups[0]] += 1
                if (kind, depth) not in tensors:
                    tensors[kind, depth] = len(self.forms)
                    self.forms.append(form)
                locations[use] = CacheLocation(tensors[kind, depth], groups[at])
