"""Computes a tree's tokens in depth-first order, a chunk at a time."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from kshot.engine.cache import KVCache
from kshot.engine.stack import Batch, Stack
from kshot.engine.tree import LEAF, Tree
from kshot.kernels.plan import PAGE, Ints, upload
from kshot.kernels.twins import TorchOps

NO_PLACES = np.empty(0, np.int32)


class Walk:
    """One pass over a tree. Tokens that the cache has kept are not computed again, unless they are read."""

    def __init__(self, stack: Stack, ops: TorchOps, cache: KVCache, tree: Tree) -> None:
        self.stack, self.ops, self.cache, self.tree = stack, ops, cache, tree
        self._read = np.zeros(len(tree.tokens), bool)
        self._read[tree.read_places] = True
        self._slots = np.full(len(tree.tokens), -1, np.int32)
        cache.begin()
        self._reuse_kept_paths()
        self._todo = np.flatnonzero((self._slots < 0) & (tree.tokens != LEAF))
        self.computed, self.size = 0, len(self._todo)
        self._hubs: dict[bytes, Ints] = {}
        self._held = np.zeros(len(tree.tokens), bool)
        for hub in tree.hubs():
            path = tree.path(hub)
            if not self._hubs or np.count_nonzero(self._held) + len(path) <= cache.keep_pages * PAGE:
                self._hubs[hub], self._held[path] = path, True

    def _reuse_kept_paths(self) -> None:
        for ids, slots in reversed(self.cache.kept.items()):
            path = self.tree.path(ids)
            new = (self._slots[path] < 0) & ~self._read[path]
            self._place(path[new], slots[: len(path)][new])

    def _place(self, places: Ints, slots: Ints) -> None:
        self._slots[places] = slots
        self.cache.ranges.show(slots, places, self.tree.stop[places])

    @property
    def finished(self) -> bool:
        return self.computed == self.size

    def release(self, decoding: Ints = NO_PLACES) -> None:
        """Frees the pages that neither the rest of the tree nor the `decoding` places see."""
        self.cache.release(len(self._slots) if self.finished else int(self._todo[self.computed]), decoding)

    def pages_for(self, budget: int) -> int:
        """About how many pages a chunk of `budget` tokens takes, with the path that leads to it."""
        return min(self.size, budget + int(self.tree.positions.max())) // PAGE + 2

    def advance(self, budget: int) -> tuple[Ints, Tensor]:
        """Computes up to `budget` more tokens. Gives the places that are read among them, and their hidden states."""
        places = self._todo[self.computed : self.computed + budget]
        self.computed += len(places)
        pages = self.cache.allocate(-(-len(places) // PAGE))
        slots = (pages[:, None] * PAGE + np.arange(PAGE)).ravel()[: len(places)]
        self._place(places, slots)
        self.cache.held[slots[self._held[places]] // PAGE] = True
        rows = np.flatnonzero(self._read[places])
        batch = self.batch(self.tree.tokens[places], self.tree.positions[places], slots, places, rows)
        return places[rows], self.stack.forward(self.ops, batch, self.cache.layers)

    def batch(self, tokens: Ints, positions: Ints, slots: Ints, places: Ints, rows: Ints | None = None) -> Batch:
        """The forward pass of tokens whose slots are visible already."""
        ranges, tile, device = self.cache.ranges, self.ops.tile, self.ops.device
        plan = ranges.plan(slots, places, tile, device)
        if rows is None or len(rows) == len(tokens):
            on_device = upload([tokens, positions], device)
            return Batch(on_device[0], on_device[1], plan)
        on_device = upload([tokens, positions, rows], device)
        return Batch(on_device[0], on_device[1], plan, on_device[2], ranges.plan(slots, places[rows], tile, device))

    def finish(self) -> None:
        """Leaves the tree's most useful paths in the cache."""
        self.cache.keep({hub: self._slots[path] for hub, path in self._hubs.items()})
