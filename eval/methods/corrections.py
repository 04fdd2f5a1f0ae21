"""Corrections for a prompt's bias toward some labels. Each is a cell of its own, from the same pass."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from kshot.eval.methods.prompts import Prompts, Shown
from kshot.eval.methods.rows import label_columns, label_rows, normalise
from kshot.eval.tasks.task import CONTENT_FREE, Example

TRANSDUCTIVE = "+batch"  # looks at the whole scored set, so it is never deployed


class ContentFreeBias:
    """Contextual calibration (Zhao et al., 2021): the labels' probabilities when the input says nothing.

    `score(examples, demonstrations)` gives log-probabilities [example, label]. Retrieved demonstrations are meant to
    favour their labels, so with `with_demonstrations` off the bias is that of the prompt without them.
    """

    def __init__(
        self, score: Callable[[list[Example], list[Shown]], np.ndarray], with_demonstrations: bool = True
    ) -> None:
        self._score, self._with_demonstrations = score, with_demonstrations
        self._known: dict[str, np.ndarray] = {}

    def __call__(self, examples: Sequence[Example], prompts: Prompts) -> np.ndarray:
        """Log-probabilities [example, label]. A batch pays for its bias; single calls reuse it, as a server would."""
        if len(examples) > 1:
            self._known.clear()
        keys = prompts.prefixes if self._with_demonstrations else [""] * len(examples)
        new = {
            key: shown if key else () for key, shown in zip(keys, prompts.shown, strict=True) if key not in self._known
        }
        if new:
            logprobs = self._score(*content_free(examples, new.values()))
            self._known.update(zip(new, mean_bias(logprobs), strict=True))
        return np.array([self._known[key] for key in keys])


def content_free(examples: Sequence[Example], shown: Iterable[Shown]) -> tuple[list[Example], list[Shown]]:
    """Each filler after each set of demonstrations, in the order that `mean_bias` expects."""
    blanks, sets = [examples[0].content_free(filler) for filler in CONTENT_FREE], list(shown)
    return blanks * len(sets), [one for one in sets for _ in blanks]


def mean_bias(logprobs: np.ndarray) -> np.ndarray:
    """From [set × filler, label] to [set, label]: the mean of the fillers' probabilities, normalised over labels."""
    return normalise(np.logaddexp.reduce(logprobs.reshape(-1, len(CONTENT_FREE), logprobs.shape[1]), axis=1))


def centred(logprobs: np.ndarray) -> np.ndarray:
    """Batch calibration (Zhou et al., 2024): subtract each label's mean log-probability over the scored set."""
    return logprobs - logprobs.mean(axis=0)


def corrected_rows(
    method: str, examples: Sequence[Example], logprobs: np.ndarray, shots: np.ndarray, corrected: dict[str, np.ndarray]
) -> dict[str, pd.DataFrame]:
    """The raw rows under `method`, and those of each correction's scores under `method+correction`."""
    raw = label_rows(examples, logprobs, np.exp(logprobs).sum(axis=1), shots)
    return {method: raw} | {f"{method}+{name}": _rescored(raw, scores) for name, scores in corrected.items()}


def with_batch(method: str, rows: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """For `Method.finish`: add batch calibration of the raw rows."""
    raw = rows[method]
    return rows | {method + TRANSDUCTIVE: _rescored(raw, centred(np.stack(raw["logprobs"].to_list())))}


def _rescored(raw: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    return raw.assign(**label_columns(scores, raw["label"].to_numpy()))
