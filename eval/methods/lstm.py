"""A bidirectional LSTM, trained from nothing on the loop that fine-tunes transformers."""

from collections.abc import Sequence
from typing import Any

import torch

from kshot.engine.packing import Item, lengths_of, under_budget
from kshot.engine.training.loop import BEST
from kshot.engine.training.lstm import BiLstm, common_words
from kshot.engine.training.recipe import Recipe
from kshot.eval.methods.method import Predictions, Progress
from kshot.eval.methods.rows import label_rows
from kshot.eval.methods.trained import Trained
from kshot.eval.tasks.task import Example
from kshot.kernels.backends import choose_device
from kshot.kernels.strict import strict_products

TOKEN_BUDGET = 2048


class Lstm(Trained):
    kinds = ("classification",)
    default_model = "bilstm"
    pretrained = False
    defaults = Recipe(learning_rate=5e-3, precision="fp32")

    def prepare(self) -> dict[str, Any]:
        self.device = choose_device(self.job.runtime.device)
        record = self.train()
        self.model = BiLstm.load(self.job.folder / BEST).to(self.device)
        return record

    def learner(self, examples: Sequence[Example]) -> BiLstm:
        words = common_words(text for texts in self.texts(examples) for text in texts)
        return BiLstm(words, len(self.task.labels), len(self.task.inputs) == 2, self.cell.seed or 0).to(self.device)

    def items(self, learner: BiLstm, examples: Sequence[Example]) -> list[Item]:
        return [
            learner.item(texts, (row.label or 0,)) for texts, row in zip(self.texts(examples), examples, strict=True)
        ]

    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        items = self.items(self.model, examples)
        lengths = lengths_of(items)
        order = lengths.argsort()  # so that little is padded
        logits = torch.empty(len(items), len(self.task.labels))
        with torch.no_grad(), strict_products(self.device):
            for part in under_budget(lengths[order], TOKEN_BUDGET):
                logits[order[part]] = self.model.logits([items[i] for i in order[part]]).cpu()
                progress(len(order[part]))
        return Predictions({self.cell.method: label_rows(examples, logits.numpy())})

    def describe(self) -> dict[str, Any]:
        return {"precision": "fp32", "parameters": sum(parameter.numel() for parameter in self.model.parameters())}
