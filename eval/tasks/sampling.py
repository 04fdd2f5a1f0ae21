"""Which examples a cell uses: the sample under a limit, and each example's demonstrations."""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_SHOTS
from kshot.eval.tasks.partition import shuffled_groups, stratum
from kshot.eval.tasks.phrases import whole_sentences
from kshot.eval.tasks.task import Example, Task

if TYPE_CHECKING:
    from kshot.eval.tasks.retrieval import Retriever

SELECTIONS = ("fixed", "random", "retrieved")


def limit(examples: Sequence[Example], size: int | None, seed: int = 0) -> tuple[Example, ...]:
    """A seeded, stratified sample of `size` examples, in their first order: whole groups, with the last trimmed.

    It serves `--limit` and `--train-limit`. A smaller sample lies inside every larger one.
    """
    if size is not None and size < 1:
        raise KshotError(f"a limit of {size} leaves no examples; give 1 or more")
    if size is None or size >= len(examples):
        return tuple(examples)
    indices = itertools.chain.from_iterable(shuffled_groups(examples, f"limit {seed}", cover=True))
    return tuple(examples[index] for index in sorted(itertools.islice(indices, size)))


def check_shots(task: Task, shots: int) -> None:
    """Refuse a number of demonstrations that cannot be met, before any model loads."""
    if not 0 <= shots <= MAX_SHOTS:
        raise KshotError(f"{shots} demonstrations is out of range; give 0 to {MAX_SHOTS:,}")
    if shots and task.kind == "perplexity":
        raise KshotError(f"{task.name} measures perplexity, which takes no demonstrations; use --shots 0")
    if shots and shots > len(demonstration_pool(task)):
        raise _too_few(shots, len(demonstration_pool(task)))


@functools.lru_cache(maxsize=4)
def demonstration_pool(task: Task) -> Sequence[Example]:
    """The rows that demonstrations come from: the training split or, without one, the evaluated file."""
    examples = task.split("train" if "train" in task.splits else task.evaluation_splits[0]).examples
    return (whole_sentences(examples) or examples) if task.nested else examples


def demonstrations(
    task: Task, examples: Sequence[Example], shots: int, seed: int | None, selection: str = "fixed"
) -> list[tuple[Example, ...]]:
    """`shots` demonstrations for each example, none from its own group. To fit a context, drop the last first.

    - "fixed": one class-balanced draw for the seed, shared (as one tuple) by all examples.
    - "random": a class-balanced draw for each example, which depends on the seed and the example's text alone.
    - "retrieved": the nearest rows by TF-IDF, nearest first. The seed plays no part.
    """
    if selection not in SELECTIONS:
        raise KshotError(f"unknown way to select demonstrations {selection!r}; use {', '.join(SELECTIONS)}")
    check_shots(task, shots)
    if not shots or not examples:
        return [()] * len(examples)
    if selection == "retrieved":
        return _retrieve(task, examples, shots)
    classes = _by_class(task)
    if selection == "random":
        return [_draw(classes, shots, f"{seed}:{example.fields}", example.group) for example in examples]
    shared = _draw(classes, shots, str(seed))
    shown = {example.group for example in shared}
    return [_draw(classes, shots, str(seed), e.group) if e.group in shown else shared for e in examples]


@functools.lru_cache(maxsize=4)
def _by_class(task: Task) -> list[list[Example]]:
    """Sorted by content, so that the draw does not depend on the order of the file."""
    classes = defaultdict(list)
    for example in sorted(demonstration_pool(task), key=lambda example: example.group):
        classes[stratum(example)].append(example)
    return [classes[label] for label in sorted(classes)]


def _draw(classes: list[list[Example]], shots: int, seed: str, barred: str | None = None) -> tuple[Example, ...]:
    """Draw in rounds of one row a class, each round shuffled, so that every prefix is balanced too."""
    order = random.Random(seed)
    streams = [_shuffled(rows, f"{seed}:{index}", barred) for index, rows in enumerate(classes)]
    drawn: list[Example] = []
    while streams:
        for stream in order.sample(streams, len(streams)):
            if (example := next(stream, None)) is None:
                streams.remove(stream)
                continue
            drawn.append(example)
            if len(drawn) == shots:
                return tuple(drawn)
    raise _too_few(shots, len(drawn))


def _shuffled(rows: list[Example], seed: str, barred: str | None) -> Iterator[Example]:
    """A lazy Fisher-Yates shuffle: it costs only as much as is taken from it."""
    generator = random.Random(seed)
    moved: dict[int, int] = {}
    for position in range(len(rows)):
        pick = generator.randrange(position, len(rows))
        row = rows[moved.get(pick, pick)]
        moved[pick] = moved.get(position, position)
        if row.group != barred:
            yield row


def _retrieve(task: Task, examples: Sequence[Example], shots: int) -> list[tuple[Example, ...]]:
    found = _retriever(task).nearest(examples, shots)
    if (fewest := min(map(len, found))) < shots:
        raise _too_few(shots, fewest)
    return found


@functools.lru_cache(maxsize=4)
def _retriever(task: Task) -> "Retriever":
    from kshot.eval.tasks.retrieval import Retriever  # scikit-learn is slow to import

    return Retriever(demonstration_pool(task), task.inputs)


def _too_few(shots: int, available: int) -> KshotError:
    return KshotError(f"{shots} demonstrations were asked for and only {available} rows can serve; lower --shots")
