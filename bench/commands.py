"""Whole commands in new processes, as a user waits for them."""

from __future__ import annotations

import csv
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch

import kshot
from kshot.bench.jobs import scaled
from kshot.bench.report import Columns, Row, spread
from kshot.bench.workloads import Workloads
from kshot.engine.meters import milliseconds

COLUMNS: Columns = {"": ("command", ""), "seconds": ("seconds", ".2f"), "spread": ("spread", ".0%")}
TRAINING_ROWS = 2400
MANY_ROWS = 100_000


def process_seconds(*arguments: str) -> float:
    """A new Python's whole life, with this copy of kshot on its path."""
    path = os.pathsep.join(filter(None, [str(Path(kshot.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    call = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return milliseconds(call, torch.device("cpu")) / 1000


def measure(workloads: Workloads, repeats: int) -> list[Row]:
    """Each round has a folder of its own, so that no command finds its work done."""
    times: dict[str, list[float]] = {}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            for name, arguments in _commands(workloads, Path(folder)).items():
                times.setdefault(name, []).append(process_seconds("-m", "kshot", "eval", *map(str, arguments)))
    return [{"command": name, "seconds": median(t), "spread": spread(t), "runs": t} for name, t in times.items()]


def _commands(workloads: Workloads, folder: Path) -> dict[str, list[object]]:
    """In an order in which each finds the runs that it reads."""
    task, examples = workloads.examples("banking77", TRAINING_ROWS, "train")

    def table(rows: int) -> Path:
        path = folder / f"{rows}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            records = ((each.fields["text"], task.labels[each.label or 0]) for each in cycle(examples))
            csv.writer(file).writerows([("text", "label"), *islice(records, rows)])
        return path

    def prompt(rows: int, out: str) -> list[object]:
        options = "--model", workloads.model, "--shots", 4, "--seeds", 42, "--limit", rows, "--out", folder / out
        return ["prompt", "rte", *options, *(("--data", workloads.data) if workloads.data else ()), *running]

    running = "--device", workloads.device, "--quiet"
    all_rows, many, ngram = scaled(277, workloads.size), scaled(MANY_ROWS, workloads.size), folder / "ngram"
    columns = "--text", "text", "--label", "label"
    return {
        "prompt, 1 row": prompt(1, "one"),
        f"prompt, {all_rows} rows": prompt(all_rows, "all"),
        "prompt again, with nothing left to do": prompt(all_rows, "all"),
        f"finetune, n-grams, {len(examples):,} rows": [
            *("finetune", table(len(examples)), *columns, "--method", "ngram", "--out", ngram, *running)
        ],
        "predict, 1 row": ["predict", ngram, table(1), *running],
        f"predict, {many:,} rows": ["predict", ngram, table(many), *running],
        "compare": ["compare", folder / "all", folder / "all"],
        "report": ["report", folder / "all"],
    }
