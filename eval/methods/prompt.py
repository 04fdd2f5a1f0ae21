"""Zero- and few-shot prompting of a decoder, for every kind of task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kshot.engine import Engine
from kshot.engine.results import Rule
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.methods.answering import answer
from kshot.eval.methods.corrections import ContentFreeBias, centred, content_free, corrected_rows, mean_bias, with_batch
from kshot.eval.methods.method import Method, Predictions, Progress, scaled
from kshot.eval.methods.prompts import Shown
from kshot.eval.methods.reader import Reader
from kshot.eval.methods.rows import last_word_rows, perplexity_rows
from kshot.eval.options import flag
from kshot.eval.tasks.task import CONTENT_FREE, KINDS, Example, Task

NOT_PERPLEXITY = tuple(kind for kind in KINDS if kind != "perplexity")
KINDS_BY_SETTING = {
    "answering": ("question",),
    "max_new_tokens": ("question",),
    "stride": ("question", "perplexity"),
    **dict.fromkeys(("sampling", "order", "persona", "chat"), NOT_PERPLEXITY),
}


class Prompt(Method):
    kinds = KINDS
    settings = ("precision", "layers", "max_tokens", *KINDS_BY_SETTING)
    default_model = "openai-community/gpt2"
    prompted = True
    architecture = "decoder"

    @classmethod
    def check(cls, cell: Cell, task: Task) -> None:
        settings = cell.settings
        for name in settings.given():
            if task.kind not in KINDS_BY_SETTING.get(name, KINDS):
                raise KshotError(f"{flag(name)} does not apply to {task.name}, a {task.kind} task; leave it out")
        if (
            settings.stride
            and settings.max_tokens
            and settings.stride >= settings.max_tokens + (task.kind != "question")
        ):
            raise KshotError(f"--stride {settings.stride} is too long for windows of {settings.max_tokens}; lower it")
        if settings.stride == 0 and task.kind == "perplexity":
            raise KshotError("--stride 0 would never move the window; give 1 or more")

    def prepare(self) -> None:
        cell, runtime = self.cell, self.job.runtime
        precision, layers = cell.settings.precision or "auto", cell.settings.layers

        def load() -> Engine:
            engine = Engine.load(
                cell.model, runtime.device, precision, layers=layers, trust_remote_code=runtime.trust_remote_code
            )
            engine.warm_up()
            return engine

        self.engine = runtime.load((Engine, cell.model, precision, layers), load)
        self.device = self.engine.device
        self.reader = Reader(self.engine, self.task, cell)
        self.labelled_rows = self.reader.builder.labelled_rows()
        self._bias = ContentFreeBias(self._exact_scores, cell.settings.sampling != "retrieved")

    def reset(self) -> None:
        self.engine.reset()

    def describe(self) -> dict[str, Any]:
        return self.engine.describe()

    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        if self.task.kind == "perplexity":
            return self._perplexity(examples, progress)
        if self.task.kind == "question":
            rows, table = answer(self.reader, examples, progress)
            return Predictions({self.cell.method: rows}, table)
        return (self._last_word if self.task.kind == "last_word" else self._labels)(examples, progress)

    def finish(self, rows: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        return with_batch(self.cell.method, rows) if self.task.kind == "classification" else rows

    def _labels(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        prompts, choices = self.reader.fitted(examples)
        classifying, count = self.task.kind == "classification", len(examples)
        inputs, owners = self.reader.inputs(prompts), np.arange(count)
        rules: dict[str, Rule] = {}  # each gives [example, label]
        if classifying and self.cell.settings.sampling == "random":
            # Every example has its own prefix, which its content-free prompts share only if they join the same call.
            inputs = [*inputs, *self.reader.inputs(self.reader.fitted(*content_free(examples, prompts.shown))[0])]
            owners = np.concatenate([owners, owners.repeat(len(CONTENT_FREE))])
            rules["contextual"] = lambda scores: scores.logprobs[:count] - mean_bias(scores.logprobs[count:])
        elif classifying:
            bias = self._bias(examples, prompts)
            rules["contextual"] = lambda scores: scores.logprobs - bias
        if not classifying or self.reader.lengths_differ(choices[0]):
            rules["length"] = lambda scores: (scores.logprobs / np.maximum(scores.tokens, 1))[:count]
        # The engine settles near ties under every rule. Batch calibration would tie all the labels of a lone example.
        batch = [lambda scores: centred(scores.logprobs[:count])] if classifying and count > 1 else []
        scores = self.engine.score(
            inputs,
            choices[0] if classifying else choices,
            rules=[_for_prompts(rule, owners) for rule in (*rules.values(), *batch)],
            progress=scaled(progress, count, len(inputs)),
        )
        corrected = {name: rule(scores) for name, rule in rules.items()}
        rows = corrected_rows(self.cell.method, examples, scores.logprobs[:count], prompts.shots, corrected)
        return Predictions(rows, prompts.table(examples))

    def _exact_scores(self, examples: list[Example], shown: list[Shown]) -> np.ndarray:
        prompts, choices = self.reader.fitted(examples, shown)
        return self.engine.score(self.reader.inputs(prompts), choices[0], exact=True).logprobs

    def _last_word(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        prompts, choices = self.reader.fitted(examples)
        pairs = [(prompt, word) for prompt, (word,) in zip(self.reader.inputs(prompts), choices, strict=True)]
        scores = self.engine.loglikelihood(pairs, progress=progress)
        rows = last_word_rows(examples, scores.logprobs, scores.greedy, prompts.shots)
        return Predictions({self.cell.method: rows}, prompts.table(examples))

    def _perplexity(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        texts, settings = [self.reader.template.query(example) for example in examples], self.cell.settings
        scores = self.engine.rolling(texts, window=settings.max_tokens, stride=settings.stride, progress=progress)
        return Predictions({self.cell.method: perplexity_rows(examples, scores.logprobs, scores.tokens)})


def _for_prompts(rule: Rule, owners: np.ndarray) -> Rule:
    """Each prompt takes its example's scores, so all the prompts behind a near tie are re-scored together."""
    return lambda scores: rule(scores)[owners]
