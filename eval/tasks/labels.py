"""Turns the label cells of a table into indices."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

from kshot.errors import KshotError
from kshot.eval.tasks.limits import MAX_LABEL_CHARACTERS, MAX_LABELS
from kshot.eval.tasks.table import Names, Table, listed, name_key

_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d+)?")
_UNLABELLED = ("", "-")  # "-" is MNLI's mark for annotators who did not agree
_HIDDEN = "-1"  # GLUE's test splits; a class like any other where the task has it


def label_key(name: str) -> str:
    """What two spellings of one label share: case, spacing and a last full stop do not count; "1.0" is "1"."""
    key = name_key(name)
    key = key.removesuffix(".") if key[-2:-1].isalnum() else key
    return str(int(float(key))) if _NUMBER.fullmatch(key) and float(key).is_integer() else key


def check_labels(labels: Sequence[str], where: str) -> None:
    if not 2 <= len(labels) <= MAX_LABELS:
        found = f"{len(labels):,} ({listed(labels, 3)})" if labels else "none"
        raise KshotError(f"{where}: a task needs 2 to {MAX_LABELS:,} labels, and this has {found}; check the labels")
    if len(longest := max(labels, key=len)) > MAX_LABEL_CHARACTERS:
        raise KshotError(
            f"{where}: the label {listed([longest])} is over {MAX_LABEL_CHARACTERS} characters; shorten it"
        )
    keys = Counter(map(label_key, labels))
    if unusable := [label for label in labels if keys[label_key(label)] > 1 or not label.strip()]:
        raise KshotError(f"{where}: {listed(unusable)} cannot be told apart; give each label its own text")


def find_labels(tables: Iterable[Table], column: Names) -> tuple[str, ...]:
    """The labels that occur, each in its commonest spelling: numbers by value, then names by the alphabet."""
    spellings: Counter[str] = Counter()
    places = []
    for table in tables:
        name = table.require(column)
        places.append(f"{table.source}, column {name!r}")
        spellings.update(table.class_names.get(name) or map(str.strip, table.texts(column)))
    labels: dict[str, str] = {}
    for spelling in sorted(spellings, key=lambda spelling: (-spellings[spelling], spelling)):
        key = label_key(spelling)
        if key not in _UNLABELLED:
            labels.setdefault(key, key if _NUMBER.fullmatch(key) else spelling)
    order = sorted(labels, key=lambda key: (float(key) if _NUMBER.fullmatch(key) else float("inf"), key))
    found = tuple(labels[key] for key in order)
    check_labels(found, " and ".join(places))
    return found


def class_indices(table: Table, column: Names, labels: Sequence[str]) -> list[int | None]:
    """Each row's label, given by name or by position from 0; None where the row has none."""
    name = table.require(column)
    indices: dict[str, int | None] = {label_key(label): index for index, label in enumerate(labels)}
    recorded = [label_key(label) for label in table.class_names.get(name, ())]
    if recorded and all(key in indices for key in recorded):  # the file says what its integers mean
        indices = {str(position): indices[key] for position, key in enumerate(recorded)}
    elif not any(map(_NUMBER.fullmatch, indices)):
        indices |= {str(index): index for index in range(len(labels))}
    indices = dict.fromkeys((*_UNLABELLED, _HIDDEN)) | indices

    cells = table.texts(column)
    keys = {cell: label_key(cell) for cell in dict.fromkeys(cells)}
    for cell, key in keys.items():
        if key not in indices:
            place = table.where(cells.index(cell), name)
            raise KshotError(f"{place}: {listed([cell])} is not a label of this task; use {listed(labels)}")
    return [indices[keys[cell]] for cell in cells]


def choice_indices(table: Table, column: Names, choices: Sequence[Sequence[str]]) -> list[int | None]:
    """Each row's right choice. One way of naming it must fit the whole file: its text, position from 0, or letter."""
    cells = [label_key(cell) for cell in table.texts(column)]
    ways = (
        lambda options: [label_key(option) for option in options],
        lambda options: [str(position) for position in range(len(options))],
        lambda options: list(string.ascii_lowercase[: len(options)]),
    )
    failures = []
    for way in ways:
        indices = [
            keys.index(cell) if cell in keys else None for cell, keys in zip(cells, map(way, choices), strict=True)
        ]
        wrong = [
            row for row, index in enumerate(indices) if index is None and cells[row] not in (*_UNLABELLED, _HIDDEN)
        ]
        if not wrong:
            return indices
        failures.append(wrong)
    row = min(failures, key=len)[0]
    advice = "give the choice's text, its letter or its position from 0, the same way in every row"
    raise KshotError(f"{table.where(row, table.require(column))}: {listed([cells[row]])} is no choice; {advice}")
