"""How well confidence matches accuracy: reliability bins, ECE, Brier score and negative log-likelihood."""

import numpy as np
import pandas as pd

BINS = 15
EPSILON = float(np.finfo(float).eps)  # the least probability that is given a logarithm


def reliability_bins(
    confidence: np.ndarray, correct: np.ndarray, bins: int = BINS, equal_mass: bool = False
) -> pd.DataFrame:
    """`count`, mean `confidence` and `accuracy` of each bin that holds a row.

    A bin includes its upper edge, and the first also 0. Equal confidences always share a bin.
    """
    edges = np.arange(1, bins) / bins
    if equal_mass:
        edges = np.quantile(confidence, edges, method="inverted_cdf")
    index = np.searchsorted(edges, confidence, side="left")
    count = np.bincount(index)
    used = count > 0
    return pd.DataFrame(
        {
            "count": count[used],
            "confidence": np.bincount(index, confidence)[used] / count[used],
            "accuracy": np.bincount(index, correct)[used] / count[used],
        }
    )


def ece(confidence: np.ndarray, correct: np.ndarray, bins: int = BINS, equal_mass: bool = False) -> float:
    """Expected calibration error of the predicted label's confidence."""
    table = reliability_bins(confidence, correct, bins, equal_mass)
    return float(np.average((table["accuracy"] - table["confidence"]).abs(), weights=table["count"]))


def brier(probabilities: np.ndarray, gold: np.ndarray) -> float:
    """Half the mean squared distance from the gold label: from 0 to 1, and the usual score for two classes."""
    is_gold = np.arange(probabilities.shape[1]) == gold[:, None]
    return float(((probabilities - is_gold) ** 2).sum(1).mean() / 2)


def nll(probabilities: np.ndarray, gold: np.ndarray) -> float:
    """Mean negative log-probability of the gold label, in nats."""
    return float(-np.log(probabilities[np.arange(len(gold)), gold].clip(EPSILON, 1)).mean())


def outcome_probabilities(confidence: np.ndarray) -> np.ndarray:
    """A generated answer's confidence as probabilities of two classes, wrong and right."""
    return np.stack([1 - confidence, confidence], axis=1)
