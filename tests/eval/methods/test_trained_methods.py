"""The fine-tuned, LSTM, n-gram and masked methods, through the interface that the runner uses."""

import itertools
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from kshot.errors import KshotError
from kshot.eval.cells import Cell, Settings
from kshot.eval.methods import method_class
from kshot.eval.methods.kneser_ney import END_OF_WORD, KneserNey
from kshot.eval.methods.method import Job, Runtime
from kshot.eval.tasks.task import Example, Split, Task, Template

FILLERS = ["the", "film", "plot", "is", "and", "a", "year", "of"]
TRAINING = {"epochs": 2, "min_steps": 40, "batch_size": 8, "learning_rate": 3e-3}


def make_task(kind, rows, labels=(), template=None):
    """Every fifth row is for testing."""
    examples = [Example(str(i), str(i), **row) for i, row in enumerate(rows)]
    splits = {"test": examples[::5], "train": [example for i, example in enumerate(examples) if i % 5]}
    templates = {"plain": template or Template("plain", "{text}", verbalisers=labels)}
    inputs = tuple(rows[0]["fields"])
    return Task("toy", kind, inputs, labels, templates, (*splits,), ("test",), lambda n: Split(n, tuple(splits[n])))


def reviews(pair=False, labels=("bad", "good")):
    rows = [
        {"fields": ({"title": a} if pair else {}) | {"text": f"{a} {labels[label]} {b}" + " it" * i}, "label": label}
        for i, (a, b) in zip(itertools.cycle(range(3)), itertools.product(FILLERS, repeat=2))
        for label in (0, 1)
    ]
    return make_task("classification", rows, labels)


def prepared(task, method, folder, model=None, shots=None, train=None, **settings):
    kind = method_class(method)
    cell = Cell(task.name, "test", str(model or kind.default_model), method, None, shots, 42, Settings(**settings))
    kind.check(cell, task)
    instance = kind(Job(cell, task, task.split("train").examples if train is None else train, folder, Runtime("cpu")))
    return instance, instance.prepare()


def predicted(method, examples=None):
    examples = examples or method.task.split("test").examples
    return method.predict(examples, lambda n: None).rows[method.cell.method]


@pytest.mark.parametrize(
    ("name", "family", "pair", "settings"),
    [
        ("finetune", "bert", True, TRAINING),
        ("finetune", "gpt2", False, TRAINING | {"lm_weight": 0.5, "layers": 1}),
        ("lstm", None, False, TRAINING),
        ("lstm", None, True, TRAINING),
        ("ngram", None, True, {}),
    ],
)
def test_learns_and_labels_again_without_training_rows(tiny_model, tmp_path, name, family, pair, settings):
    task, model = reviews(pair), family and tiny_model(family)
    method, record = prepared(task, name, tmp_path, model, **settings)
    rows = predicted(method)
    assert rows["correct"].mean() > 0.9
    assert method.architecture == {"bert": "encoder", "gpt2": "decoder", None: "other"}[family]
    assert method.labelled_rows == len(task.split("train").examples)
    assert not list(tmp_path.glob("state*"))
    again, stored = prepared(task, name, tmp_path, model, train=(), **settings)
    assert stored == json.loads(json.dumps(record))
    for i, example in enumerate(task.split("test").examples[:4]):
        alone = predicted(again, [replace(example, label=None)])
        np.testing.assert_allclose(alone["logprobs"][0], rows["logprobs"][i], atol=1e-3)
    assert len(predicted(again, [example.content_free("")])) == 1


def test_learns_to_answer_and_to_abstain(tiny_model, tmp_path, caplog):
    rows = []
    for (a, b), word in itertools.product(itertools.product(FILLERS, repeat=2), ("great", "it")):
        fields = {"context": f"{a} " * len(b) + f"{word} {b}", "question": "what?"}
        answer = {"answers": (word,), "answer_starts": (fields["context"].index(word),)}
        rows.append({"fields": fields, **(answer if word == "great" else {})})
    rows[1] |= {"answers": ("elsewhere",), "answer_starts": (-1,)}
    settings = TRAINING | {"min_steps": 80}
    method, _ = prepared(make_task("question", rows), "finetune", tmp_path, tiny_model("bert"), **settings)
    found = predicted(method)
    assert found["correct"].mean() > 0.9
    assert ((found["no_answer"] > 0.5) == (found["prediction"] == "")).all()
    assert "left out 1 rows" in caplog.text


def named(tiny_model, folder, labels):
    shutil.copytree(tiny_model("bert", "AutoModelForSequenceClassification"), folder)
    config = json.loads((folder / "config.json").read_text()) | {"id2label": dict(enumerate(labels))}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_labels_are_matched_by_name(tiny_model, tmp_path, caplog):
    def logprobs(outputs, **settings):
        model = named(tiny_model, tmp_path / f"{outputs}{settings}", outputs)
        method, record = prepared(reviews(), "finetune", tmp_path, model, epochs=0, **settings)
        assert record is None
        return np.stack(predicted(method)["logprobs"]).tolist(), method.describe()["label_order"]

    straight, _ = logprobs(["bad", "good"])
    swapped = [row[::-1] for row in straight], ["good", "bad"]
    assert logprobs(["GOOD", "Bad"]) == swapped
    assert logprobs(["LABEL_0", "LABEL_1"], label_order=("good", "bad")) == swapped
    assert "--label-order" not in caplog.text
    assert logprobs(["LABEL_0", "LABEL_1"]) == (straight, ["bad", "good"])
    assert "taking them as bad, good" in caplog.text
    with pytest.raises(KshotError, match="--label-order"):
        logprobs(["up", "down"])
    with pytest.raises(KshotError, match="has 3 labels"):
        logprobs(["bad", "good", "fair"])


@pytest.mark.parametrize(
    "settings",
    [{"stride": 8}, {"label_order": ("good", "bad")}, {"epochs": 0, "label_order": ("good",)}, {"learning_rate": 0.0}],
)
def test_settings_that_cannot_apply_are_refused_before_a_model_loads(settings):
    with pytest.raises(KshotError):
        method_class("finetune").check(
            Cell("toy", "test", "none", "finetune", settings=Settings(**settings)), reviews()
        )


def test_masks_take_the_demonstrations_that_fit(tiny_model, tmp_path):
    task = reviews(labels=("bad", "very good"))
    method, _ = prepared(task, "mask", tmp_path, tiny_model("bert"), shots=8, max_tokens=40)
    examples = task.split("test").examples
    rows = method.finish(method.predict(examples, lambda n: None).rows)
    assert set(rows) == {"mask", "mask+contextual", "mask+length", "mask+batch"}
    assert rows["mask"]["shots"].between(1, 7).all()
    assert rows["mask"]["label_mass"].between(0, 1).all()
    np.testing.assert_allclose(predicted(method, examples[3:4])["logprobs"][0], rows["mask"]["logprobs"][3], atol=0.01)


def test_a_label_without_training_rows_is_never_predicted(tmp_path):
    task = replace(reviews(), labels=("bad", "good", "absent"))
    rows = predicted(prepared(task, "ngram", tmp_path)[0])
    assert rows["correct"].all()
    assert np.exp(np.stack(rows["logprobs"])[:, 2]).max() == 0


@pytest.mark.parametrize("history", [("a", " b"), ("new", " b"), ("new", " new")])
def test_ngram_probabilities_sum_to_one(history):
    """What the known words leave must be what the spelling model gives to all other words."""
    model, known = KneserNey(["a b c a b a b c c", "a b a"]), ["a", " a", " b", " c"]

    def spelt(word):
        return math.exp(sum(model._spelling[symbol] for symbol in [*word.encode(), END_OF_WORD]))

    escape = math.exp(model.logprob((*history, "é"))) / spelt("é")
    total = sum(math.exp(model.logprob((*history, word))) for word in known)
    assert total + escape * (1 - sum(map(spelt, known))) == pytest.approx(1)
    assert sum(map(math.exp, model._spelling.values())) == pytest.approx(1)


def test_a_document_is_not_scored_by_its_own_counts(tmp_path):
    texts = ["one two three four"] + ["the film is good"] * 59
    task = make_task("perplexity", [{"fields": {"text": text}} for text in texts])
    rows = predicted(prepared(task, "ngram", tmp_path, train=())[0])
    assert rows["tokens"].eq(4).all()
    assert rows["logprob"][0] < -50 < -5 < rows["logprob"][1]
