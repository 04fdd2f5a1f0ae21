"""Turns the rows of a table into examples, as a task's columns say."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kshot.errors import KshotError
from kshot.eval.tasks.labels import choice_indices, class_indices
from kshot.eval.tasks.limits import MAX_LABELS
from kshot.eval.tasks.table import Names, Table, folded, is_blank
from kshot.eval.tasks.task import Example
from kshot.eval.tasks.taskfile import TaskFile


def plain_examples(
    table: Table,
    fields: Mapping[str, Names],
    labels: Sequence[int | None] | None = None,
    ids: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
) -> list[Example]:
    """An example for every row. By default its id is its position, and its group is its first text."""
    rows = list(zip(*(table.texts(names) for names in fields.values()), strict=True))
    return [
        Example(
            ids[index] if ids else str(index),
            _group((groups[index], *texts) if groups else texts),
            dict(zip(fields, texts, strict=True)),
            labels[index] if labels else None,
        )
        for index, texts in enumerate(rows)
    ]


def labelled_examples(table: Table, spec: TaskFile, labels: Sequence[str]) -> dict[int, Example]:
    """By row: the rows that have text and, where the kind of task needs one, a label."""
    columns = spec.columns
    indices = class_indices(table, columns["label"], labels) if spec.kind == "classification" else None
    groups = table.texts(columns["group"]) if "group" in columns else None
    ids = _ids(table, columns["id"]) if "id" in columns else None
    examples = plain_examples(table, spec.fields, indices, ids, groups)
    if spec.kind == "choice":
        examples = list(_with_choices(table, spec, examples))
    elif spec.kind == "question":
        examples = list(_with_answers(table, spec, examples))
    elif spec.kind == "last_word":
        examples = list(_with_last_word(table, spec, examples))
    needs_label = "label" in columns
    return {
        row: example
        for row, example in enumerate(examples)
        if "".join(example.fields.values()).strip() and not (needs_label and example.label is None)
    }


def _group(texts: Sequence[str]) -> str:
    """A short name for the first text that is not blank, equal for its copies in another case or spacing."""
    for text in texts:
        if key := folded(text):
            return hashlib.blake2b(key.encode(), digest_size=8).hexdigest()
    return ""


def _ids(table: Table, column: Names) -> list[str]:
    ids = [text.strip() for text in table.texts(column)]
    first: dict[str, int] = {}
    for row, name in enumerate(ids):
        if not name or first.setdefault(name, row) != row:
            raise KshotError(f"{table.where(row, table.require(column))}: the id {name!r} is not unique; change it")
    return ids


def _with_choices(table: Table, spec: TaskFile, examples: list[Example]) -> Iterator[Example]:
    """Choices come from one column of lists, or from a column each."""
    names = spec.columns["choices"]
    choices = []
    for row, cells in enumerate(zip(*map(table.column, names), strict=True)):
        values = _members(cells[0]) if len(names) == 1 else list(cells)
        while values and is_blank(values[-1]):
            values.pop()
        options = tuple(table.text(value, row, names[0]).strip() for value in values)
        if not (2 <= len(options) <= MAX_LABELS and all(options)):
            advice = "give a list in one column, or name a column for each"
            raise KshotError(
                f"{table.where(row, names[0])}: expected 2 to {MAX_LABELS:,} choices, none blank; {advice}"
            )
        choices.append(options)
    labels = choice_indices(table, spec.columns["label"], choices)
    for example, options, label in zip(examples, choices, labels, strict=True):
        yield replace(example, choices=options, label=label)


def _with_answers(table: Table, spec: TaskFile, examples: list[Example]) -> Iterator[Example]:
    name = table.require(spec.columns["answers"])
    for row, (example, cell) in enumerate(zip(examples, table.column(name), strict=True)):
        blank = [field for field in spec.inputs if is_blank(example.fields[field])]
        if len(blank) == 1:
            raise KshotError(f"{table.where(row, table.require(spec.columns[blank[0]]))}: it is empty; fill it in")
        given = [(table.text(text, row, name).strip(), start) for text, start in _answers(cell, table.where(row, name))]
        context = example.fields["context"]
        spans = [(text, _start(context, text, start)) for text, start in given if text]
        yield replace(example, answers=tuple(text for text, _ in spans), answer_starts=tuple(at for _, at in spans))


def _answers(cell: Any, where: str) -> list[tuple[Any, Any]]:
    """(text, offset) pairs from text, a list of texts, SQuAD's list of objects, or the Hub's object of lists."""
    pairs: list[tuple[Any, Any]] = []
    for answer in cell if isinstance(cell, list) else [cell]:
        if not isinstance(answer, dict):
            pairs.append((answer, None))
        elif "text" not in answer:
            raise KshotError(f'{where}: an answer object needs the key "text"')
        else:
            starts = iter(_members(answer.get("answer_start")))
            pairs += [(text, next(starts, None)) for text in _members(answer["text"])]
    return pairs


def _start(context: str, answer: str, given: Any) -> int:
    """The given offset if the answer is there, or else the answer's first occurrence."""
    offset = re.fullmatch(r"(\d{1,9})(\.0*)?", str(given))  # tables also hold it as 94.0 or "94"
    if offset and context.startswith(answer, int(offset[1])):
        return int(offset[1])
    return context.find(answer)


def _members(cell: Any) -> list[Any]:
    cell = cell.get("text", cell) if isinstance(cell, dict) else cell
    return list(cell) if isinstance(cell, list) else [cell]


def _with_last_word(table: Table, spec: TaskFile, examples: list[Example]) -> Iterator[Example]:
    """The last word is what follows the last space, as in lm-evaluation-harness."""
    for row, example in enumerate(examples):
        context, _, word = example.fields["text"].rstrip().rpartition(" ")
        if word and is_blank(context):
            raise KshotError(
                f"{table.where(row, table.require(spec.columns['text']))}: one word is no passage; extend it"
            )
        yield replace(example.with_fields(text=context), answers=(word,))
