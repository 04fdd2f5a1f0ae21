"""Runs groups of work at the checked precision, within the device's memory."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch

from kshot.engine.models import StackModel, TransformersModel
from kshot.engine.picking import Picker, Row
from kshot.engine.precision import Precision
from kshot.engine.runner import Budget, Runner, TokenScores
from kshot.engine.tokens import ID_BYTES, Request, scored_tokens
from kshot.errors import KshotError
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

CONTEXT_CHECKED = 16  # tokens of each row's context that the first check scores too

Checked = list[tuple[Request, np.ndarray]]  # a row's requests, each with its tokens' scores


class StartAgain(Exception):
    """The precision or the budget has changed, so the call's work must be done anew."""


def _quiet(share: float) -> None:
    pass


class Executor:
    """Holds a runner, with its KV cache, for each precision in use."""

    def __init__(self, model: StackModel | TransformersModel, precision: Precision, budget: Budget) -> None:
        self.model, self.precision, self.first_budget = model, precision, budget
        self.reset()

    def reset(self) -> None:
        self.budget, self.asked, self.computed = self.first_budget, 0, 0
        self._runners: dict[TorchOps, Runner] = {}
        self.precision.reset()

    def until_done[T](self, work: Callable[[], T]) -> T:
        """Calls `work` until it neither fails a check nor runs out of memory."""
        asked = self.asked
        while True:
            self._due: dict[str, list[Checked]] = {}  # by kind
            try:
                with torch.no_grad(), strict_products(self.precision.fast.device):
                    return work()
            except StartAgain:
                self._runners.clear()
            except torch.OutOfMemoryError as error:
                if self.budget.tokens == 1:
                    raise KshotError("this model does not fit in the device's memory: choose a smaller one") from error
                self.budget = self.budget.halved()
                self._runners.clear()
                logging.getLogger(__name__).warning("out of memory: the token budget is now %d", self.budget.tokens)
            self.asked = asked

    def queue(
        self,
        ops: TorchOps,
        requests: Sequence[Request],
        rows: Sequence[Row] = (),
        picker: Picker | None = None,
        report: Callable[[float], None] = _quiet,
    ) -> Callable[[], TokenScores]:
        """As `Runner.run`."""
        if ops not in self._runners:
            self._runners[ops] = self.model.runner(ops, self._budget_for(ops))
        runner = self._runners[ops]
        before = runner.computed
        fetch = runner.run(requests, rows, picker, report)
        self.computed += runner.computed - before
        report(1.0)
        return fetch

    def _budget_for(self, ops: TorchOps) -> Budget:
        """On a CPU, fp32 that only checks 16 bits takes smaller chunks: it has few rows, at twice the bytes."""
        checking = ops.device.type == "cpu" and ops is not self.precision.fast and not self.precision.refused
        return self.budget.halved() if checking else self.budget

    def admit(self, lengths: Sequence[int]) -> None:
        """Counts the tokens that the model would read for each request alone, and refuses one that cannot fit."""
        if (longest := max(lengths)) > self.model.context:
            raise KshotError(
                f"a request needs {longest} tokens, but the model's context is {self.model.context}: shorten it"
            )
        self.asked += sum(lengths)

    def check(self, kind: str | None, requests: Sequence[Request], logprobs: np.ndarray, bounds: Sequence[int]) -> None:
        """Samples rows for `settle`. Row i is `requests[bounds[i]:bounds[i + 1]]`; `logprobs` are by token."""
        precision = self.precision
        if not np.isfinite(logprobs).all():
            if kind and precision.checks(kind) and not precision.accept(kind, logprobs[~np.isfinite(logprobs)], 0):
                raise StartAgain
            raise KshotError("the model's scores are not finite: use the precision auto, or check its weights")
        if not kind or not len(rows := precision.sample(kind, [requests[start][0] for start in bounds[:-1]])):
            return
        ends = np.append(0, np.cumsum(scored_tokens(requests)))
        for row in rows:
            chosen = range(bounds[row], bounds[row + 1])
            checked = [(requests[i], logprobs[ends[i] : ends[i + 1]].copy()) for i in chosen]
            self._due.setdefault(kind, []).append(checked)
        if not precision.has_passed(kind):
            self.settle()

    def settle(self) -> None:
        """Compares the sampled rows with fp32. It ends a call: on a GPU, many rows cost little more than one."""
        while self._due:
            self._compare(*self._due.popitem())

    def _compare(self, kind: str, rows: list[Checked]) -> None:
        precision = self.precision
        sample, found = [request for row in rows for request, _ in row], [part for row in rows for _, part in row]
        contexts = []
        if kind == "labels" and not precision.has_passed(kind):  # a few labels are too little to judge a model by
            contexts = [_end_of(context) for ((context, _), _), *_ in rows if len(context) > ID_BYTES]
        if contexts:
            found.append(self.queue(precision.fast, contexts)().logprobs)
        errors = np.concatenate(found) - self.queue(precision.exact, sample + contexts)().logprobs
        counts = scored_tokens(sample)
        errors, of_contexts = np.split(errors, [counts.sum()])
        if kind == "labels":
            errors = np.add.reduceat(errors, np.cumsum(counts) - counts) / counts
        if not (precision.within("text", of_contexts, kind) and precision.accept(kind, errors, len(rows))):
            raise StartAgain


def _end_of(context: bytes) -> Request:
    cut = max(len(context) - CONTEXT_CHECKED * ID_BYTES, ID_BYTES)
    return context[:cut], context[cut:]
