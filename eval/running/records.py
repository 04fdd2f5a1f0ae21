"""A cell's record in results.json."""

import functools
import platform
import sys
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from kshot import __version__
from kshot.eval.analysis.metrics import cell_metrics
from kshot.eval.cells import Cell, content_key
from kshot.eval.methods.corrections import TRANSDUCTIVE
from kshot.eval.running.keys import split_input
from kshot.eval.store import Record, Run
from kshot.eval.tasks.task import Split, Task

LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "pandas", "scikit-learn")
FEWEST_FOR_COLLAPSE = 20  # rows


def store_rows(
    run: Run, key: str, cell: Cell, task: Task, scored: Split, rows: dict[str, pd.DataFrame]
) -> list[Record]:
    """Write the rows of each variant of one pass, and return the part of their records that follows from them."""
    records = []
    for method, frame in rows.items():
        record: Record = replace(cell, method=method).record() | {
            "id": content_key(key, method),
            "pass": key,
            "kind": task.kind,
            "labels": list(task.labels),
            "n": len(frame),
            "metrics": cell_metrics(task.kind, frame, task.labels),
            "data": scored.digest,
            "inputs": split_input(task, task.split(cell.split)),
            "official_size": scored.official_size,
            "skipped": scored.skipped,
            "transductive": method.endswith(TRANSDUCTIVE),
            "mean_shots": None if cell.shots is None else float(frame["shots"].mean()),
            "collapsed": _collapsed(frame, task.labels) if task.kind == "classification" else None,
        }
        run.write_table("cells", record["id"], frame)
        records.append(record)
    return records


@functools.cache
def environment() -> dict[str, Any]:
    versions = {"kshot": __version__, "python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    return {"versions": versions, "platform": f"{sys.platform} {platform.machine()}"}


def _collapsed(rows: pd.DataFrame, labels: tuple[str, ...]) -> Record | None:
    """The label that takes nearly all predictions, or ten times its share of them, if there is one."""
    predicted = np.bincount(rows["prediction"]) / len(rows)
    top = int(predicted.argmax())
    share, gold = float(predicted[top]), float((rows["label"] == top).mean())
    collapsed = share >= max(0.85, gold + 0.2) or share >= max(0.25, 10 * gold)
    return {"label": labels[top], "share": share} if collapsed and len(rows) >= FEWEST_FOR_COLLAPSE else None
