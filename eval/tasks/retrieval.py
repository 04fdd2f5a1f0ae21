"""Finds the labelled rows that read most like an example."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from kshot.eval.tasks.task import Example

_SIMILARITIES_AT_ONCE = 4_000_000


def nearest(
    pool: Sequence[Example], examples: Sequence[Example], inputs: Sequence[str], count: int
) -> list[tuple[Example, ...]]:
    """For each example, up to `count` rows of the pool outside its own group, by falling TF-IDF cosine.

    Weights are fitted on the pool alone, so an example has the same neighbours in any company.
    """

    def texts(rows: Sequence[Example]) -> list[str]:
        return [" ".join(row.fields[name] for name in inputs) for row in rows]

    vectoriser = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True)
    index = vectoriser.fit_transform(texts(pool)).T.tocsr()
    members = defaultdict(list)
    for position, row in enumerate(pool):
        members[row.group].append(position)

    found = []
    step = max(1, _SIMILARITIES_AT_ONCE // len(pool))
    for start in range(0, len(examples), step):
        block = examples[start : start + step]
        for example, similarity in zip(block, (vectoriser.transform(texts(block)) @ index).toarray(), strict=True):
            similarity[members.get(example.group, [])] = -1
            found.append(tuple(pool[position] for position in _largest(similarity, count)))
    return found


def _largest(similarity: np.ndarray, count: int) -> np.ndarray:
    """Positions of the `count` largest values that are not negative; of equal ones, the earlier first."""
    candidates = np.flatnonzero(similarity >= max(0, np.partition(similarity, -count)[-count]))
    return candidates[np.argsort(-similarity[candidates], kind="stable")[:count]]
