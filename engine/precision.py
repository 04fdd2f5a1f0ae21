"""Checked precision: 16 bits are kept only while they stay close to fp32."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kshot.engine.probe import agree
from kshot.engine.stack import Stack
from kshot.kernels.backends import choose_ops, fastest_precision
from kshot.kernels.twins import TorchOps

CHECK_ONE_IN = 500
FIRST_CHECK_ROWS = 4
FIRST_CHECK_BYTES = 4096  # of content; long rows are fewer
SMALLEST_TIE = 0.004  # nats for each token
TIE_FACTOR = 3  # times the largest error seen


@dataclass(frozen=True)
class Bound:
    """How far a token's log-probability may be from fp32's."""

    largest: float
    mean: float


BOUNDS = {"labels": Bound(0.01, 0.01), "text": Bound(0.05, 0.003)}
MEAN_NEEDS = 32  # tokens; the mean of fewer says little


class Precision:
    """The ops that a model runs on, and the record of how far they have been from fp32.

    Under `auto`, callers compute the rows that `sample` names with `exact` too, and pass the errors to `accept`.
    A kind of work (a key of `BOUNDS`) that fails is done in fp32 from then on.
    """

    def __init__(self, device: torch.device, requested: str = "auto", fast: TorchOps | None = None) -> None:
        """`fast` replaces the ops that would be chosen, to put a particular back end under the check."""
        self.requested = requested
        self.name = fastest_precision(device) if requested == "auto" else requested
        self.fast = fast or choose_ops(device, self.name)
        exact = choose_ops(device, "fp32") if device.type == "cpu" else TorchOps(device)
        self.exact = self.fast if type(self.fast) is type(exact) and not self.fast.rounds else exact
        self.refused: dict[str, float] = {}  # kind -> the error that ruled it out
        self._passed: dict[str, float] = {}  # kind -> the error of its first check
        self.reset()

    def confirm(self, stack: Stack) -> None:
        """The C++ fp32 kernels share their source with the int16 ones, so they judge them only if the twins agree."""
        twins = TorchOps(stack.device)
        if type(self.exact) is not TorchOps and not agree(stack, self.exact, twins):
            logging.getLogger(__name__).warning("the fp32 kernels differ from torch on this model: using torch")
            self.fast, self.exact = twins if self.fast is self.exact else self.fast, twins

    def reset(self) -> None:
        """Forgets all but each kind's first verdict, which belongs to the model."""
        self._largest = dict(self._passed)
        self.checked_rows = self.rescored_rows = 0

    def ops(self, kind: str) -> TorchOps:
        return self.exact if kind in self.refused else self.fast

    def checks(self, kind: str) -> bool:
        return self.requested == "auto" and self.ops(kind) is not self.exact

    def sample(self, kind: str, contents: Sequence[bytes]) -> NDArray[np.intp]:
        """The rows to check. They are chosen by content, so neither order nor batching changes them."""
        if not self.checks(kind):
            return np.empty(0, np.intp)
        hashes = np.fromiter(map(zlib.crc32, contents), np.int64, len(contents))
        chosen = hashes % CHECK_ONE_IN == 0
        if kind not in self._passed:
            first = np.argsort(hashes)[:FIRST_CHECK_ROWS]
            sizes = np.array([len(contents[i]) for i in first.tolist()])
            chosen[first[np.cumsum(sizes) - sizes < FIRST_CHECK_BYTES]] = True
        return np.flatnonzero(chosen)

    def has_passed(self, kind: str) -> bool:
        return kind in self._passed

    def accept(self, kind: str, errors: NDArray[np.floating], rows: int) -> bool:
        """Records the checked tokens' errors. False means that the work must be done again, now in fp32."""
        self.checked_rows += rows
        if not self.within(kind, errors, kind):
            return False
        largest = float(np.abs(errors).max(initial=0.0))
        self._passed.setdefault(kind, largest)
        self._largest[kind] = max(self._largest.get(kind, 0.0), largest)
        return True

    def within(self, bound: str, errors: NDArray[np.floating], kind: str) -> bool:
        """Whether the errors are within one of the `BOUNDS`. If not, that `kind` of work is refused."""
        errors = np.abs(errors)
        largest, mean = float(errors.max(initial=0.0)), float(errors.sum()) / max(errors.size, MEAN_NEEDS)
        if largest <= BOUNDS[bound].largest and mean <= BOUNDS[bound].mean:
            return True
        self.refused[kind] = largest
        logging.getLogger(__name__).warning(
            "%s is too far from fp32 on this model's %s (by up to %.3g a token): using fp32", self.name, kind, largest
        )
        return False

    def tie_margin(self, kind: str) -> float:
        """A lead, for each token, that this precision's error could overturn."""
        return max(SMALLEST_TIE, TIE_FACTOR * self._largest.get(kind, 0.0)) if self.checks(kind) else 0.0

    def near_ties(self, kind: str, scores: NDArray[np.floating], tokens: Any = 1) -> NDArray[np.bool_]:
        """[row, choice]: the choices, the best among them, that could be best in fp32 if more than one could."""
        reach = self.tie_margin(kind) / 2 * np.sqrt(tokens)
        contenders = scores + reach > (scores - reach).max(1, keepdims=True)
        return contenders & (contenders.sum(1, keepdims=True) > 1)

    def describe(self) -> dict[str, Any]:
        used = dict.fromkeys(self._passed, self.name) | dict.fromkeys(self.refused, "fp32")
        return {
            "kernels": self.fast.name,
            "precision_requested": self.requested,
            "precision": "+".join(sorted(set(used.values()))) or self.name,
            "largest_error": max((e for kind, e in self._largest.items() if kind not in self.refused), default=None),
            "checked_rows": self.checked_rows,
            "rescored_rows": self.rescored_rows,
        }
