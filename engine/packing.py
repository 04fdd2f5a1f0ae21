"""Lays independent sequences end to end, for encoders and for training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kshot.engine.stack import Batch
from kshot.kernels.plan import Ints, Ranges, ragged_arange, upload

if TYPE_CHECKING:
    from kshot.kernels.twins import TorchOps


@dataclass(frozen=True, eq=False)
class Item:
    """One sequence, special tokens included."""

    tokens: Ints
    second: int = 0  # where the tokens of segment 1 begin; 0 if there are none
    target: tuple[int, ...] = ()  # for training: the label, or the answer's first and last position

    def content(self) -> bytes:
        return np.asarray(self.tokens, np.int32).tobytes()


def lengths_of(items: Sequence[Item]) -> Ints:
    return np.fromiter((len(item.tokens) for item in items), np.int64, len(items))


def positions_in(lengths: Ints) -> Ints:
    """Each packed token's position in its own sequence."""
    return ragged_arange(np.zeros_like(lengths), lengths)


def rows_at(lengths: Ints, places: Ints) -> Ints:
    """The packed tokens at positions [sequences, n]."""
    return ((np.cumsum(lengths) - lengths)[:, None] + places).ravel()


def under_budget(lengths: Ints, budget: int) -> Iterator[slice]:
    """Cuts the sequences into runs of at most `budget` tokens. One that is longer is a run of its own."""
    ends = np.cumsum(lengths)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - lengths[start] + budget, side="right")))
        yield slice(start, stop)
        start = stop


def pack(items: Sequence[Item], causal: bool, ops: TorchOps, rows: Ints | None = None) -> Batch:
    """A batch in which each item sees only itself. `rows` are the packed tokens whose hidden states are wanted."""
    lengths = lengths_of(items)
    positions = positions_in(lengths)
    seconds = np.repeat([item.second or len(item.tokens) for item in items], lengths)
    arrays = [np.concatenate([item.tokens for item in items]), positions, np.where(positions < seconds, 0, 1)]
    tokens, device_positions, types = upload(arrays, ops.device)
    ranges, slots = Ranges.packed(lengths, causal), np.arange(len(positions))
    plan = ranges.plan(slots, slots, ops.tile, ops.device)
    if rows is None:
        return Batch(tokens, device_positions, plan, types=types)
    rows_plan = ranges.plan(slots, rows, ops.tile, ops.device)
    return Batch(tokens, device_positions, plan, rows_plan.places, rows_plan, types)


@dataclass(frozen=True)
class Extents:
    """Where packed sequences lie."""

    lengths: Ints
    longest: int  # no sequence is longer
    bounds: Tensor  # [sequences + 1]  where each begins
    places: Tensor  # [tokens]  in a grid of [sequences, longest]

    @classmethod
    def of(cls, lengths: Ints, device: torch.device, longest: int | None = None) -> Extents:
        longest = longest or int(lengths.max())
        arrays = [np.append(0, np.cumsum(lengths)), ragged_arange(np.arange(len(lengths)) * longest, lengths)]
        return cls(lengths, longest, *upload(arrays, device))

    def unpacked(self, values: Tensor, fill: float) -> Tensor:
        """[tokens, ...] -> [sequences, longest, ...], padded with `fill`."""
        padded = values.new_full((len(self.lengths) * self.longest, *values.shape[1:]), fill)
        return padded.index_copy(0, self.places.long(), values).unflatten(0, (len(self.lengths), self.longest))
