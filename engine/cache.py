"""The paged KV cache: which pages are in use, and which prefixes stay between calls."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from kshot.engine.config import Config
from kshot.kernels.plan import PAGE, Ints, Ranges
from kshot.kernels.twins import TorchOps

KEPT_PATHS = 32
GROWTH = 1.25


class KVCache:
    """A page is in use while a place that is still to be computed sees it, or while a kept path holds it."""

    def __init__(self, ops: TorchOps, config: Config, keep_bytes: int) -> None:
        self._ops, self._shape = ops, (config.kv_heads, config.head_dim)
        self.layers: list[Tensor] = [ops.new_cache(1, *self._shape) for _ in range(config.layers)]
        self.page_bytes = sum(layer.nbytes for layer in self.layers)
        self.keep_pages = keep_bytes // self.page_bytes
        self.ranges = Ranges(1)
        self.kept: dict[bytes, Ints] = {}  # token ids -> their slots, the least recently used first
        self.held = np.zeros(1, bool)
        self._taken = np.zeros(1, bool)

    def begin(self) -> None:
        """Frees all but the kept paths, which nothing sees yet."""
        self.ranges.hide(slice(None))
        self.held[:] = False
        for slots in self.kept.values():
            self.held[slots // PAGE] = True
        self._taken[:] = self.held

    def working_pages(self) -> int:
        return int(np.count_nonzero(self._taken & ~self.held))

    def reserve(self, count: int) -> None:
        """Grows, if it must, to have that many free pages. Growing copies the cache, so it is best done seldom."""
        if (missing := count - np.count_nonzero(~self._taken)) > 0:
            self._grow(max(len(self._taken) + int(missing), int(len(self._taken) * GROWTH)))

    def allocate(self, count: int) -> Ints:
        """That many free pages."""
        self.reserve(count)
        pages = np.flatnonzero(~self._taken)[:count]
        self._taken[pages] = True
        return pages

    def release(self, next_place: int, decoding: Ints) -> None:
        """Frees the pages that are seen neither from `next_place` on, nor from the ascending `decoding` places."""
        first, stop = self.ranges.page_first, self.ranges.page_stop
        seen = (stop > next_place) | (np.searchsorted(decoding, first) < np.searchsorted(decoding, stop))
        pages = np.flatnonzero(self._taken & ~self.held & ~seen)
        self.ranges.hide(pages)
        self._taken[pages] = False

    def keep(self, paths: dict[bytes, Ints]) -> None:
        """Makes these the most recently used paths, the first one most of all, and drops what passes the budget."""
        kept: dict[bytes, Ints] = {}
        pages = np.zeros_like(self.held)
        for ids, slots in [*paths.items(), *reversed(self.kept.items())]:
            pages[slots // PAGE] = True
            if kept and (len(kept) == KEPT_PATHS or np.count_nonzero(pages) > self.keep_pages):
                break
            kept.setdefault(ids, slots)
        self.kept = dict(reversed(kept.items()))

    def _grow(self, pages: int) -> None:
        for i, layer in enumerate(self.layers):
            larger = self._ops.new_cache(pages, *self._shape)
            larger[: len(self._taken)] = layer[: len(self._taken)]
            self.layers[i] = larger
        more = (0, pages - len(self._taken))
        self.ranges, self.held, self._taken = (
            self.ranges.grown(pages),
            np.pad(self.held, more),
            np.pad(self._taken, more),
        )
