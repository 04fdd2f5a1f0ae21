"""kshot, through its public calls."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from kshot.bench.ceilings import needed_operations
from kshot.bench.contenders import Contender
from kshot.bench.jobs import Answer, Batch, Prompts, Sequences, answers
from kshot.engine.decoder import Engine
from kshot.engine.encoder import Encoder
from kshot.engine.files import locate
from kshot.engine.models import StackModel
from kshot.engine.stack import Stack
from kshot.engine.tokens import pack_ids
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.trainer import Trainer
from kshot.engine.training.transformer import Pretrained
from kshot.engine.tree import Tree

PLANNED_STEPS = 10_000  # of the learning rate's schedule; more than any benchmark takes


class Prompting(Contender):
    def __init__(self, job: Prompts, reuse: bool = True) -> None:
        """Without `reuse`, each prompt is a call of its own on an empty cache."""
        self.job, self.reuse = job, reuse
        self.engine = Engine.load(job.model, job.device, job.precision)
        self.engine.warm_up()
        self._outputs: dict[int, list[int]] = {}

    def start(self) -> None:
        self.engine.reset()

    def answer(self, batch: Batch) -> list[Answer]:
        if self.reuse:
            return self._together(batch)
        found = []
        for i in batch:
            self.engine.reset()
            found += self._together([i])
        return found

    def _together(self, batch: Batch) -> list[Answer]:
        job, engine = self.job, self.engine
        texts, choices = [job.texts[i] for i in batch], [job.choices] * len(batch)
        if not job.new_tokens:
            scores = engine.score(texts, choices) if job.choices else engine.rolling(texts)
            return answers(scores.logprobs / scores.tokens)
        outputs = engine.generate(texts, job.new_tokens, job.stop, choices=choices)
        self._outputs |= {i: output.tokens for i, output in zip(batch, outputs, strict=True)}
        counts = np.array([len(ids) for ids in job.choice_ids])
        return [Answer(output.choice_logprobs / counts, output.text) for output in outputs]

    def describe(self, batches: Sequence[Batch]) -> dict[str, Any]:
        model = self.engine.model
        if not isinstance(model, StackModel):
            return self.engine.describe()
        trees = [self._tree(part) for batch in batches for part in ([batch] if self.reuse else [[i] for i in batch])]
        needed = [needed_operations(model.stack, len(tree.tokens), len(np.unique(tree.read_places))) for tree in trees]
        return self.engine.describe() | {"operations": sum(needed)}

    def _tree(self, batch: Batch) -> Tree:
        job, pairs = self.job, []
        for i in batch:
            endings = [*job.choice_ids, *([self._outputs[i]] if job.new_tokens else [])]
            pairs += [(job.ids[i], ending) for ending in endings] or [(job.ids[i][:1], job.ids[i][1:])]
        return Tree([pack_ids(ids + ending[:-1]) for ids, ending in pairs], [len(ending) for _, ending in pairs])


class Encoding(Contender):
    def __init__(self, job: Sequences) -> None:
        self.job, self.encoder = job, Encoder.load(job.model, "classifier", job.device, job.precision)
        self.encoder.warm_up()

    def start(self) -> None:
        self.encoder.reset()

    def answer(self, batch: Batch) -> list[Answer]:
        if self.job.texts:
            longest = max(len(item.tokens) for item in self.job.items)
            return answers(self.encoder.classify([self.job.texts[i] for i in batch], longest))
        return answers(self.encoder.classify_items([self.job.items[i] for i in batch]))

    def describe(self, batches: Sequence[Batch]) -> dict[str, Any]:
        return self.encoder.describe() | {"operations": _forward_operations(self.encoder.stack, self.job, batches)}


class Training(Contender):
    def __init__(self, job: Sequences) -> None:
        names = locate(job.model).transformers_config().id2label
        self.job, self.learner = job, Pretrained(job.model, [names[i] for i in sorted(names)], job.device)
        self.trainer = Trainer(self.learner, Recipe(precision=job.precision), PLANNED_STEPS)
        self._running = ExitStack()
        self._running.enter_context(self.trainer.running())

    def answer(self, batch: Batch) -> list[Answer]:
        """Each label's log-probability, with dropout off."""
        with torch.no_grad(), self.trainer.arithmetic.autocast():
            losses, _ = self.learner([self.job.items[i] for i in batch], self.trainer.arithmetic, None)
        return answers(-losses.cpu().numpy())

    def warm_up(self, batch: Batch) -> None:
        for _ in range(2):  # the first step makes the optimiser's state, and the second grows the heap around it
            self.work(batch)

    def work(self, batch: Batch) -> list[Answer]:
        self.trainer.step([self.job.items[i] for i in batch])
        return []

    def describe(self, batches: Sequence[Batch]) -> dict[str, Any]:
        operations = 3 * _forward_operations(self.learner.stack, self.job, batches)
        return {"precision": self.trainer.arithmetic.name, "operations": operations}

    def close(self) -> None:
        self._running.close()


def _forward_operations(stack: Stack, job: Sequences, batches: Sequence[Batch]) -> int:
    lengths = [len(job.items[i].tokens) for batch in batches for i in batch]
    return needed_operations(stack, sum(lengths), len(lengths))
