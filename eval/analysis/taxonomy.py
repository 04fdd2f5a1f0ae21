"""Kinds of error, found by rule. One wrong answer can be of several kinds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from kshot.eval.analysis.rows import answerable, confidences
from kshot.eval.analysis.sensitivity import changes
from kshot.eval.analysis.systems import Dataset, System
from kshot.eval.cells import content_key
from kshot.eval.store import Run

CONFIDENT = 0.5
OVERCONFIDENT = 0.9
EXAMPLES = 10  # kept of each kind, the most confident first
CUES = {
    "negation": r"n['’]t\b|\b(?:not|no|never|neither|nor|none|nothing|nobody|nowhere|without|cannot|hardly|barely)\b",
    "intensifier": r"\b(?:very|really|extremely|so|too|quite|utterly|absolutely|totally|completely|highly|deeply"
    r"|truly|incredibly|terribly)\b",
}
KINDS = {
    "hallucination": f"an unsupported answer, given with a confidence of at least {CONFIDENT}",
    "unsupported answer": "an answer that is not in the passage word for word",
    "abstention failure": "an answer to a question that has none",
    "needless abstention": "no answer to a question that has one",
    "span boundary": "an answer that partly overlaps a gold one",
    "wrong span": "an answer from the passage that shares no word with a gold one",
    "label confusion": "another label than the gold one",
    "polarity flip": "positive for negative, or the reverse",
    "flip with negation": "a polarity flip on a text with a word such as not, never or without",
    "flip with intensifier": "a polarity flip on a text with a word such as very, utterly or too",
    "wrong answer": "not the gold choice or word",
    "overconfidence": f"a wrong answer with a confidence of at least {OVERCONFIDENT}",
    "depends on wording": "a wrong answer that changes under another template",
}


@dataclass(frozen=True)
class CueLink:
    """Error rates on texts with a cue and without it, and Fisher's exact p for their difference."""

    cue: str
    rows: int
    with_cue: float
    without_cue: float
    p: float


@dataclass(frozen=True)
class Errors:
    """The errors of a system's lead cell."""

    system: System
    wrong: int
    counts: dict[str, int]
    examples: list[dict[str, object]]
    links: list[CueLink]


def find_errors(run: Run, system: System, rewordings: Sequence[dict] = ()) -> Errors:
    """`rewordings` are the cells that differ from the system's lead cell only in their template."""
    rows, dataset = run.rows(system.lead), system.dataset
    kinds = error_kinds(dataset, rows)
    wrong = ~rows["correct"].to_numpy(bool)
    if rewordings and (changed := changes(run, [system.lead, *rewordings])) is not None:
        kinds["depends on wording"] = wrong & changed
    confidence = confidences(rows)
    order = np.arange(len(rows)) if confidence is None else np.argsort(-confidence, kind="stable")
    examples = [
        _example(system, kind, row)
        for kind, found in kinds.items()
        for row in rows.iloc[order[found[order]][:EXAMPLES]].to_dict("records")
    ]
    counts = {kind: int(found.sum()) for kind, found in kinds.items()}
    return Errors(system, int(wrong.sum()), counts, examples, cue_links(rows) if _is_polarity(dataset) else [])


def error_kinds(dataset: Dataset, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each kind of error that the task can have, which rows show it."""
    wrong, confidence = ~rows["correct"].to_numpy(bool), confidences(rows)
    if dataset.kind == "question":
        kinds = _answer_kinds(rows, confidence)
    elif _is_polarity(dataset):
        kinds = {"polarity flip": wrong} | {f"flip with {cue}": _has(cue, rows) for cue in CUES}
    else:
        kinds = {"label confusion" if dataset.kind == "classification" else "wrong answer": wrong}
    if confidence is not None:
        kinds["overconfidence"] = confidence >= OVERCONFIDENT
    return {kind: wrong & found for kind, found in kinds.items()}


def cue_links(rows: pd.DataFrame) -> list[CueLink]:
    """Whether errors are more common where a cue occurs. A cue in all texts or in none is left out."""
    links, wrong = [], ~rows["correct"].to_numpy(bool)
    for cue in CUES:
        has = _has(cue, rows)
        if has.any() and not has.all():
            p = fisher_exact([np.bincount(wrong[side], minlength=2) for side in (has, ~has)]).pvalue
            links.append(CueLink(cue, int(has.sum()), wrong[has].mean(), wrong[~has].mean(), float(p)))
    return links


def confused_pairs(counts: np.ndarray, most: int) -> list[tuple[int, int]]:
    """The commonest (gold, predicted) mistakes in a confusion matrix."""
    mistakes = counts * ~np.eye(len(counts), dtype=bool)
    order = np.argsort(-mistakes, axis=None, kind="stable")[: min(most, np.count_nonzero(mistakes))]
    return [divmod(int(index), len(counts)) for index in order]


def _answer_kinds(rows: pd.DataFrame, confidence: np.ndarray | None) -> dict[str, np.ndarray]:
    answered, has_answer = (rows["prediction"] != "").to_numpy(bool), answerable(rows)
    supported, overlaps = rows["supported"].to_numpy(bool), rows["f1"].to_numpy(float) > 0
    unsupported = answered & ~supported
    return ({} if confidence is None else {"hallucination": unsupported & (confidence >= CONFIDENT)}) | {
        "unsupported answer": unsupported,
        "abstention failure": answered & ~has_answer,
        "needless abstention": ~answered & has_answer,
        "span boundary": answered & overlaps,
        "wrong span": answered & has_answer & supported & ~overlaps,
    }


def _is_polarity(dataset: Dataset) -> bool:
    return sorted(label.lower() for label in dataset.labels) == ["negative", "positive"]


def _has(cue: str, rows: pd.DataFrame) -> np.ndarray:
    return rows["text"].str.contains(CUES[cue], case=False).to_numpy(bool)


def _example(system: System, kind: str, row: dict) -> dict[str, object]:
    """Its `key` depends on what a person would judge, so a verdict outlives a rerun that makes the same mistake."""
    dataset = system.dataset
    if dataset.kind == "question":
        gold, predicted = " | ".join(dict.fromkeys(row["answers"])) or "(no answer)", row["prediction"] or "(no answer)"
    elif dataset.kind == "last_word":
        gold, predicted = "(the last word)", "(another word)"
    else:
        gold, predicted = (
            dataset.labels[i] if dataset.labels else f"choice {i + 1}" for i in (row["label"], row["prediction"])
        )
    shown = {"kind": kind, "example": str(row["id"]), "text": row["text"], "gold": gold, "predicted": predicted}
    key = content_key(dataset.task, dataset.split, system.lead["model"], system.method, system.shots, shown)
    confidence = None if pd.isna(row.get("confidence")) else round(row["confidence"], 4)
    return {"key": f"k{key}", "data": str(dataset), "system": system.label, **shown, "confidence": confidence}
