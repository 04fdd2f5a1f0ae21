"""Dropout whose masks, on a CPU, do not depend on how a batch is divided among passes or processes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kshot.kernels.plan import Ints

REACH = 1 << 16  # token offsets and site shifts are below this
WIDEST = 1 << 17  # the longest row of a mask: a model's width, or a sequence's length


class Dropout:
    """Torch's own masks, for a GPU, where they cost nothing."""

    def __call__(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if rate else x


@dataclass
class Pool:
    """One step's random numbers. Each row of a mask is a slice of them, which is far quicker than drawing it."""

    uniform: Tensor
    offsets: Ints  # [tokens of the whole batch]  where each token's rows begin
    seed: int  # of the shifts that set one site of dropout apart from the next
    _scaled: dict[tuple[float, torch.dtype], Tensor] = field(default_factory=dict)

    @classmethod
    def draw(cls, random: np.random.Generator, tokens: int) -> Pool:
        uniform = torch.from_numpy(random.random(2 * REACH + WIDEST, np.float32))
        return cls(uniform, random.integers(REACH, size=tokens), int(random.integers(1 << 62)))

    def rows(self, starts: Tensor, like: Tensor, rate: float) -> Tensor:
        """A mask shaped like `like`, scaled to keep the mean, with a row from each of `starts`."""
        if (rate, like.dtype) not in self._scaled:
            self._scaled[rate, like.dtype] = (self.uniform >= rate).to(like.dtype) / (1 - rate)
        slices = self._scaled[rate, like.dtype].unfold(0, like.shape[-1], 1)
        return slices.index_select(0, starts.flatten()).view(like.shape)


class PooledDropout(Dropout):
    """The masks of one pass, whose sequences have these lengths and begin at token `start` of the step's batch."""

    def __init__(self, pool: Pool, start: int, lengths: Ints) -> None:
        self._pool, self._shifts = pool, np.random.default_rng(pool.seed)
        self._tokens = torch.from_numpy(pool.offsets[start : start + lengths.sum()])
        self._sequences = self._tokens[np.cumsum(lengths) - lengths]

    def __call__(self, x: Tensor, rate: float) -> Tensor:
        """x is [tokens, width] or [sequences, width]."""
        return x * self._pool.rows(self.starts(len(x), 1), x, rate) if rate else x

    def starts(self, rows: int, heads: int) -> Tensor:
        """[rows, heads]: where the masks of the next site begin, for every token or for every sequence."""
        offsets = self._tokens if rows == len(self._tokens) else self._sequences
        return offsets[:, None] + torch.from_numpy(self._shifts.integers(REACH, size=heads))

    def at(self, starts: Tensor, x: Tensor, rate: float) -> Tensor:
        """Drops from x, whose rows take these of a site's `starts`."""
        return x * self._pool.rows(starts, x, rate)
