"""Decoding steps as CUDA graphs: a step is a hundred small kernels, which take longer to launch than to run."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from kshot.engine.cache import KVCache
from kshot.engine.replay import Replays
from kshot.engine.stack import Batch, Stack
from kshot.kernels.plan import PAGE, Ints, Plan, staged, tile_pages
from kshot.kernels.twins import TorchOps

STEP_TILE = 16  # decoded rows share few keys, so narrow tiles waste less and make more programs
ROW_STRIDE = 128


def padded_rows(rows: int) -> int:
    """A power of two up to `ROW_STRIDE`, and then a multiple of it."""
    return max(STEP_TILE, 1 << (rows - 1).bit_length()) if rows <= ROW_STRIDE else -(-rows // ROW_STRIDE) * ROW_STRIDE


class StepGraphs:
    """Runs decoding steps on padded rows and static inputs.

    Graphs hold the KV cache's addresses, so all are dropped when it grows.
    """

    def __init__(self, stack: Stack, ops: TorchOps, cache: KVCache, most_rows: int) -> None:
        self._stack, self._ops, self._cache, self._most_rows = stack, ops, cache, padded_rows(most_rows)
        self._addresses: list[tuple[int, int]] = []

    def forward(self, tokens: Ints, positions: Ints, slots: Ints, places: Ints) -> Tensor:
        """The hidden states [rows, width] of one token for each row. They last until the next step."""
        if (addresses := [(layer.data_ptr(), len(layer)) for layer in self._cache.layers]) != self._addresses:
            self._start_afresh()
            self._addresses = addresses
        size = padded_rows(len(tokens))
        inputs = self._padded(size, tokens, positions, slots, places)
        flat = staged(inputs, self._ops.device)
        self._buffer[: len(flat)].copy_(flat, non_blocking=True)
        return self._replays.run(size, partial(self._from_buffer, [len(array) for array in inputs[:-1]]))[: len(tokens)]

    def _start_afresh(self) -> None:
        self._replays = Replays(self._ops)
        pages, tiles = len(self._cache.layers[0]), self._most_rows // STEP_TILE
        room = 4 * self._most_rows + 2 * pages * PAGE + tiles + 1 + tiles * pages  # at most, each tile sees every page
        self._buffer = torch.empty(room, dtype=torch.int32, device=self._ops.device)

    def _padded(self, size: int, tokens: Ints, positions: Ints, slots: Ints, places: Ints) -> list[Ints]:
        """A batch's arrays, of which only the last varies in length. Padding stores nothing and sees nothing."""
        ranges = self._cache.ranges
        rows = np.empty((4, size), np.int32)
        rows[:, : len(tokens)], rows[:, len(tokens) :] = (tokens, positions, slots, places), [[0], [0], [-1], [-1]]
        offsets, pages = tile_pages(places, ranges.page_first, ranges.page_stop, STEP_TILE)
        empty_tiles = np.full(size // STEP_TILE + 1 - len(offsets), len(pages))
        return [*rows, ranges.first, ranges.stop, np.append(offsets, empty_tiles), pages]

    def _from_buffer(self, lengths: list[int]) -> Tensor:
        parts = self._buffer.split_with_sizes([*lengths, len(self._buffer) - sum(lengths)])
        tokens, positions, slots, places, first, stop, offsets, pages = parts
        batch = Batch(tokens, positions, Plan(STEP_TILE, slots, places, first, stop, offsets, pages))
        return self._stack.forward(self._ops, batch, self._cache.layers)
