"""Run folders with made-up predictions of known quality, for testing analysis and reports without a model."""

import functools
import itertools
import zlib

import numpy as np
import pandas as pd

from kshot.eval.analysis.metrics import cell_metrics
from kshot.eval.cells import content_key
from kshot.eval.methods.rows import label_columns
from kshot.eval.store import Run

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
POLARITY, INFERENCE = ("negative", "positive"), ("entailment", "neutral", "contradiction")
WORDS = ["the", "film", "is", "not", "very", "good", "river", "city", "never", "built", "in", "1850", "by", "people"]


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@functools.cache
def examples(task, split, kind, n, classes, text):
    """The same for every cell on these data. Groups have three rows; `ease` is shared by all systems."""
    rng = seeded(task, split)
    words = rng.choice(WORDS, (n, 140 if kind == "question" else 8))
    return pd.DataFrame(
        {
            "id": [f"e{i}" for i in range(n)],
            "group": [f"g{i // 3}" for i in range(n)],
            "text": [f"{text}{' '.join(row)}" for row in words],
            "label": seeded(task, split, "gold").integers(classes, size=n),
            "ease": seeded(task, split, "ease").normal(size=n),
        }
    )


def label_rows(data, classes, skill, rng):
    scores = rng.normal(size=(len(data), classes))
    scores[np.arange(len(data)), data["label"]] += skill + 0.5 * data["ease"]
    return data.assign(label_mass=0.4, **label_columns(scores * (0.5 + 1.5 * skill), data["label"].to_numpy()))


def question_rows(data, skill, rng):
    margin = skill - 1.3 + 0.5 * data["ease"].to_numpy() + rng.normal(size=len(data))
    correct, has_answer = margin > 0, data["label"].to_numpy() == 1
    wrong = rng.choice(["river", "the city", "a dragon", ""], len(data))
    prediction = np.where(correct, np.where(has_answer, "river city", ""), np.where(has_answer, wrong, "film"))
    return data.drop(columns="label").assign(
        answers=[["river city"] if has else [] for has in has_answer],
        prediction=prediction,
        confidence=1 / (1 + np.exp(-2 * (margin + rng.normal(size=len(data))))),
        truncated=False,
        supported=prediction != "a dragon",
        correct=correct,
        f1=np.where(correct, 1, np.isin(prediction, ["river", "the city"]) * 2 / 3),
    )


class Maker:
    """Collects cells; `finish` lists them and gives the run."""

    def __init__(self, path, **defaults):
        self.run, self.records, self.defaults = Run(path, create=True), [], defaults

    def add(self, **given):
        """One cell. `skill` sets its quality, `edit` may change its rows, and other keys go into its record."""
        cell = {
            **{"task": "sst2", "split": "validation", "kind": "classification", "labels": POLARITY, "n": 90},
            **{"model": GPT2, "method": "prompt", "template": "review", "shots": 0, "seed": None, "settings": {}},
            **{"skill": 1.0, "text": "", "edit": lambda rows: rows, "architecture": "decoder", "pace": 0.008},
            **self.defaults,
            **given,
        }
        skill, text, edit, pace = (cell.pop(key) for key in ("skill", "text", "edit", "pace"))
        kind, n, classes, key = cell["kind"], cell["n"], len(cell["labels"]) or 2, content_key(cell)
        data, rng = examples(cell["task"], cell["split"], kind, n, classes, text), seeded(key)
        if kind == "question":
            rows = question_rows(data, skill, rng)
        elif kind == "perplexity":
            rows = data.assign(logprob=-rng.uniform(90, 110, n) / skill, tokens=25, words=20, bytes=100)
        elif kind == "last_word":
            rows = data.assign(logprob=-rng.exponential(2, n), correct=rng.normal(size=n) + skill > 1.5)
        else:
            rows = label_rows(data, classes, skill, rng)
        rows = edit(rows.drop(columns="ease").assign(shots=cell["shots"] or 0))
        self.run.write_table("cells", key, rows)
        latency = {"median_ms": 3000 * pace, "p95_ms": 4000 * pace}
        cost = {"seconds": n * pace, "resident_bytes": 8e8 + 4e6 * (cell["shots"] or 0), "latency": latency}
        facts = {"id": key, "data": content_key(cell["task"], cell["split"], n, text), "cost": cost}
        facts |= {"transductive": cell["method"].endswith("+batch"), "mean_shots": cell["shots"]}
        facts |= {"labelled_rows": cell["shots"], "hardware": {"name": "a processor"}}
        self.records.append(facts | cell | {"metrics": cell_metrics(kind, rows, cell["labels"])})
        return rows

    def add_trained(self, seconds=600.0, skill=2.2, **given):
        noise = seeded(given.get("seed")).normal(0, 0.02, 2)
        curve = [
            {"step": 100 * i, "train_loss": 0.7 / i + noise[0], "validation_loss": 0.3 + 0.3 / i + noise[1]}
            for i in range(1, 7)
        ]
        defaults = {"model": BERT, "method": "finetune", "template": None, "shots": None, "seed": 42, "pace": 0.005}
        training = {"rows": 5000, "seconds": seconds, "curve": curve}
        facts = {"architecture": "encoder", "training": training, "labelled_rows": 5000, "skill": skill}
        return self.add(**defaults | facts | given)

    def finish(self, **study):
        self.run.add(self.records)
        self.run.note_study(study)
        return self.run


def full_study(path, sizes=(872, 9815, 9832, 11873), templates=5, shots=(0, 1, 4, 16), seeds=(42, 43, 44)):
    """Every method and sweep of the whole study; by default at its real size."""
    maker = Maker(path)
    splits = [
        ("sst2", "validation", "classification", POLARITY),
        ("mnli", "validation_matched", "classification", INFERENCE),
        ("mnli", "validation_mismatched", "classification", INFERENCE),
        ("squad_v2", "validation", "question", ()),
    ][: len(sizes)]
    held_out = {task: (task, "calibration", kind, labels) for task, _, kind, labels in splits}.values()
    for (task, split, kind, labels), n in [*zip(splits, sizes, strict=True), *((s, sizes[0]) for s in held_out)]:
        maker.defaults = {"task": task, "split": split, "kind": kind, "labels": labels, "n": n}
        gains = {"prompt": 0} if kind == "question" else {"prompt": 0, "prompt+contextual": 0.2, "prompt+batch": 0.4}
        for i, k, (method, gain) in itertools.product(range(templates), shots, gains.items()):
            for seed in seeds if k else [None]:
                skill, pace = 0.3 + 0.08 * i + 0.1 * k**0.5 + gain, 0.008 + 0.0002 * k
                maker.add(method=method, template=f"wording{i}", shots=k, seed=seed, skill=skill, pace=pace)
        for seed in seeds:
            _add_other_methods(maker, seed, shots[-1], sweeps=task == "sst2" and split != "calibration")
    return maker.finish(name="paper", shots=shots[-1])


def _add_other_methods(maker, seed, k, sweeps):
    maker.add_trained(seed=seed)
    if maker.defaults["kind"] == "classification":
        maker.add_trained(seed=seed, model=GPT2, architecture="decoder", skill=1.9, seconds=800.0)
        maker.add_trained(
            seed=seed, model="ngram", method="ngram", architecture="other", skill=1.2, seconds=2, pace=5e-5
        )
        maker.add_trained(
            seed=seed, model="lstm", method="lstm", architecture="other", skill=1.3, seconds=60, pace=4e-4
        )
        maker.add(seed=seed, model=BERT, method="mask", architecture="encoder", shots=k, skill=0.5, pace=0.05)
    if sweeps:
        for layers in (2, 6):
            pace = layers * 4e-4
            maker.add_trained(
                seed=seed, settings={"layers": layers}, skill=1 + layers / 8, seconds=50 * layers, pace=pace
            )
        for settings in ({"order": 1}, {"order": 2}, {"persona": "You are a critic."}):
            maker.add(seed=seed, template="wording0", shots=k, settings=settings, skill=0.7)
