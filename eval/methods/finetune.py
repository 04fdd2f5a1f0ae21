"""Fine-tuning an encoder, or a decoder with a head; with no epochs, evaluating a checkpoint as it is."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kshot.engine.encoder import Encoder
from kshot.engine.files import locate
from kshot.engine.heads import Head
from kshot.engine.packing import Item
from kshot.engine.training.loop import BEST
from kshot.engine.training.transformer import Pretrained
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.methods.method import Predictions, Progress
from kshot.eval.methods.rows import answer_rows, label_rows
from kshot.eval.methods.trained import Trained
from kshot.eval.tasks.task import Example, Task

log = logging.getLogger(__name__)


class Finetune(Trained):
    kinds = ("classification", "question")
    settings = (*Trained.settings, "precision", "layers", "max_tokens", "stride", "lm_weight", "label_order")
    default_model = "google-bert/bert-base-uncased"

    @classmethod
    def check(cls, cell: Cell, task: Task) -> None:
        super().check(cell, task)
        settings = cell.settings
        barred = {"stride"} if task.kind == "classification" else {"lm_weight", "label_order"}
        for name in sorted(barred & settings.given().keys()):
            raise KshotError(
                f"--{name.replace('_', '-')} does not apply to {task.name}, a {task.kind} task: leave it out"
            )
        if settings.label_order and cls.trains(cell):
            raise KshotError("--label-order names the outputs of a checkpoint trained elsewhere: add --epochs 0")
        if settings.label_order and sorted(map(_folded, settings.label_order)) != sorted(map(_folded, task.labels)):
            raise KshotError(f"--label-order must name each of {task.name}'s labels once: {', '.join(task.labels)}")
        if (settings.lm_weight or 0) < 0:
            raise KshotError(f"--lm-weight is {settings.lm_weight}: give 0 or more")
        if settings.stride and settings.max_tokens and settings.stride >= settings.max_tokens:
            raise KshotError(f"a stride of {settings.stride} never advances windows of {settings.max_tokens}: lower it")

    def prepare(self) -> dict[str, Any] | None:
        cell, runtime = self.cell, self.job.runtime
        record = self.train() if self.trains(cell) else None
        name = str(self.job.folder / BEST) if record else cell.model
        precision, classifying = cell.settings.precision or "auto", self.task.kind == "classification"

        def load() -> Encoder:
            head: Head = "classifier" if classifying else "span"
            encoder = Encoder.load(name, head, runtime.device, precision, cell.settings.layers)
            encoder.warm_up()
            return encoder

        self.encoder = runtime.load((Encoder, name, self.task.kind, precision, cell.settings.layers), load)
        self.device = self.encoder.device
        self.revision = record["revision"] if record else self.encoder.describe()["revision"]
        self.architecture = "decoder" if self.encoder.stack.config.causal else "encoder"
        self.order = label_order(cell, self.task.labels, self.encoder.labels) if classifying else []
        return record

    def learner(self, examples: Sequence[Example]) -> Pretrained:
        cell, settings = self.cell, self.cell.settings
        device, seed = self.job.runtime.device, cell.seed or 0
        return Pretrained(cell.model, self.task.labels, device, settings.layers, seed, settings.lm_weight or 0.0)

    def origin(self) -> dict[str, Any]:
        return {"revision": locate(self.cell.model).revision}

    def items(self, learner: Pretrained, examples: Sequence[Example]) -> list[Item]:
        settings = self.cell.settings
        if self.task.kind == "classification":
            items = learner.framer.texts(self.texts(examples), settings.max_tokens)
            return [replace(item, target=(example.label or 0,)) for item, example in zip(items, examples, strict=True)]
        spans = {example.id: _span(example) for example in examples}
        usable = [example for example in examples if spans[example.id]]
        if len(usable) < len(examples):
            log.warning("left out %d rows whose answers are not spans of their passages", len(examples) - len(usable))
        readings = learner.framer.readings(*_questions(usable), settings.max_tokens, settings.stride)
        return [
            item for reading, row in zip(readings, usable, strict=True) for item in reading.labelled(*spans[row.id])
        ]

    def reset(self) -> None:
        self.encoder.reset()

    def describe(self) -> dict[str, Any]:
        details = self.encoder.describe() | {"model": self.cell.model, "revision": self.revision}
        return details | ({"label_order": self.order} if self.order else {})

    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        settings = self.cell.settings
        if self.task.kind == "classification":
            logprobs = self.encoder.classify(self.texts(examples), settings.max_tokens, progress)
            rows = label_rows(examples, logprobs[:, [self.order.index(label) for label in self.task.labels]])
        else:
            answers = self.encoder.answer(*_questions(examples), settings.max_tokens, settings.stride, progress)
            rows = answer_rows(
                examples, [a.text for a in answers], [a.confidence for a in answers], [a.no_answer for a in answers]
            )
        return Predictions({self.cell.method: rows})


def label_order(cell: Cell, labels: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """The task's label for each of a checkpoint's outputs, which it has named `outputs`."""
    if len(outputs) != len(labels):
        raise KshotError(
            f"{cell.model} has {len(outputs)} labels and {cell.task} has {len(labels)}: fine-tune it first"
        )
    names = list(cell.settings.label_order or outputs)
    if sorted(names) == sorted(labels):
        return names
    by_name = {_folded(label): label for label in labels}
    if sorted(map(_folded, names)) == sorted(by_name):
        return [by_name[_folded(name)] for name in names]
    if names != [f"LABEL_{i}" for i in range(len(names))]:
        raise KshotError(
            f"{cell.model} calls its labels {', '.join(names)}, and {cell.task} calls them {', '.join(labels)}: "
            "give the task's names in the checkpoint's order with --label-order"
        )
    log.warning(
        "%s does not name its labels; taking them as %s (set with --label-order)", cell.model, ", ".join(labels)
    )
    return list(labels)


def _folded(label: str) -> str:
    return re.sub(r"[\s_]+", " ", label).strip().casefold()


def _questions(examples: Sequence[Example]) -> tuple[list[str], list[str]]:
    return [example.fields["question"] for example in examples], [example.fields["context"] for example in examples]


def _span(example: Example) -> tuple[int, ...]:
    """The characters of the first answer that is a span: (0, 0) if unanswerable, and () if none is a span."""
    spans = (
        (start, start + len(text))
        for text, start in zip(example.answers, example.answer_starts, strict=True)
        if start >= 0
    )
    return next(spans, ()) if example.answers else (0, 0)
