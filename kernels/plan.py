"""What each query may see: the one description that prefill, decoding and packed encoders give to attention.

Tokens are numbered by their *place* in a depth-first walk of the prefix tree. In that order each key is seen by one
contiguous range of places, `first <= place < stop`. Keys lie in *slots* of the KV cache, `PAGE` slots to a page.
Queries are cut into tiles, and each tile lists the pages that any of its queries sees.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAGE = 16
NOWHERE = np.iinfo(np.int32).max  # `first` of a slot that nothing sees; its `stop` is 0

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Plan:
    """One attention call. All tensors are int32, on the device."""

    tile: int  # queries to a tile
    slots: Tensor  # [new tokens]  where their keys and values are stored
    places: Tensor  # [queries]  ascending
    first: Tensor  # [slots]  the first place that sees each slot
    stop: Tensor  # [slots]  one past the last
    offsets: Tensor  # [tiles + 1]  tile t sees pages[offsets[t]:offsets[t + 1]]
    pages: Tensor


def staged(arrays: list[Ints], device: torch.device) -> Tensor:
    """The arrays joined as int32, in host memory that the device can copy from without the host waiting."""
    flat = torch.empty(sum(map(len, arrays)), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=flat.numpy())
    return flat


def upload(arrays: list[Ints], device: torch.device) -> tuple[Tensor, ...]:
    """Copies index arrays to the device as int32, in one transfer that does not wait for the device."""
    return staged(arrays, device).to(device, non_blocking=True).split_with_sizes([len(array) for array in arrays])


def download(values: Tensor) -> Callable[[], NDArray[Any]]:
    """Queues a copy to the host. The call that it gives waits for that copy, and not for what is queued later."""
    if not values.is_cuda:
        return values.numpy
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.current_stream(values.device).record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return copy.numpy().copy()  # pinned memory is scarce

    return wait


def ragged_arange(starts: Ints, counts: Ints) -> Ints:
    """The ranges `starts[i]:starts[i] + counts[i]`, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def tile_pages(places: Ints, page_first: Ints, page_stop: Ints, tile: int) -> tuple[Ints, Ints]:
    """`Plan.offsets` and `Plan.pages`, from the range of places that see each page."""
    begin, end = np.searchsorted(places, page_first), np.searchsorted(places, page_stop)
    seen = np.flatnonzero(begin < end)
    first_tile = begin[seen] // tile
    counts = (end[seen] - 1) // tile + 1 - first_tile
    tiles = ragged_arange(first_tile, counts)
    order = np.argsort(tiles, kind="stable")
    offsets = np.searchsorted(tiles[order], np.arange(-(-len(places) // tile) + 1))
    return offsets, np.repeat(seen, counts)[order]


class Ranges:
    """The range of places that see each slot, and each page. Plans are cut from it."""

    def __init__(self, pages: int) -> None:
        self.first = np.full(pages * PAGE, NOWHERE, np.int32)
        self.stop = np.zeros(pages * PAGE, np.int32)
        self.page_first = np.full(pages, NOWHERE, np.int32)
        self.page_stop = np.zeros(pages, np.int32)

    @classmethod
    def packed(cls, lengths: Ints, causal: bool) -> Ranges:
        """Sequences that lie end to end in the slots, each seeing only itself."""
        ends = np.cumsum(lengths)
        slots = np.arange(ends[-1])
        ranges = cls(-(-len(slots) // PAGE))
        ranges.show(slots, slots if causal else np.repeat(ends - lengths, lengths), np.repeat(ends, lengths))
        return ranges

    def show(self, slots: Ints, first: Ints, stop: Ints) -> None:
        """Makes hidden slots visible."""
        self.first[slots], self.stop[slots] = first, stop
        np.minimum.at(self.page_first, slots // PAGE, self.first[slots])
        np.maximum.at(self.page_stop, slots // PAGE, self.stop[slots])

    def hide(self, pages: Ints | slice) -> None:
        self.first.reshape(-1, PAGE)[pages] = self.page_first[pages] = NOWHERE
        self.stop.reshape(-1, PAGE)[pages] = self.page_stop[pages] = 0

    def grown(self, pages: int) -> Ranges:
        larger = Ranges(pages)
        for name, array in vars(self).items():
            getattr(larger, name)[: len(array)] = array
        return larger

    def plan(self, slots: Ints, places: Ints, tile: int, device: torch.device) -> Plan:
        offsets, pages = tile_pages(places, self.page_first, self.page_stop, tile)
        used = (pages.max(initial=-1) + 1) * PAGE
        return Plan(tile, *upload([slots, places, self.first[:used], self.stop[:used], offsets, pages], device))
