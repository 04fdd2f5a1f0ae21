"""Runs independent sequences through a stack: packed under a token budget, at the checked precision."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kshot.engine.groups import one_behind
from kshot.engine.packing import Item, lengths_of, pack, rows_at, under_budget
from kshot.engine.precision import Precision
from kshot.engine.stack import Stack
from kshot.errors import KshotError
from kshot.kernels.native import NativeOps
from kshot.kernels.plan import PAGE, Ints, download
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

TOKEN_BUDGETS = {"cpu": 1024, "cuda": 16384}
KIND = "labels"  # of work, for `Precision`

Floats = NDArray[np.floating]
Progress = Callable[[int], object]
Rule = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Work[Input, Result]:
    """How one head turns inputs into results."""

    compute: Callable[[TorchOps, Sequence[Input]], Iterator[Result]]
    content: Callable[[Input], bytes]  # by which inputs are chosen for the check
    scores: Callable[[list[Result]], Floats]  # log-probabilities [input, choice]
    tokens: Any = 1  # how many terms each choice's score sums
    rules: Sequence[Rule] = ()  # other scores, under which near ties matter too


class Passes:
    def __init__(self, stack: Stack, precision: Precision, token_budget: int | None = None) -> None:
        if token_budget is not None and token_budget < 1:
            raise KshotError(f"the token budget is {token_budget}: give 1 or more")
        self.stack, self.precision = stack, precision
        precision.confirm(stack)
        self._first_budget = token_budget or TOKEN_BUDGETS[stack.device.type]
        self._scratch: dict[TorchOps, Tensor] = {}
        self.reset()

    def reset(self) -> None:
        self.token_budget, self.computed = self._first_budget, 0
        self.precision.reset()

    def describe(self) -> dict[str, Any]:
        return self.precision.describe() | {
            "token_budget": self.token_budget,
            "out_of_memory": self.token_budget < self._first_budget,
            "tokens_computed": self.computed,
        }

    def checked[Input, Result](
        self, work: Work[Input, Result], inputs: Sequence[Input], progress: Progress | None = None, exact: bool = False
    ) -> list[Result]:
        """Each input's result, within the precision's bound and with near ties settled in fp32."""
        precision = self.precision

        def in_fp32(rows: Ints) -> list[Result]:
            return self._results(work, precision.exact, [inputs[row] for row in rows])

        results = self._results(work, precision.exact if exact else precision.ops(KIND), inputs, progress)
        if exact or not results or not precision.checks(KIND):
            return results
        fast = work.scores(results)
        if len(rows := precision.sample(KIND, [work.content(each) for each in inputs])):
            right = work.scores(in_fp32(rows))
            errors = np.subtract(fast[rows], right, out=np.zeros_like(right), where=right != -np.inf)
            if not precision.accept(KIND, errors / work.tokens, len(rows)):
                return in_fp32(np.arange(len(inputs)))
        views = [fast, *(rule(fast) for rule in work.rules)]
        ties = np.any([precision.near_ties(KIND, view, work.tokens) for view in views], axis=(0, 2))
        rows = np.flatnonzero(ties | np.isnan(fast).any(1))
        for row, result in zip(rows, in_fp32(rows), strict=True):
            results[row] = result
        precision.rescored_rows += len(rows)
        return results

    def run(
        self, ops: TorchOps, items: Sequence[Item], places: Ints | None, head: Callable[[Tensor, Ints], Tensor]
    ) -> Iterator[Floats]:
        """The rows of `head(hidden states, lengths)`, pass after pass.

        `places` [items, n] are the positions whose states are wanted, or None for all.
        """
        config, lengths = self.stack.config, lengths_of(items)
        if not ((lengths > 0) & (lengths <= config.context)).all():
            raise KshotError(f"a sequence must have from 1 to {config.context} tokens for this model: shorten the text")

        def queued(part: slice) -> Callable[[], Floats]:
            rows = None if places is None else rows_at(lengths[part], places[part])
            batch = pack(items[part], config.causal, ops, rows)
            caches = [self._cache(ops, len(batch.tokens))] * config.layers  # no layer reads another's keys
            values = head(self.stack.forward(ops, batch, caches), lengths[part])
            self.computed += len(batch.tokens)
            return download(values)

        for fetch in one_behind(map(queued, under_budget(lengths, self.token_budget)), ops.device):
            yield from fetch()

    def _results[Input, Result](
        self, work: Work[Input, Result], ops: TorchOps, inputs: Sequence[Input], progress: Progress | None = None
    ) -> list[Result]:
        """When memory runs out, it goes on from where it was with half the budget."""
        results: list[Result] = []
        while len(results) < len(inputs):
            try:
                with torch.no_grad(), strict_products(self.stack.device):
                    for result in work.compute(ops, inputs[len(results) :]):
                        results.append(result)
                        if progress:
                            progress(1)
            except torch.OutOfMemoryError as error:
                if self.token_budget == 1:
                    raise KshotError("one sequence does not fit in the device's memory: lower max tokens") from error
                self.token_budget //= 2
                logging.getLogger(__name__).warning("out of memory: the token budget is now %d", self.token_budget)
        return results

    def _cache(self, ops: TorchOps, tokens: int) -> Tensor | None:
        """The C++ kernels attend to paged copies of the keys and values. The others read them where they are."""
        if not isinstance(ops, NativeOps):
            return None
        if len(self._scratch.get(ops, ())) * PAGE <= tokens:
            config = self.stack.config
            self._scratch[ops] = ops.new_cache(tokens // PAGE + 1, config.kv_heads, config.head_dim)
        return self._scratch[ops]
