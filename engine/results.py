"""What the engine's calls give back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Scores:
    """One entry for each continuation. Choices that a prompt lacks are -inf, 0 and False."""

    logprobs: NDArray[np.float64]  # summed over its tokens
    tokens: NDArray[np.int64]
    greedy: NDArray[np.bool_]  # every token was the model's first choice


@dataclass(frozen=True)
class Generation:
    text: str  # without the stop string
    logprob: float  # of `tokens`, under the model itself, whatever the sampling settings
    tokens: list[int]  # the ids, those of the stop included
    truncated: bool  # it reached `max_new_tokens` without stopping
    choice_logprobs: NDArray[np.float64]  # of the `choices` scored beside it


Rule = Callable[[Scores], NDArray[np.floating]]  # gives [prompt, choice]; a row's largest is its prediction
Progress = Callable[[int], object]  # is told how many more prompts are finished
