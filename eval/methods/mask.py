"""A prompted encoder: the label words fill a mask, zero- or few-shot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kshot.engine.encoder import Encoder
from kshot.engine.passes import Rule
from kshot.eval.methods.corrections import ContentFreeBias, centred, corrected_rows, with_batch
from kshot.eval.methods.method import Method, Predictions, Progress
from kshot.eval.methods.prompts import PromptBuilder, Prompts, Shown
from kshot.eval.tasks.task import Example


class Mask(Method):
    kinds = ("classification",)
    settings = ("precision", "layers", "max_tokens", "sampling", "order", "persona")
    default_model = "google-bert/bert-base-uncased"
    prompted = True
    architecture = "encoder"

    def prepare(self) -> None:
        cell, runtime = self.cell, self.job.runtime
        precision, layers = cell.settings.precision or "auto", cell.settings.layers

        def load() -> Encoder:
            encoder = Encoder.load(cell.model, "mask", runtime.device, precision, layers)
            encoder.warm_up()
            return encoder

        self.encoder = runtime.load((Encoder, cell.model, "mask", precision, layers), load)
        self.device = self.encoder.device
        self.builder = PromptBuilder(self.task, cell)
        self.labelled_rows = self.builder.labelled_rows()
        self.words = [f" {word}" for word in self.builder.template.verbalisers]
        self.sizes = self._count(self.words)
        self._bias = ContentFreeBias(self._exact_scores, cell.settings.sampling != "retrieved")

    def reset(self) -> None:
        self.encoder.reset()

    def describe(self) -> dict[str, Any]:
        return self.encoder.describe()

    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        prompts, texts = self._fitted(examples)
        bias = self._bias(examples, prompts)
        rules: dict[str, Rule] = {"contextual": lambda logprobs: logprobs - bias}
        if len(set(self.sizes)) > 1:
            rules["length"] = lambda logprobs: logprobs / self.sizes
        batch = [centred] if len(examples) > 1 else []
        logprobs = self.encoder.fill(texts, self.words, [*rules.values(), *batch], progress=progress)
        corrected = {name: rule(logprobs) for name, rule in rules.items()}
        rows = corrected_rows(self.cell.method, examples, logprobs, prompts.shots, corrected)
        return Predictions(rows, prompts.table(examples))

    def finish(self, rows: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        return with_batch(self.cell.method, rows)

    def _count(self, texts: Sequence[str]) -> np.ndarray:
        return np.array([len(ids) for ids in self.encoder.framer.ids(texts)])

    def _fitted(
        self, examples: Sequence[Example], shown: Sequence[Shown] | None = None
    ) -> tuple[Prompts, list[tuple[str, str]]]:
        """Prompts that leave room for the masks and what follows them, and the texts on either side of the masks."""
        endings = [self.builder.template.after(example) for example in examples]
        room = self.encoder.framer.room(self.cell.settings.max_tokens, 1)
        prompts = self.builder.build(examples, self._count, room - self.sizes.max() - self._count(endings), shown)
        prompts.require_fit(examples, room)
        return prompts, [(text.rstrip(" "), ending) for text, ending in zip(prompts.texts, endings, strict=True)]

    def _exact_scores(self, examples: list[Example], shown: list[Shown]) -> np.ndarray:
        return self.encoder.fill(self._fitted(examples, shown)[1], self.words, exact=True)
