"""Baselines from counts: a linear classifier on word n-grams, and an n-gram language model for perplexity."""

import json
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from kshot.atomic import replacing
from kshot.engine.files import reading
from kshot.engine.meters import Meter
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.methods.kneser_ney import KneserNey
from kshot.eval.methods.method import Method, Predictions, Progress
from kshot.eval.methods.rows import label_rows, perplexity_rows
from kshot.eval.tasks.task import Example, Task

FILE = "ngram.safetensors"
FOLDS = 5
PENALTY = 0.1
LARGEST_MODEL = 4_000_000  # weights; the solver keeps some twenty copies
ABSENT = -1e4  # the logit of a label that no training row has
WORDS = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]").build_analyzer()


class Ngram(Method):
    kinds = ("classification", "perplexity")
    settings = ("train_limit",)
    default_model = "ngram"
    pretrained = False

    @classmethod
    def seeded(cls, cell: Cell) -> bool:
        return False

    @classmethod
    def check(cls, cell: Cell, task: Task) -> None:
        if task.kind == "classification" and "train" not in task.splits:
            raise KshotError(f"{task.name} has no training rows for the n-gram classifier: add a train file")

    def prepare(self) -> dict[str, Any]:
        if self.task.kind == "perplexity":
            return self._count()
        path = self.job.folder / FILE
        if not path.exists():
            if len({example.label for example in self.job.train}) < 2:
                raise KshotError(f"the n-gram classifier needs training rows of two labels or more in {self.task.name}")
            with Meter("cpu") as meter:
                classifier = Classifier.fit(self._terms(self.job.train), self.job.train, len(self.task.labels))
            classifier.save(path, meter.cost() | {"rows": len(self.job.train), "curve": []})
        self.classifier, record = Classifier.load(path)
        self.labelled_rows = record["rows"]
        return record

    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        if self.task.kind == "perplexity":
            scores = [self.models[_fold(row) % len(self.models)].score(self._text(row)) for row in examples]
            rows = perplexity_rows(examples, *zip(*scores, strict=True))
        else:
            rows = label_rows(examples, self.classifier.logits(self._terms(examples)))
        progress(len(examples))
        return Predictions({self.cell.method: rows})

    def describe(self) -> dict[str, Any]:
        if self.task.kind == "perplexity":
            return {"counted_on": "train" if len(self.models) == 1 else f"the split's other documents, {FOLDS} folds"}
        return {"parameters": self.classifier.weights.size}

    def _terms(self, examples: Sequence[Example]) -> list[list[str]]:
        """Words and pairs of words, marked with the field that they are in."""
        inputs = list(enumerate(self.task.inputs))
        return [[f"{i} {term}" for i, name in inputs for term in WORDS(row.fields[name])] for row in examples]

    def _text(self, example: Example) -> str:
        return self.task.template().query(example)

    def _count(self) -> dict[str, Any]:
        """Without training text, each document is scored by a model counted on the documents of the other folds."""
        rows = self.job.train or [row for name in self.task.evaluation_splits for row in self.task.split(name).examples]
        folds = [rows] if self.job.train else [[row for row in rows if _fold(row) != fold] for fold in range(FOLDS)]
        with Meter("cpu") as meter:
            self.models = [KneserNey(map(self._text, fold)) for fold in folds]
        return meter.cost() | {"rows": len(rows), "curve": []}


def _fold(example: Example) -> int:
    return zlib.crc32(example.group.encode()) % FOLDS


@dataclass(frozen=True)
class Classifier:
    """Logistic regression on TF-IDF. It is stored as plain arrays, so opening a run executes nothing."""

    vectoriser: TfidfVectorizer
    weights: np.ndarray  # [terms, labels]
    bias: np.ndarray  # [labels]

    @classmethod
    def fit(cls, terms: list[list[str]], examples: Sequence[Example], labels: int) -> "Classifier":
        vectoriser = _vectoriser(max_features=LARGEST_MODEL // labels)
        features = vectoriser.fit_transform(terms)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # it asks if this is a regression
            model = LogisticRegression(alpha=PENALTY, max_iter=1000).fit(features, [row.label for row in examples])
        weights, bias = np.zeros((features.shape[1], labels)), np.full(labels, ABSENT)
        bias[model.classes_] = 0.0
        fitted = model.classes_[-len(model.coef_) :]  # of two classes, only the second has weights
        weights[:, fitted], bias[fitted] = model.coef_.T, model.intercept_
        return cls(vectoriser, weights, bias)

    def logits(self, terms: list[list[str]]) -> np.ndarray:
        return self.vectoriser.transform(terms) @ self.weights + self.bias

    def save(self, path: Path, record: dict[str, Any]) -> None:
        arrays = {"weights": self.weights, "bias": self.bias, "idf": self.vectoriser.idf_}
        terms = self.vectoriser.get_feature_names_out().tolist()
        arrays["terms"] = np.frombuffer(json.dumps(terms).encode(), np.uint8)
        with replacing(path) as partial:
            partial.write_bytes(save(arrays, {"record": json.dumps(record)}))

    @classmethod
    def load(cls, path: Path) -> tuple["Classifier", dict[str, Any]]:
        with reading(str(path.parent), path.name), safe_open(path, "numpy") as file:
            vectoriser = _vectoriser(vocabulary=json.loads(file.get_tensor("terms").tobytes()))
            vectoriser.idf_ = file.get_tensor("idf")
            record = json.loads(file.metadata()["record"])
            return cls(vectoriser, file.get_tensor("weights"), file.get_tensor("bias")), record


def _vectoriser(**options: Any) -> TfidfVectorizer:
    return TfidfVectorizer(analyzer=list, sublinear_tf=True, **options)
