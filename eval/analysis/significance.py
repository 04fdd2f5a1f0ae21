"""Paired tests on arrays. Where a statistic is undefined it is None, and a note says why."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar as mcnemar_table
from statsmodels.stats.multitest import multipletests

ALPHA = 0.05
RESAMPLES = 2000
BATCH = 4_000_000  # group weights held at once
NOISE = 1e-12  # a difference between scores that is only rounding


@dataclass(frozen=True)
class SeedTest:
    t: float | None
    p: float | None
    cohen_d: float | None
    note: str = ""


@dataclass(frozen=True)
class Agreement:
    """Bland-Altman: the mean difference, and the limits within which 95% of normal differences would lie."""

    bias: float
    low: float
    high: float


@dataclass(frozen=True)
class Resampled:
    """A score under the bootstrap over example groups."""

    totals: np.ndarray  # [seed, group]
    size: float
    draws: np.ndarray  # [resample, seed]

    @property
    def mean(self) -> float:
        return float(self.totals.mean(0).sum() / self.size)


@dataclass(frozen=True)
class Difference:
    """A difference with its 95% percentile interval, and a two-sided p from the bootstrap's standard error."""

    value: float
    low: float
    high: float
    p: float


def seed_test(differences: np.ndarray) -> SeedTest:
    """Paired t-test and Cohen's d (mean over standard deviation), from the difference on each seed."""
    if len(differences) < 2:
        return SeedTest(None, None, None, "no t-test: fewer than two seeds in common")
    if np.abs(differences).max() < NOISE:
        return SeedTest(0.0, 1.0, 0.0, "equal on every seed")
    if np.ptp(differences) < NOISE:
        return SeedTest(None, None, None, "no t-test: the same difference on every seed")
    test = stats.ttest_1samp(differences, 0)
    return SeedTest(float(test.statistic), float(test.pvalue), float(differences.mean() / differences.std(ddof=1)))


def mcnemar(a: np.ndarray, b: np.ndarray) -> tuple[int, int, float]:
    """The rows that only a gets right, those that only b does, and the exact two-sided p (1 if there are none)."""
    only_a, only_b = int((a & ~b).sum()), int((b & ~a).sum())
    return only_a, only_b, float(mcnemar_table([[0, only_a], [only_b, 0]], exact=True).pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    return multipletests(p_values, method="holm")[1].tolist() if len(p_values) else []


def bland_altman(a: np.ndarray, b: np.ndarray) -> Agreement:
    difference = a - b
    bias, reach = float(difference.mean()), 1.96 * float(difference.std(ddof=1)) if len(difference) > 1 else 0.0
    return Agreement(bias, bias - reach, bias + reach)


def resample(scores: Sequence[np.ndarray], groups: np.ndarray, sizes: np.ndarray) -> list[Resampled]:
    """Bootstrap whole groups, with the same draws for every system, so that any two of them are paired.

    A system's `scores` are [seed, row]; its score is their sum over the sum of `sizes` [row].
    """
    totals = [np.stack([np.bincount(groups, seed) for seed in system]) for system in scores]
    columns = np.vstack([*totals, np.bincount(groups, sizes)]).T
    count, rng = len(columns), np.random.default_rng(0)
    batches = np.array_split(np.arange(RESAMPLES), min(RESAMPLES, 1 + RESAMPLES * count // BATCH))
    sums = np.vstack([_weights(rng, len(batch), count) @ columns for batch in batches])
    draws = np.split(sums[:, :-1] / np.maximum(sums[:, -1:], 1), np.cumsum([len(system) for system in totals])[:-1], 1)
    return [Resampled(total, float(sizes.sum()), draw) for total, draw in zip(totals, draws, strict=True)]


def difference(a: Resampled, b: Resampled, same_seeds: bool) -> Difference:
    """a - b, resampling seeds as well as groups: jointly if both ran on the same seeds, and otherwise apart."""
    rng = np.random.default_rng(1)
    weights_a = _weights(rng, RESAMPLES, len(a.totals))
    weights_b = weights_a if same_seeds else _weights(rng, RESAMPLES, len(b.totals))
    draws = (a.draws * weights_a).mean(1) - (b.draws * weights_b).mean(1)
    draws[np.abs(draws) < NOISE] = 0
    value, (low, high) = a.mean - b.mean, np.quantile(draws, [ALPHA / 2, 1 - ALPHA / 2])
    p = 2 * stats.norm.sf(abs(value) / max(draws.std(), NOISE))
    # A few groups that all lean one way give a narrow interval, yet cannot say more than as many coin tosses do.
    differing = int((np.abs(a.totals.mean(0) - b.totals.mean(0)) > NOISE).sum())
    return Difference(value, float(low), float(high), min(1.0, max(float(p), 2.0 ** (1 - differing))))


def _weights(rng: np.random.Generator, resamples: int, count: int) -> np.ndarray:
    """[resample, item]: how often each of `count` items is drawn, with replacement."""
    drawn = rng.integers(count, size=(resamples, count)) + np.arange(resamples)[:, None] * count
    return np.bincount(drawn.ravel(), minlength=resamples * count).reshape(resamples, count).astype(float)
