"""Training steps as CUDA graphs: a step is a thousand kernels, which take longer to launch than to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from kshot.engine.packing import Item, lengths_of
from kshot.engine.replay import Owner, Replays
from kshot.engine.training.transformer import Inputs, Transformer

BLOCK = 128  # tokens; flash attention's kernels take that many at a time
SIZES_AN_OCTAVE = 8


def filled(items: Sequence[Item], context: int) -> tuple[list[Item], int]:
    """The items and then fillers, which bring their tokens to one of a few totals; and a length that none passes."""
    lengths = lengths_of(items)
    longest, tokens = min(-(-int(lengths.max()) // BLOCK) * BLOCK, context), int(lengths.sum())
    stride = max(BLOCK, (1 << tokens.bit_length() - 1) // SIZES_AN_OCTAVE)
    count = stride // max(longest - 1, 1) + 1
    parts = np.array_split(np.zeros(count + -(tokens + count) % stride, np.int32), count)
    return [*items, *(Item(part, target=(0,) * len(items[0].target)) for part in parts)], longest


class TrainingGraphs:
    """Runs steps on filled batches and static inputs."""

    def __init__(self, learner: Transformer, owner: Owner) -> None:
        self._learner, self._replays = learner, Replays(owner)
        self._inputs: dict[tuple[int, ...], Inputs] = {}

    def run(self, items: Sequence[Item], step: Callable[[Inputs, int], Tensor]) -> Tensor:
        """`step(inputs, count)` learns from the first `count` of its inputs."""
        inputs = self._learner.inputs(*filled(items, self._learner.stack.config.context))
        size = len(items), len(inputs.targets), len(inputs.batch.tokens), inputs.extents.longest
        static = self._inputs.setdefault(size, inputs)
        for old, new in zip(static.tensors(), inputs.tensors(), strict=True):
            old.copy_(new)
        return self._replays.run(size, lambda: step(static, len(items)))
