"""Finds the labelled rows that read most like an example."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from kshot.eval.tasks.task import Example

_SIMILARITIES_AT_ONCE = 4_000_000


class Retriever:
    """Weights are fitted on the pool alone, so an example has the same neighbours in any company."""

    def __init__(self, pool: Sequence[Example], inputs: Sequence[str]) -> None:
        self._pool = pool
        self._inputs = inputs
        self._vectoriser = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True)
        self._index = self._vectoriser.fit_transform(self._texts(pool)).T.tocsr()
        self._members: dict[str, list[int]] = {}
        for position, row in enumerate(pool):
            self._members.setdefault(row.group, []).append(position)

    def nearest(self, examples: Sequence[Example], count: int) -> list[tuple[Example, ...]]:
        """For each example, up to `count` rows of the pool outside its own group, by falling TF-IDF cosine."""
        found = []
        step = max(1, _SIMILARITIES_AT_ONCE // len(self._pool))
        for start in range(0, len(examples), step):
            block = examples[start : start + step]
            similarities = (self._vectoriser.transform(self._texts(block)) @ self._index).toarray()
            for example, similarity in zip(block, similarities, strict=True):
                similarity[self._members.get(example.group, [])] = -1
                found.append(tuple(self._pool[position] for position in _largest(similarity, count)))
        return found

    def _texts(self, rows: Sequence[Example]) -> list[str]:
        return [" ".join(row.fields[name] for name in self._inputs) for row in rows]


def _largest(similarity: np.ndarray, count: int) -> np.ndarray:
    """Positions of the `count` largest values that are not negative; of equal ones, the earlier first."""
    candidates = np.flatnonzero(similarity >= max(0, np.partition(similarity, -count)[-count]))
    return candidates[np.argsort(-similarity[candidates], kind="stable")[:count]]
