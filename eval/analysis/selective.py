"""Selective prediction: answer only where confidence reaches a threshold."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kshot.errors import KshotError

RISK = 0.05  # the lower bound on accuracy is one-sided, at 95%
CANDIDATES = 200  # thresholds tried, at even steps of coverage


@dataclass(frozen=True)
class Threshold:
    """Answer where confidence >= `value`. `value` is None when the rows cannot show that the target is met."""

    target: float
    value: float | None
    rows: int
    coverage: float
    accuracy: float | None
    lower_bound: float  # at `value`; where the target is not met, the highest that any threshold gives

    def accepts(self, confidence: np.ndarray) -> np.ndarray:
        return np.zeros(len(confidence), bool) if self.value is None else confidence >= self.value

    def __str__(self) -> str:
        if self.value is None:
            return (
                f"{self.target:.1%} accuracy cannot be met with these {self.rows:,} rows: "
                f"the most that any threshold assures is {self.lower_bound:.1%}"
            )
        return (
            f"a confidence of at least {self.value:.4f} keeps {self.coverage:.1%} of {self.rows:,} rows, "
            f"at an accuracy of at least {self.lower_bound:.1%} (one-sided 95% bound)"
        )


def coverage_curve(confidence: np.ndarray, correct: np.ndarray) -> pd.DataFrame:
    """One row per distinct `threshold`, highest first: rows `kept`, the `hits` among them, `coverage`, `accuracy`."""
    values, index = np.unique(-confidence, return_inverse=True)
    kept, hits = np.bincount(index).cumsum(), np.bincount(index, correct).cumsum()
    return pd.DataFrame(
        {"threshold": -values, "kept": kept, "hits": hits, "coverage": kept / kept[-1], "accuracy": hits / kept}
    )


def thinned(curve: pd.DataFrame, points: int) -> pd.DataFrame:
    """At most so many points of a curve, at even steps of coverage, the last included."""
    return curve.iloc[np.unique(np.searchsorted(curve["coverage"], np.arange(1, points + 1) / points))]


def curve_area(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Area under accuracy against coverage. Tied rows enter together, so constant confidence gives the accuracy."""
    curve = coverage_curve(confidence, correct)
    return float(np.average(curve["accuracy"], weights=np.diff(curve["kept"], prepend=0)))


def fit_threshold(confidence: np.ndarray, correct: np.ndarray, target: float) -> Threshold:
    """The lowest threshold at which the Clopper-Pearson lower bound on accuracy reaches `target`."""
    from scipy.special import betaincinv  # metrics imports this module after every cell, and SciPy loads slowly

    if not 0 < target < 1:
        raise KshotError(f"the target accuracy is {target}; give a fraction between 0 and 1, such as 0.95")
    curve = thinned(coverage_curve(confidence, correct), CANDIDATES)
    hits, misses = curve["hits"].to_numpy(), (curve["kept"] - curve["hits"]).to_numpy()
    bound = np.where(hits > 0, betaincinv(np.maximum(hits, 1), misses + 1, RISK), 0.0)
    met = np.flatnonzero(bound >= target)
    if not len(met):
        return Threshold(target, None, len(correct), 0.0, None, float(bound.max()))
    value, coverage, accuracy = map(float, curve.iloc[met[-1]][["threshold", "coverage", "accuracy"]])
    return Threshold(target, value, len(correct), coverage, accuracy, float(bound[met[-1]]))
