"""The work that contenders are given, and the share of it that each is timed on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kshot.engine.packing import Item
from kshot.engine.tokens import Text

DECODER = "openai-community/gpt2"
ENCODER = "google-bert/bert-base-uncased"

Batch = Sequence[int]  # indices of a job's items


@dataclass(frozen=True)
class Job:
    """A model with its inputs."""

    model: str
    device: torch.device
    precision: str  # kshot's

    @property
    def dtype(self) -> torch.dtype:
        """The peers'."""
        return torch.float16 if self.device.type == "cuda" else torch.float32


@dataclass(frozen=True)
class Prompts(Job):
    """Prompts whose choices are scored, or that are continued, or both. With neither, each text itself is scored."""

    texts: Sequence[Text]
    ids: Sequence[list[int]]  # the same, for peers that are spared the tokenising
    choices: Sequence[Text] = ()
    choice_ids: Sequence[list[int]] = ()
    shared: int = 0  # tokens with which every prompt begins
    new_tokens: int = 0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sequences(Job):
    """An encoder's inputs, with a label each."""

    items: Sequence[Item]
    texts: Sequence[tuple[str, ...]] = ()  # if given, kshot's inference tokenises them itself


@dataclass(frozen=True)
class HarnessRows(Job):
    """Rows for the harness's own SST-2 task."""

    splits: dict[str, list[dict[str, Any]]]
    changes: dict[str, Any] = field(default_factory=dict)  # to the task's definition


class Answer(NamedTuple):
    logprobs: NDArray[np.floating]  # for each token: a sum is divided by its count of tokens
    text: str = ""


def answers(logprobs: Any, texts: Sequence[str] = ()) -> list[Answer]:
    """One for each row of `logprobs`."""
    return [Answer(np.atleast_1d(row), text) for row, text in zip(logprobs, texts or [""] * len(logprobs), strict=True)]


@dataclass(frozen=True)
class Sample:
    """The batches that a contender is timed on. The whole job would take `scale` times as long, fixed costs apart."""

    batches: Sequence[Batch]
    scale: float = 1.0

    @classmethod
    def of(cls, batches: Sequence[Batch], cost: Callable[[Batch], float], budget: float) -> Sample:
        """Whole batches of the full job, from cheap to dear, that together cost about `budget`."""
        ordered = sorted(batches, key=cost)
        total = sum(map(cost, ordered))
        count = min(max(round(len(ordered) * budget / total), 1), len(ordered))
        chosen = [ordered[int((i + 0.5) * len(ordered) / count)] for i in range(count)]
        return cls(chosen, total / sum(map(cost, chosen)))


def in_batches(order: Sequence[int], size: int) -> list[Batch]:
    return [order[i : i + size] for i in range(0, len(order), size)]


def padded_sample(lengths: Sequence[int], size: int, budget: float, by_length: bool = True) -> Sample:
    """A sample of batches that cost their padded tokens. They are cut from the full job, so they pad as its would."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__) if by_length else range(len(lengths))
    return Sample.of(in_batches(order, size), lambda batch: len(batch) * max(lengths[i] for i in batch), budget)


def scaled(count: int, size: float) -> int:
    return max(2, round(count * size))
