"""Predictions made elsewhere become a cell like any other, so that any model gets the whole analysis."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kshot.errors import KshotError
from kshot.eval.analysis import squad
from kshot.eval.cells import Cell, content_key
from kshot.eval.methods.rows import answer_rows, label_rows
from kshot.eval.running.keys import task_key
from kshot.eval.running.records import environment, store_rows
from kshot.eval.store import Record, Run
from kshot.eval.tasks.labels import class_indices
from kshot.eval.tasks.table import Table, listed
from kshot.eval.tasks.tables import read_table
from kshot.eval.tasks.task import Example, Split, Task

METHOD = "external"
ID = ("id", "idx", "index")
PREDICTION = ("prediction", "predicted_label")
LISTS = ("probabilities", "probs", "logprobs", "logits")
ROUNDING = 0.02  # how far from 1 a row of rounded probabilities may sum


def score_file(run: Run, task: Task, cell: Cell, scored: Split, file: Path, no_answer: Path | None) -> list[Record]:
    """Store and return the cell of a predictions file. `scored` is the split, under the cell's limit."""
    if task.kind not in ("classification", "question"):
        raise KshotError(
            f"{task.name} is a {task.kind} task; score judges class probabilities and answers to questions"
        )
    if no_answer and task.kind != "question":
        raise KshotError(f"--no-answer does not apply to {task.name}, a {task.kind} task; leave it out")
    if task.kind == "question":
        rows, official = _answers(scored.examples, file, no_answer)
    else:
        rows, official = _classes(task, task.split(cell.split), scored.examples, file), {}
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in (file, no_answer) if path]
    key = content_key(cell.record(), task_key(task), scored.digest, digests)
    (record,) = store_rows(run, key, cell, task, scored, {METHOD: rows})
    record["metrics"] |= official
    record["inputs"][f"task:{task.name}"] = task_key(task)
    record |= {"cost": {"seconds": None}, "architecture": "other", "labelled_rows": None, "details": {"files": digests}}
    run.add([record], run.environment or environment())
    return [record]


def _answers(examples: Sequence[Example], file: Path, scores_file: Path | None) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The rows, and the official script's figures. As there, a no-answer score above 1 abstains."""
    ids = [example.id for example in examples]
    answers = squad.read_predictions(file, ids)
    scores = squad.read_no_answer(scores_file, ids) if scores_file else None
    kept = ["" if score > 1 else text for text, score in zip(answers, scores, strict=True)] if scores else answers
    unknown = np.full(len(ids), np.nan)
    official = squad.squad_scores([example.answers for example in examples], answers, scores)
    return answer_rows(examples, kept, unknown, scores or unknown), official


def _classes(task: Task, whole: Split, examples: Sequence[Example], file: Path) -> pd.DataFrame:
    table = read_table(file)
    rows = _positions(table, whole, examples)
    namings = task.labels, [str(index) for index in range(len(task.labels))]
    if names := next((names for names in namings if all(map(table.find, names))), None):
        values = [table.column(name) for name in names]
        cells = [[(column[row], name) for column, name in zip(values, names, strict=True)] for row in rows]
    elif name := table.find(LISTS):
        column = table.column(name)
        for row in rows:
            if not isinstance(column[row], list) or len(column[row]) != len(task.labels):
                raise KshotError(f"{table.where(row, name)}: expected a list of numbers for {listed(task.labels)}")
        cells = [[(value, name) for value in column[row]] for row in rows]
    elif name := table.find(PREDICTION) or _lone_label(table):
        return _hard_labels(task, table, name, rows, examples)
    else:
        raise KshotError(
            f"{file} has the columns {listed(table.columns)}; give a column of probabilities for each of "
            f"{listed(task.labels)}, or a column named prediction"
        )
    numbers = np.array([[_number(table, row, *cell) for cell in line] for row, line in zip(rows, cells, strict=True)])
    if (impossible := np.flatnonzero(np.isneginf(numbers).all(axis=1))).size:
        raise KshotError(f"{file}, row {table.numbers[rows[impossible[0]]]}: no label has a finite score; give one")
    return label_rows(examples, _log_scores(table, rows, numbers))


def _positions(table: Table, whole: Split, examples: Sequence[Example]) -> list[int]:
    """Each example's row of the table: by id, or else by its place in the split."""
    if name := table.find(ID):
        ids = table.texts(name)
    elif len(table.rows) == len(whole.examples):
        ids = [example.id for example in whole.examples]
    else:
        raise KshotError(
            f"{table.source} has {len(table.rows):,} rows and the split {whole.name} has {len(whole.examples):,}; "
            "give a row for each example, or add a column named id"
        )
    positions: dict[str, int] = {}
    for row, key in enumerate(ids):
        if positions.setdefault(key, row) != row:
            raise KshotError(f"{table.where(row, name or 'id')}: {listed([key])} is given twice; keep one")
    if missing := [example.id for example in examples if example.id not in positions]:
        raise KshotError(f"{table.source} lacks {len(missing):,} ids ({listed(missing, 3)}); check --split")
    return [positions[example.id] for example in examples]


def _number(table: Table, row: int, value: Any, column: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not number < math.inf:
        raise KshotError(f"{table.where(row, column)}: expected a number, found {listed([value])}")
    return number


def _log_scores(table: Table, rows: list[int], numbers: np.ndarray) -> np.ndarray:
    """Probabilities are logged. A file with a number outside 0 to 1 holds logits or log-probabilities."""
    if numbers.min() < 0 or numbers.max() > 1 or table.find("logits"):
        return numbers
    sums = numbers.sum(axis=1)
    if abs(sums[worst := int(abs(sums - 1).argmax())] - 1) > ROUNDING:
        place = f"{table.source}, row {table.numbers[rows[worst]]}"
        raise KshotError(f"{place}: the probabilities sum to {sums[worst]:.3g}; make each row sum to 1, or give logits")
    with np.errstate(divide="ignore"):
        return np.log(numbers)


def _lone_label(table: Table) -> str | None:
    """The column `label`, unless other columns suggest that it holds the gold labels."""
    return table.find("label") if set(table.columns) <= {table.find("label"), table.find(ID)} else None


def _hard_labels(task: Task, table: Table, column: str, rows: list[int], examples: Sequence[Example]) -> pd.DataFrame:
    """Labels without probabilities: there is no confidence, so no calibration figure."""
    indices = class_indices(table, column, task.labels)
    for row in rows:
        if indices[row] is None:
            raise KshotError(f"{table.where(row, column)}: no label; give one for every example")
    one_hot = np.arange(len(task.labels)) == np.array([indices[row] for row in rows])[:, None]
    return label_rows(examples, one_hot).drop(columns=["logprobs", "confidence"])
