"""The settings of a training run, and the schedule that follows from them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kshot.errors import KshotError
from kshot.kernels.plan import Ints

LARGEST_SEED = 2**63 - 1


@dataclass(frozen=True)
class Recipe:
    """The defaults are BERT's."""

    seed: int = 42
    epochs: int = 3
    min_steps: int = 0  # a small data set is passed over more often, to take this many
    batch_size: int = 32
    learning_rate: float = 3e-5
    warmup: float = 0.1  # the share of steps over which the rate rises; it then falls to 0
    weight_decay: float = 0.01  # of matrices, not of biases and norms
    clip: float = 1.0  # the gradient's largest norm
    validations: int = 4  # in each of `epochs`
    patience: int = 4  # validations without a better score before training stops
    precision: str = "auto"
    token_budget: int | None = None  # tokens in one pass; a batch with more is accumulated over several

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "clip", "validations", "patience", "token_budget"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise KshotError(f"{name.replace('_', ' ')} is {value}: training needs a number above 0")
        if not 0 <= self.seed <= LARGEST_SEED:
            raise KshotError(f"the seed is {self.seed}: choose one from 0 to {LARGEST_SEED}")

    def steps(self, items: int) -> int:
        return max(self.min_steps, self.epochs * math.ceil(items / self.batch_size))

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 0. Neither the first step nor the last is wasted on a rate of 0."""
        rising = math.ceil(self.warmup * steps)
        return self.learning_rate * ((step + 1) / rising if step < rising else (steps - step) / (steps - rising))

    def validation_steps(self, steps: int) -> set[int]:
        """The numbers of finished steps at which to validate. The last step is one."""
        count = self.epochs * self.validations
        return {math.ceil(steps * i / count) for i in range(1, count + 1)}

    def batches(self, items: int, start: int = 0) -> Iterator[Ints]:
        """The shuffled batches from step `start` on."""
        per_epoch, order = math.ceil(items / self.batch_size), None
        for step in range(start, self.steps(items)):
            epoch, batch = divmod(step, per_epoch)
            if order is None or batch == 0:
                order = np.random.default_rng([self.seed, 0, epoch]).permutation(items)
            yield order[batch * self.batch_size : (batch + 1) * self.batch_size]
