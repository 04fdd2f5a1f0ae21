"""Seeded samples and splits that keep groups whole and classes in proportion.

The order comes from a hash of each group, so it depends on neither the order of the file nor any library's
random generator.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from kshot.eval.tasks.task import Example


def stratum(example: Example) -> int:
    """The class to balance: the label, or whether a question has an answer."""
    return int(not example.answers) if example.label is None else example.label


def shuffled_groups(examples: Sequence[Example], seed: str, cover: bool = False) -> list[list[int]]:
    """Indices by group, in an order of which every prefix is a stratified sample.

    With `cover`, a group of each class comes first, so that even a short prefix has the rare ones.
    """
    groups = defaultdict(list)
    for index, example in enumerate(examples):
        groups[example.group].append(index)
    strata = defaultdict(list)
    for group in sorted(groups, key=lambda group: hashlib.sha256(f"{seed}:{group}".encode()).digest()):
        classes = {stratum(examples[index]) for index in groups[group]}
        strata[classes.pop() if len(classes) == 1 else -1].append(group)  # mixed groups are a stratum of their own
    place = {
        group: 0.0 if cover and rank == 0 else (rank + 0.5) / len(members)
        for members in strata.values()
        for rank, group in enumerate(members)
    }
    return [groups[group] for group in sorted(place, key=place.__getitem__)]


def hold_out(examples: Sequence[Example], size: int, seed: str) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
    """(kept, held out): whole groups of about `size` rows in all are held out, but never a class's last rows."""
    left = Counter(map(stratum, examples))
    groups = shuffled_groups(examples, seed)
    largest = max(size, min(map(len, groups), default=0))  # one much-repeated text must not be all that is held out
    held: set[int] = set()
    for group in groups:
        if len(held) >= size:
            break
        classes = Counter(stratum(examples[index]) for index in group)
        if len(group) <= largest and all(left[label] > count for label, count in classes.items()):
            left.subtract(classes)
            held.update(group)
    kept = tuple(example for index, example in enumerate(examples) if index not in held)
    return kept, tuple(examples[index] for index in sorted(held))
