"""SQuAD v2.0 scoring with the figures of the official script, as fractions from 0 to 1."""

import logging
import math
import os
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kshot.errors import KshotError
from kshot.eval.tasks.files import read_json_values
from kshot.eval.tasks.table import listed

log = logging.getLogger(__name__)

_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> str:
    """Lower case, without ASCII punctuation, articles or spare white space."""
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    """1 if the prediction is one of the answers. With no answers, only "" is right."""
    return float(normalise(prediction) in _references(answers))


def f1(prediction: str, answers: Sequence[str]) -> float:
    """The best word overlap with any answer."""
    words = Counter(normalise(prediction).split())
    overlaps = []
    for reference in _references(answers):
        gold = Counter(reference.split())
        total = words.total() + gold.total()
        overlaps.append(2 * (words & gold).total() / total if total else 1.0)
    return max(overlaps)


def _references(answers: Sequence[str]) -> list[str]:
    return [text for text in map(normalise, answers) if text] or [""]


_MEASURES: dict[str, Callable[[str, Sequence[str]], float]] = {"exact": exact_match, "f1": f1}


def squad_scores(
    answers: Sequence[Sequence[str]],
    predictions: Sequence[str],
    no_answer: Sequence[float] | None = None,
    threshold: float = 1.0,
) -> dict[str, float | None]:
    """The official figures under the official keys; a mean over no questions is None.

    A question whose `no_answer` score exceeds `threshold` counts as an abstention. The `best_…` figures come
    with those scores, and are tuned on the questions that they score: an upper bound, never a result.
    """
    answerable = [len(gold) > 0 for gold in answers]
    abstained = [False] * len(answerable) if no_answer is None else [score > threshold for score in no_answer]
    figures: dict[str, float | None] = {}
    for name, measure in _MEASURES.items():
        raw = [measure(prediction, gold) for prediction, gold in zip(predictions, answers, strict=True)]
        rows = list(zip(raw, answerable, abstained, strict=True))
        for prefix, kinds in (("", (True, False)), ("HasAns_", (True,)), ("NoAns_", (False,))):
            scores = [float(not has) if silent else score for score, has, silent in rows if has in kinds]
            figures[prefix + name] = math.fsum(scores) / len(scores) if scores else None
            figures[prefix + "total"] = len(scores)
        if no_answer is not None and rows:
            gains = [
                score if has else -float(bool(text)) for (score, has, _), text in zip(rows, predictions, strict=True)
            ]
            best, figures[f"best_{name}_thresh"] = _best_threshold(gains, no_answer, answerable.count(False))
            figures[f"best_{name}"] = best / len(rows)
    return figures


def _best_threshold(gains: Sequence[float], no_answer: Sequence[float], start: float) -> tuple[float, float]:
    """(total, threshold): from abstaining on everything, answer one more question at a time, the surest first."""
    total, best = start, (start, 0.0)
    for score, gain in sorted(zip(no_answer, gains, strict=True), key=lambda pair: pair[0]):
        total += gain
        if total > best[0]:
            best = (total, float(score))
    return best


def read_predictions(path: str | os.PathLike[str], ids: Sequence[str]) -> list[str]:
    """The answers in an official predictions file, `{id: text}`, in the order of `ids`."""
    return _read_by_id(Path(path), ids, lambda value: isinstance(value, str), 'text ("" for no answer)')


def read_no_answer(path: str | os.PathLike[str], ids: Sequence[str]) -> list[float]:
    """The no-answer probabilities or log-odds in `{id: number}`, in the order of `ids`."""

    def is_number(value: Any) -> bool:
        return type(value) in (int, float) and abs(value) < 1e300

    return [float(score) for score in _read_by_id(Path(path), ids, is_number, "a finite number")]


def _read_by_id(path: Path, ids: Sequence[str], valid: Callable[[Any], bool], expected: str) -> list[Any]:
    documents = [value for _, value in read_json_values(path)]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise KshotError(f"{path}: expected one JSON object that maps each question's id to {expected}")
    values = documents[0]
    if missing := [name for name in ids if name not in values]:
        count = f"{len(missing):,} of {len(ids):,} questions ({listed(missing, 2)})"
        raise KshotError(f"{path} lacks {count}; check that it was made for this split")
    for name in ids:
        if not valid(values[name]):
            raise KshotError(f"{path}, id {name!r}: expected {expected}, found {listed([values[name]])}")
    if len(values) > len(ids):
        log.info("%s: %d entries are for questions that are not being scored", path, len(values) - len(ids))
    return [values[name] for name in ids]
