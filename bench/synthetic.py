"""Token workloads shaped like the three tasks. They need no data, and are the same on every machine."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kshot.bench.jobs import Job, Prompts, Sequences
from kshot.engine.packing import Item

LOWEST_ID = 1  # 0 ends a text in the random models
LABEL_IDS = [[1], [2], [3]]


@dataclass(frozen=True)
class Shape:
    """A task's lengths in tokens, from the shortest to the longest."""

    passage: tuple[int, int]  # what a group of examples shares
    query: tuple[int, int]
    group: int  # examples
    labels: int


SHAPES = {
    "sst2": Shape((0, 0), (8, 48), 1, 2),
    "mnli": Shape((8, 44), (14, 32), 3, 3),
    "squad": Shape((90, 250), (10, 24), 10, 2),
}


class Drawn:
    """Draws from NumPy's legacy generator, whose stream is frozen across releases."""

    def __init__(self, task: str, vocabulary: int, seed: int = 0) -> None:
        self.shape, self._vocabulary = SHAPES[task], vocabulary
        # Apart, so that the lengths are the same for every vocabulary.
        self._lengths, self._ids = np.random.RandomState([seed, 0]), np.random.RandomState([seed, 1])

    def _text(self, lengths: tuple[int, int]) -> list[int]:
        length = self._lengths.randint(lengths[0], lengths[1] + 1)
        return self._ids.randint(LOWEST_ID, self._vocabulary, length).tolist()

    def examples(self, count: int, sharing: bool = True) -> list[list[int]]:
        group = self.shape.group if sharing else 1
        passages = [self._text(self.shape.passage) for _ in range(-(-count // group))]
        return [passages[i // group] + self._text(self.shape.query) for i in range(count)]

    def prefix(self, shots: int, context: int) -> tuple[list[int], int]:
        """The demonstrations that leave room for the longest example, and how many those are."""
        room, ids, used = context - self.shape.passage[1] - self.shape.query[1], list[int](), 0
        for example in self.examples(shots, sharing=False):
            if len(ids) + len(example) > room:
                break
            ids, used = ids + example, used + 1
        return ids, used


def scoring(base: Job, drawn: Drawn, count: int, shots: int, context: int) -> tuple[Prompts, int]:
    """The job, and the shots really used."""
    (prefix, used), labels = drawn.prefix(shots, context), LABEL_IDS[: drawn.shape.labels]
    job = _prompts(base, [prefix + example for example in drawn.examples(count)])
    return replace(job, choices=labels, choice_ids=labels, shared=len(prefix)), used


def decoding(base: Job, drawn: Drawn, count: int, new_tokens: int, sharing: bool) -> Prompts:
    return replace(_prompts(base, drawn.examples(count, sharing)), new_tokens=new_tokens)


def sequences(base: Job, drawn: Drawn, count: int) -> Sequences:
    examples = enumerate(drawn.examples(count, sharing=False))
    items = [Item(np.array(ids, np.int32), target=(i % drawn.shape.labels,)) for i, ids in examples]
    return Sequences(base.model, base.device, base.precision, items)


def _prompts(base: Job, ids: list[list[int]]) -> Prompts:
    return Prompts(base.model, base.device, base.precision, [np.array(each, np.int32) for each in ids], ids)
