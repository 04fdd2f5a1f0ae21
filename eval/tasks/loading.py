"""The way in: a built-in name, a task file or a plain table becomes a Task."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kshot.errors import KshotError
from kshot.eval.tasks.examples import plain_examples
from kshot.eval.tasks.files import check_file, read_yaml
from kshot.eval.tasks.splits import Splits
from kshot.eval.tasks.table import Names, alternatives, listed
from kshot.eval.tasks.tables import read_table
from kshot.eval.tasks.task import Example, Task
from kshot.eval.tasks.taskfile import TaskFile, parse_task_file
from kshot.eval.tasks.templates import build_templates

if TYPE_CHECKING:
    import pandas as pd

_BUILTIN = Path(__file__).parent / "builtin"


def builtin_tasks() -> list[str]:
    return sorted(path.stem for path in _BUILTIN.glob("*.yaml"))


def load_task(
    source: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    text: str | Sequence[str] | None = None,
    label: str | None = None,
    label_text: Mapping[str, str] | None = None,
) -> Task:
    """A built-in task, a task file, or a table with one or two `text` columns and a `label` column.

    `data` is the folder of data sets; it defaults to KSHOT_DATA, and without either they come from the Hub.
    `label_text` maps labels to the words that stand for them in every template.
    """
    spec = _specification(source, alternatives(text or ()), label)
    if label_text and spec.kind != "classification":
        raise KshotError(f"{spec.name} is a {spec.kind} task and has no labels to give text to; leave it out")
    folder = data or os.environ.get("KSHOT_DATA")
    splits = Splits(spec, Path(folder).expanduser() if folder else None)
    return Task(
        name=spec.name,
        kind=spec.kind,
        inputs=spec.inputs,
        labels=splits.labels,
        templates=build_templates(spec, splits.labels, {str(key): words for key, words in (label_text or {}).items()}),
        splits=splits.names,
        evaluation_splits=spec.evaluate,
        read=splits.read,
        columns=spec.fields,
        nested=spec.nested_phrases,
        description=spec.description,
    )


def read_unlabelled(path: str | os.PathLike[str], columns: Mapping[str, Names]) -> tuple["pd.DataFrame", list[Example]]:
    """A table as it is, and an example for each of its rows. `columns` names each field's column, as `Task.columns`."""
    table = read_table(path, list(columns.values()))
    return table.frame(), plain_examples(table, columns)


def _specification(source: str | os.PathLike[str], text: Sequence[str], label: str | None) -> TaskFile:
    path = _BUILTIN / f"{source}.yaml" if source in builtin_tasks() else Path(source).expanduser()
    if not path.suffix:
        raise KshotError(
            f"unknown task {str(source)!r}; give a task file, a table, or one of {', '.join(builtin_tasks())}"
        )
    check_file(path)
    if path.suffix.lower() in (".yaml", ".yml"):
        if text or label:
            raise KshotError(f"{source} names its own columns; --text and --label are for plain tables")
        return parse_task_file(read_yaml(path), path)
    if len(text) > 2:
        raise KshotError(f"a table takes one or two text columns, not {listed(text)}")
    fields = dict(zip(("text", "text2"), text or ["text"], strict=False))
    return parse_task_file({"files": path.name, "columns": {**fields, "label": label or "label"}}, path)
