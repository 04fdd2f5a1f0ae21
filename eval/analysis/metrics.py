"""A cell's metrics, from its rows. Runs after every cell, so it needs nothing heavier than NumPy.

A figure that the rows cannot give (ECE without confidences, say) is None: every cell of a kind has the same keys.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kshot.errors import KshotError
from kshot.eval.analysis.reliability import brier, ece, nll, outcome_probabilities
from kshot.eval.analysis.rows import LABELLED, answerable, confidences, label_logprobs
from kshot.eval.analysis.selective import curve_area
from kshot.eval.analysis.squad import squad_scores

Metrics = dict[str, float | None]

HEADLINES = {
    "classification": "accuracy",
    "choice": "accuracy",
    "question": "f1",
    "last_word": "accuracy",
    "perplexity": "word_perplexity",  # per token, models with different vocabularies cannot be compared
}
SQUAD_FIGURES = ("exact", "f1", "HasAns_exact", "HasAns_f1", "NoAns_exact", "NoAns_f1", "best_exact", "best_f1")


def headline(kind: str) -> str:
    """The metric by which methods are ranked on a kind of task."""
    return HEADLINES[kind]


def higher_is_better(kind: str) -> bool:
    return kind != "perplexity"


def cell_metrics(kind: str, rows: pd.DataFrame, labels: Sequence[str] | None = None) -> Metrics:
    """Every metric of one cell, ready for JSON. `baseline` is the headline metric of the trivial method."""
    if rows.empty:
        raise KshotError("there are no rows to score; check the data file and the limit")
    if kind == "perplexity":
        return _perplexities(rows)
    if kind == "question":
        quality = _answer_metrics(rows)
    elif kind == "last_word":
        quality = {"accuracy": _mean(rows["correct"]), "perplexity": _perplexity(rows["logprob"].sum(), len(rows))}
    else:
        quality = {"accuracy": _mean(rows["correct"])}
        if kind == "classification":
            quality |= _class_metrics(rows, len(labels or ()))
        quality["label_mass"] = _mean(rows["label_mass"]) if "label_mass" in rows else None
    return quality | _reliability_metrics(kind, rows) | {"baseline": _mean(baseline_scores(kind, rows))}


def example_scores(kind: str, rows: pd.DataFrame) -> np.ndarray:
    """Each row's score. The headline metric is their mean or, for perplexity, follows from their sum."""
    return rows[{"question": "f1", "perplexity": "logprob"}.get(kind, "correct")].to_numpy(float)


def baseline_scores(kind: str, rows: pd.DataFrame) -> np.ndarray:
    """Row scores of the trivial method: the majority label, always abstaining, or no guess at the last word."""
    if kind in LABELLED:
        gold = rows["label"].to_numpy(int)
        return (gold == np.bincount(gold).argmax()).astype(float)
    if kind == "question":
        return (~answerable(rows)).astype(float)
    return np.zeros(len(rows))


def confusion(rows: pd.DataFrame, classes: int) -> np.ndarray:
    """Counts, [gold, predicted]."""
    gold, predicted = rows["label"].to_numpy(int), rows["prediction"].to_numpy(int)
    classes = max(classes, gold.max() + 1, predicted.max() + 1)
    return np.bincount(gold * classes + predicted, minlength=classes**2).reshape(classes, classes)


def per_class(counts: np.ndarray) -> pd.DataFrame:
    """Precision, recall and F1 of each class, from a confusion matrix. An empty denominator gives 0."""
    hits, gold, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
    return pd.DataFrame(
        {
            "gold": gold,
            "predicted": predicted,
            "precision": hits / np.maximum(predicted, 1),
            "recall": hits / np.maximum(gold, 1),
            "f1": 2 * hits / np.maximum(gold + predicted, 1),
        }
    )


def _class_metrics(rows: pd.DataFrame, classes: int) -> Metrics:
    """Macro averages over the classes that occur, as gold or predicted; balanced accuracy over the gold ones."""
    table = per_class(confusion(rows, classes))
    seen = table[table["gold"] + table["predicted"] > 0]
    return {
        "precision": _mean(seen["precision"]),
        "recall": _mean(seen["recall"]),
        "macro_f1": _mean(seen["f1"]),
        "balanced_accuracy": _mean(table["recall"][table["gold"] > 0]),
    }


def _answer_metrics(rows: pd.DataFrame) -> Metrics:
    """The official script's figures under its keys. The `best_…` ones are tuned on these rows: never a headline."""
    no_answer = rows["no_answer"].tolist() if "no_answer" in rows and rows["no_answer"].notna().all() else None
    # The stored predictions have already abstained, so no threshold is applied again.
    official = squad_scores(rows["answers"].tolist(), rows["prediction"].tolist(), no_answer, threshold=math.inf)
    return {name: official.get(name) for name in SQUAD_FIGURES} | {
        "abstained": _mean(rows["prediction"] == ""),
        "truncated": _mean(rows["truncated"]) if "truncated" in rows else None,
    }


def _reliability_metrics(kind: str, rows: pd.DataFrame) -> Metrics:
    metrics: Metrics = dict.fromkeys(("ece", "ece_equal_mass", "selective_area", "brier", "nll"))
    confidence, correct = confidences(rows), rows["correct"].to_numpy(bool)
    if confidence is None:
        return metrics
    metrics["ece"] = ece(confidence, correct)
    metrics["ece_equal_mass"] = ece(confidence, correct, equal_mass=True)
    metrics["selective_area"] = curve_area(confidence, correct)
    if kind not in LABELLED:
        probabilities, gold = outcome_probabilities(confidence), correct.astype(int)
    elif (logprobs := label_logprobs(rows)) is not None:
        probabilities, gold = np.exp(logprobs), rows["label"].to_numpy(int)
    else:
        return metrics
    return metrics | {"brier": brier(probabilities, gold), "nll": nll(probabilities, gold)}


def _perplexities(rows: pd.DataFrame) -> Metrics:
    logprob, size = float(rows["logprob"].sum()), int(rows["bytes"].sum())
    return {
        "token_perplexity": _perplexity(logprob, rows["tokens"].sum()),
        "word_perplexity": _perplexity(logprob, rows["words"].sum()),
        "byte_perplexity": _perplexity(logprob, size),
        "bits_per_byte": -logprob / size / math.log(2) if size and math.isfinite(logprob) else None,
    }


def _perplexity(logprob: float, units: int) -> float | None:
    """None where no float can hold it, as per word in a text without spaces."""
    return math.exp(-logprob / units) if units and -logprob / units < math.log(sys.float_info.max) else None


def _mean(values: pd.Series | np.ndarray) -> float | None:
    mean = pd.Series(values).astype(float).mean()
    return None if math.isnan(mean) else float(mean)
