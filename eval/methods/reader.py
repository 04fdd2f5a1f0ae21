"""A decoder and a cell's prompts, joined: what fits, and in what form the model reads it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kshot.engine import Engine
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.methods.prompts import JOIN_SLACK, PromptBuilder, Prompts, Shown
from kshot.eval.tasks.task import Example, Task


class Reader:
    def __init__(self, engine: Engine, task: Task, cell: Cell) -> None:
        self.engine, self.settings = engine, cell.settings
        self.builder = PromptBuilder(task, cell)
        self.template = self.builder.template
        self.context = self.settings.max_tokens or engine.context
        if self.context > engine.context:
            raise KshotError(f"{cell.model} reads {engine.context} tokens, fewer than --max-tokens; lower it")
        self._wrapping = len(engine.tokens.chat(["x"])[0]) + JOIN_SLACK if self.settings.chat else 0
        self._known_sizes: dict[tuple[str, ...], list[int]] = {}

    def choices(self, examples: Sequence[Example]) -> list[tuple[str, ...]]:
        """Each example's continuations. An assistant's turn starts without a space."""
        choices = [self.template.choices(example) for example in examples]
        return [tuple(text.lstrip() for text in texts) for texts in choices] if self.settings.chat else choices

    def longest(self, choices: Sequence[tuple[str, ...]]) -> np.ndarray:
        """The tokens of each example's longest continuation."""
        return np.array([max(sizes) for sizes in self._sizes(choices)])

    def lengths_differ(self, choices: tuple[str, ...]) -> bool:
        return len(set(self._sizes([choices])[0])) > 1

    def _sizes(self, choices: Sequence[tuple[str, ...]]) -> list[list[int]]:
        new = [texts for texts in set(choices) if texts not in self._known_sizes]
        if new:
            sizes = iter(self.engine.tokens.count([text for texts in new for text in texts]).tolist())
            self._known_sizes.update({texts: [next(sizes) for _ in texts] for texts in new})
        return [self._known_sizes[texts] for texts in choices]

    def room(self, reserved: ArrayLike) -> np.ndarray:
        """The tokens left for a prompt, beside `reserved` ones for its answer."""
        return self.context - self._wrapping - np.asarray(reserved)

    def prompts(
        self, examples: Sequence[Example], reserved: ArrayLike, shown: Sequence[Shown] | None = None
    ) -> Prompts:
        return self.builder.build(examples, self.engine.tokens.count, self.room(reserved), shown)

    def fitted(
        self, examples: Sequence[Example], shown: Sequence[Shown] | None = None
    ) -> tuple[Prompts, list[tuple[str, ...]]]:
        """Prompts that leave room for their choices, and those choices. A query that cannot fit is an error."""
        choices = self.choices(examples)
        prompts = self.prompts(examples, self.longest(choices), shown)
        prompts.require_fit(examples, self.context)
        return prompts, choices

    def inputs(self, prompts: Prompts) -> list[Any]:
        """What the engine is given: text, or the token ids of a chat turn."""
        return self.engine.tokens.chat(prompts.texts) if self.settings.chat else prompts.texts
