"""The per-example rows that every method writes. All analysis is a function of these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kshot.errors import KshotError
from kshot.eval.analysis import squad
from kshot.eval.tasks.task import Example

UNLABELLED = -1


def label_rows(
    examples: Sequence[Example], scores: ArrayLike, label_mass: ArrayLike | None = None, shots: ArrayLike = 0
) -> pd.DataFrame:
    """Rows of a classification or choice task.

    `scores` [example, label] are logits or log-probabilities, with -inf for a choice that an example lacks.
    `label_mass` [example] is the total probability that a language model put on the label words.
    """
    labels = np.array([UNLABELLED if example.label is None else example.label for example in examples], dtype=np.int64)
    mass = np.nan if label_mass is None else np.asarray(label_mass, dtype=np.float64)
    return _frame(examples, shots, label=labels, label_mass=mass, **label_columns(scores, labels))


def label_columns(scores: ArrayLike, labels: np.ndarray) -> dict[str, Any]:
    """The columns that follow from the scores."""
    logprobs = normalise(scores)
    if np.isnan(logprobs).any():
        raise KshotError("the model gave scores that are not numbers; check its weights, or use --precision fp32")
    prediction = logprobs.argmax(axis=1)
    return {
        "prediction": prediction,
        "logprobs": list(logprobs),
        "confidence": np.exp(logprobs.max(axis=1)),
        "correct": prediction == labels,
    }


def normalise(scores: ArrayLike) -> np.ndarray:
    """Log-softmax over the last axis. (Importing SciPy for its own takes longer than a small cell.)"""
    values = np.asarray(scores, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        return values - np.logaddexp.reduce(values, axis=-1, keepdims=True)


def answer_rows(
    examples: Sequence[Example],
    predictions: Sequence[str],
    confidence: ArrayLike,
    no_answer: ArrayLike,
    truncated: ArrayLike = False,
    shots: ArrayLike = 0,
) -> pd.DataFrame:
    """Rows of a question task. A prediction of "" abstains; `no_answer` is the probability that there is no answer."""
    pairs = list(zip(predictions, examples, strict=True))
    return _frame(
        examples,
        shots,
        answers=[list(example.answers) for example in examples],
        prediction=list(predictions),
        confidence=np.asarray(confidence, dtype=np.float64),
        no_answer=np.asarray(no_answer, dtype=np.float64),
        truncated=truncated,
        supported=[text in example.fields["context"] for text, example in pairs],
        correct=[bool(squad.exact_match(text, example.answers)) for text, example in pairs],
        f1=[float(squad.f1(text, example.answers)) for text, example in pairs],
    )


def last_word_rows(
    examples: Sequence[Example], logprobs: ArrayLike, correct: ArrayLike, shots: ArrayLike = 0
) -> pd.DataFrame:
    """Rows of a last-word task, from the gold word's log-probability and whether greedy decoding gives it."""
    return _frame(examples, shots, logprob=np.asarray(logprobs, dtype=np.float64), correct=np.asarray(correct))


def perplexity_rows(examples: Sequence[Example], logprobs: ArrayLike, tokens: ArrayLike) -> pd.DataFrame:
    """Rows of a perplexity task, from each text's summed log-probability and its number of scored tokens."""
    words, sizes = zip(*(example.words_and_bytes() for example in examples), strict=True)
    return _frame(
        examples,
        0,
        logprob=np.asarray(logprobs, dtype=np.float64),
        tokens=np.asarray(tokens, dtype=np.int64),
        words=words,
        bytes=sizes,
    )


def shown(example: Example) -> str:
    """The input as a person reads it: its fields, one a line."""
    return "\n".join(example.fields.values())


def _frame(examples: Sequence[Example], shots: ArrayLike, **columns: Any) -> pd.DataFrame:
    common = {
        "id": [example.id for example in examples],
        "group": [example.group for example in examples],
        "text": [shown(example) for example in examples],
        "shots": shots,
    }
    return pd.DataFrame(common | columns)
