"""Chooses an answer from the start and end logits of a question's windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kshot.engine.framing import Reading

LONGEST_ANSWER = 30  # tokens


@dataclass(frozen=True)
class Answer:
    """The passage's characters `start:stop`. An empty text abstains."""

    text: str
    start: int
    stop: int
    confidence: float  # this answer's probability among all spans and "no answer"
    no_answer: float


@dataclass(frozen=True)
class Candidates:
    """What is kept of the distribution over a question's answers."""

    logprobs: NDArray[np.float64]  # of "no answer", the best span and the second best
    start: int  # the best span's characters
    stop: int

    def answer(self, passage: str) -> Answer:
        null, best = np.exp(self.logprobs[:2]).tolist()
        if null > best:
            return Answer("", 0, 0, null, null)
        return Answer(passage[self.start : self.stop], self.start, self.stop, best, null)


def candidates(reading: Reading, logits: Sequence[NDArray[np.floating]]) -> Candidates:
    """From each window's logits [tokens, 2].

    A span scores its start logit plus its end logit, in the window where that is highest. "No answer" scores those
    of the first token, in the window where that is lowest: one window that holds an answer is enough.
    """
    scores = np.full((len(reading.offsets) + 1, LONGEST_ANSWER), -np.inf)  # [first token, further tokens]
    null = min(float(values[0].sum()) for values in logits)
    for window, values in zip(reading.windows, logits, strict=True):
        starts, ends = values[window.position : window.position + window.stop - window.start].T
        ends = sliding_window_view(np.append(ends, np.full(LONGEST_ANSWER, -np.inf)), LONGEST_ANSWER)
        stretch = scores[window.start : window.stop]
        np.maximum(stretch, starts[:, None] + ends[: len(starts)], out=stretch)
    first, further = np.unravel_index(scores.argmax(), scores.shape)
    leaders = np.array([null, *np.partition(scores, -2, axis=None)[:-3:-1]])
    top = leaders.max()
    logprobs = leaders - top - np.log(np.exp(scores - top).sum() + np.exp(null - top))
    if not len(reading.offsets):
        return Candidates(logprobs, 0, 0)
    return Candidates(logprobs, int(reading.offsets[first, 0]), int(reading.offsets[first + further, 1]))
