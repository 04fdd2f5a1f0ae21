"""A task as a run used it, kept in the run folder, so that labelling new rows needs none of the original files."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import pandas as pd

from kshot.atomic import replacing
from kshot.errors import KshotError
from kshot.eval.cells import content_key
from kshot.eval.report.spreadsheet import write_csv
from kshot.eval.store import Run
from kshot.eval.tasks.sampling import demonstration_pool
from kshot.eval.tasks.task import Example, Split, Task, Template


def freeze(run: Run, task: Task, with_demonstrations: bool) -> str:
    """Store the task's definition, and if asked the rows that demonstrations come from. Returns their key."""
    pool = _pool(task) if with_demonstrations else None
    definition = {
        "name": task.name,
        "kind": task.kind,
        "inputs": task.inputs,
        "labels": task.labels,
        "columns": dict(task.columns),
        "templates": [asdict(template) for template in task.templates.values()],
        "demonstrations": pool and pool.digest,
    }
    key = content_key(definition)
    if pool and not run.file("tasks", key, ".parquet").exists():
        run.write_table("tasks", key, _frame(pool.examples))
    if not (file := run.file("tasks", key, ".json")).exists():
        with replacing(file) as partial:
            partial.write_text(json.dumps(definition), encoding="utf-8")
    return key


def thaw(run: Run, key: str) -> Task:
    """The frozen task. Its only split is "train": the rows that demonstrations come from."""
    file = run.file("tasks", key, ".json")

    @functools.cache
    def read(name: str) -> Split:
        records = run.table("tasks", key).to_dict("records")
        return Split(name, tuple(Example(**_tuples(json.loads(record["example"]))) for record in records))

    try:
        stored = _tuples(json.loads(file.read_text(encoding="utf-8")))
        templates = {template["name"]: Template(**_tuples(template)) for template in stored["templates"]}
        identity = stored["name"], stored["kind"], stored["inputs"], stored["labels"]
        return Task(*identity, templates, ("train",), (), read, _tuples(stored["columns"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise KshotError(f"{file} is missing or damaged; restore it, or make the run again in a new folder") from error


def store_splits(run: Run, task: Task) -> None:
    """Write which rows are for training, calibration and testing, as a table that a person can open."""
    splits = [task.split(name) for name in task.splits if name in ("train", "calibration", *task.evaluation_splits)]
    file = run.file("splits", content_key([split.digest for split in splits]), ".csv")
    if not file.exists():
        rows = [
            {"split": split.name, "id": example.id, **example.fields}
            | ({"label": task.labels[example.label]} if task.labels and example.label is not None else {})
            for split in splits
            for example in split.examples
        ]
        file.parent.mkdir(parents=True, exist_ok=True)
        write_csv(pd.DataFrame(rows), file)


@functools.lru_cache(maxsize=4)
def _pool(task: Task) -> Split:
    return Split("train", tuple(demonstration_pool(task)))


def _frame(examples: Sequence[Example]) -> pd.DataFrame:
    names = [field.name for field in fields(Example)]
    return pd.DataFrame({"example": [json.dumps({name: getattr(one, name) for name in names}) for one in examples]})


def _tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
