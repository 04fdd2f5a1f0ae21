"""Maps from raw to calibrated confidence, and their scoring on rows that did not fit them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_expit, log_softmax, logit

from kshot.errors import KshotError
from kshot.eval.analysis.reliability import EPSILON
from kshot.eval.analysis.rows import LABELLED, confidences, group_codes, label_logprobs
from kshot.eval.analysis.selective import fit_threshold

FOLDS = 5
TEMPERATURES = (0.01, 100.0)  # rows that are all right, or no better than chance, end at a bound


@dataclass(frozen=True)
class Calibrator:
    """A temperature for label probabilities, or else a logistic map of an answer's log-odds. The fields suit JSON."""

    temperature: float | None = None
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, kind: str, rows: pd.DataFrame) -> "Calibrator":
        return _fit(*_scores_and_gold(kind, rows))

    def confidence(self, rows: pd.DataFrame) -> np.ndarray:
        """The calibrated confidence of each row. Needs no gold label, and no row affects another."""
        return self.apply(_scores(rows, by_label=self.temperature is not None))

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """The same from log-probabilities [row, label], or from raw confidences [row]."""
        if self.temperature is not None:
            return np.exp(apply_temperature(scores, self.temperature).max(1))
        return expit(self.slope * _log_odds(scores) + self.intercept)


@dataclass(frozen=True)
class CrossFit:
    """For each row, what a calibrator and a threshold fitted on the other folds give it."""

    confidence: np.ndarray
    accepted: np.ndarray


def apply_temperature(logprobs: np.ndarray, temperature: float) -> np.ndarray:
    return log_softmax(logprobs / temperature, axis=1)


def fit_temperature(logprobs: np.ndarray, gold: np.ndarray) -> float:
    """The temperature with the least negative log-likelihood; 1 where the rows say nothing about it."""
    margins = logprobs - logprobs.max(1, keepdims=True)
    gold_margins = margins[np.arange(len(gold)), gold]
    possible = np.isfinite(gold_margins)  # no temperature moves a probability of 0
    margins, gold_margins = np.ascontiguousarray(margins[possible].T), gold_margins[possible]
    if not margins[np.isfinite(margins)].any():
        return 1.0

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return float((np.log(np.exp(margins * scale).sum(0)) - gold_margins * scale).mean())

    return float(np.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x))


def fit_logistic(confidence: np.ndarray, correct: np.ndarray) -> tuple[float, float]:
    """Slope and intercept of Platt's map, whose softened targets keep them finite when one outcome is missing.

    The slope stays positive, so that calibrating never reverses the order of the answers.
    """
    odds, right = _log_odds(confidence), correct.sum()
    target = np.where(correct, (right + 1) / (right + 2), 1 / (len(correct) - right + 2))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        z = weights[0] * odds + weights[1]
        residual = expit(z) - target
        return ((1 - target) * z - log_expit(z)).mean(), np.array([(residual * odds).mean(), residual.mean()])

    slope, intercept = minimize(loss, [1.0, 0.0], jac=True, bounds=[(1 / TEMPERATURES[1], None), (None, None)]).x
    return float(slope), float(intercept)


def grouped_folds(groups: np.ndarray, folds: int = FOLDS) -> np.ndarray:
    """Each row's fold, given its group's code. A group lies in one fold, and the draw is fixed."""
    return (np.random.default_rng(0).permutation(groups.max() + 1) % folds)[groups]


def cross_fit(kind: str, rows: pd.DataFrame, target: float) -> CrossFit | None:
    """Calibrate, and abstain to meet `target` accuracy, fold by fold. None if all the rows are one group."""
    scores, gold = _scores_and_gold(kind, rows)
    folds, correct = grouped_folds(group_codes(rows)), rows["correct"].to_numpy(bool)
    if not folds.any():
        return None
    confidence, accepted = np.empty(len(rows)), np.empty(len(rows), bool)
    for fold in np.unique(folds):
        held = folds == fold
        calibrated = _fit(scores[~held], gold[~held]).apply(scores)
        confidence[held] = calibrated[held]
        accepted[held] = fit_threshold(calibrated[~held], correct[~held], target).accepts(calibrated[held])
    return CrossFit(confidence, accepted)


def _fit(scores: np.ndarray, gold: np.ndarray) -> Calibrator:
    if scores.ndim == 2:
        return Calibrator(temperature=fit_temperature(scores, gold))
    return Calibrator(None, *fit_logistic(scores, gold))


def _scores_and_gold(kind: str, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    if kind in LABELLED and (logprobs := label_logprobs(rows)) is not None:
        return logprobs, rows["label"].to_numpy(int)
    return _scores(rows, by_label=False), rows["correct"].to_numpy(bool)


def _scores(rows: pd.DataFrame, by_label: bool) -> np.ndarray:
    scores = label_logprobs(rows) if by_label else confidences(rows)
    if scores is None:
        raise KshotError("these predictions have no probabilities to calibrate; score a file that has them")
    return scores


def _log_odds(confidence: np.ndarray) -> np.ndarray:
    return logit(confidence.clip(EPSILON, 1 - EPSILON))
