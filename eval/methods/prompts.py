"""Builds a cell's prompts: persona, instruction, the demonstrations that fit, and the query."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.tasks import sampling
from kshot.eval.tasks.task import Example, Task

Shown = tuple[Example, ...]
Count = Callable[[list[str]], ArrayLike]

JOIN_SLACK = 8  # tokens by which a text may outgrow the sum of its two parts


@dataclass(frozen=True)
class Prompts:
    """One prompt for each example. Equal prefixes are one string."""

    prefixes: list[str]
    queries: list[str]
    shown: list[Shown]
    """The demonstrations really used."""
    fits: np.ndarray
    """False where the prompt is too long even without demonstrations."""

    @property
    def texts(self) -> list[str]:
        return [prefix + query for prefix, query in zip(self.prefixes, self.queries, strict=True)]

    @property
    def shots(self) -> np.ndarray:
        return np.fromiter(map(len, self.shown), np.int64, len(self.shown))

    def table(self, examples: Sequence[Example]) -> pd.DataFrame:
        """For `Predictions.prompts`."""
        prefixes = pd.Categorical(self.prefixes)
        return pd.DataFrame({"id": [example.id for example in examples], "prefix": prefixes, "query": self.queries})

    def require_fit(self, examples: Sequence[Example], context: int) -> None:
        if not self.fits.all():
            raise KshotError(
                f"example {examples[int(self.fits.argmin())].id} and its answer do not fit in {context} tokens, even "
                "without demonstrations; shorten it, or raise --max-tokens or use a model with a longer context"
            )


class PromptBuilder:
    def __init__(self, task: Task, cell: Cell) -> None:
        self._task, self._cell = task, cell
        template = task.template(cell.template)
        instruction = "\n".join(filter(None, [cell.settings.persona, template.instruction]))
        self.template = replace(template, instruction=instruction)
        if cell.shots:  # indexes the pool now, or the first split would pay for it
            self.demonstrations([replace(sampling.demonstration_pool(task)[0], group="")])

    def demonstrations(self, examples: Sequence[Example]) -> list[Shown]:
        cell = self._cell
        return sampling.demonstrations(
            self._task, examples, cell.shots or 0, cell.seed, cell.settings.sampling or "fixed"
        )

    def labelled_rows(self) -> int:
        """The labelled rows that the cell draws on: k, or the whole pool if each example has its own draw."""
        shots = self._cell.shots or 0
        return len(sampling.demonstration_pool(self._task)) if shots and self._cell.settings.sampling else shots

    def prefix(self, shown: Shown) -> str:
        """All that comes before the query. The most similar retrieved row stands last, next to the query."""
        settings = self._cell.settings
        ordered = list(reversed(shown) if settings.sampling == "retrieved" else shown)
        if settings.order is not None:
            random.Random(settings.order).shuffle(ordered)
        return self.template.prefix(ordered)

    def build(
        self, examples: Sequence[Example], count: Count, room: ArrayLike, shown: Sequence[Shown] | None = None
    ) -> Prompts:
        """Prompts of at most `room` tokens (one number, or one an example), by `count`'s measure.

        Whole demonstrations are dropped, the last first. Only prompts that might be too long are tokenised.
        """
        shown = list(self.demonstrations(examples) if shown is None else shown)
        room = np.broadcast_to(room, len(examples))
        queries = [self.template.query(example) for example in examples]
        rendered: dict[tuple[int, ...], str] = {}

        def prefix(row: int) -> str:
            key = tuple(map(id, shown[row]))
            if key not in rendered:
                rendered[key] = self.prefix(shown[row])
            return rendered[key]

        fits = np.ones(len(examples), bool)
        prefixes = [prefix(row) for row in range(len(examples))]
        rows = _doubtful(prefixes, queries, count, room)
        while len(rows):
            excess = np.asarray(count([prefixes[row] + queries[row] for row in rows])) - room[rows]
            over = {int(row): int(tokens) for row, tokens in zip(rows, excess, strict=True) if tokens > 0}
            sizes = self._sizes([example for row in over for example in shown[row]], count)
            fits[[row for row in over if not shown[row]]] = False
            rows = np.array([row for row in over if shown[row]], dtype=np.int64)
            for row in rows:
                shown[row] = _shortened(shown[row], sizes, over[row])
                prefixes[row] = prefix(row)
        return Prompts(prefixes, queries, shown, fits)

    def _sizes(self, demonstrations: list[Example], count: Count) -> dict[int, int]:
        """By `id`, a little more than the tokens that dropping each demonstration saves."""
        distinct = {id(example): example for example in demonstrations}
        texts = [self.template.demonstration(example) + self.template.separator for example in distinct.values()]
        return dict(zip(distinct, np.asarray(count(texts)) + 2, strict=True)) if texts else {}


def _doubtful(prefixes: list[str], queries: list[str], count: Count, room: np.ndarray) -> np.ndarray:
    """The rows that might not fit. A token is at least a byte, so most are cleared without tokenising the query."""
    spare = room - JOIN_SLACK - np.array([len(query.encode()) for query in queries])
    sizes = {prefix: len(prefix.encode()) for prefix in set(prefixes)}
    long = list({prefix for prefix, tokens in zip(prefixes, spare, strict=True) if prefix and sizes[prefix] > tokens})
    if long:
        sizes.update(zip(long, np.asarray(count(long)), strict=True))
    return np.flatnonzero(np.array([sizes[prefix] for prefix in prefixes]) > spare)


def _shortened(shown: Shown, sizes: dict[int, int], excess: int) -> Shown:
    """Drop at least one demonstration, and never more than must go."""
    keep = len(shown)
    while keep and excess > 0:
        keep -= 1
        excess -= sizes[id(shown[keep])]
    return shown[:keep]
