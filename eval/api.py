"""Every command as one Python call (docs/usage.md). Keywords are the command line's options, with `_` for `-`.

Wherever the command line takes a list with commas, a Python list serves too. A frame of cells has a row for each,
and the run folder in `attrs["run"]`. If some cells fail, the rest are still computed, and then `CellsFailed` is raised.
"""

# Imported on first use, so that a call pays for torch, SciPy or matplotlib only if it needs them.
__lazy_modules__ = [
    "kshot.eval.analysis.comparison",
    "kshot.eval.deploy",
    "kshot.eval.report.build",
    "kshot.eval.running.session",
    "kshot.kernels.backends",
]

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kshot.errors import KshotError
from kshot.eval import export
from kshot.eval.analysis.comparison import compare as compare_runs
from kshot.eval.analysis.systems import summary
from kshot.eval.cells import Cell, CellsFailed, Settings
from kshot.eval.deploy import Deployment, choose
from kshot.eval.external import METHOD, score_file
from kshot.eval.frozen import thaw
from kshot.eval.methods import method_class
from kshot.eval.methods.method import Runtime
from kshot.eval.options import AXES, SEEDS, setting_values
from kshot.eval.report.build import build_report
from kshot.eval.running.session import Session
from kshot.eval.store import Run
from kshot.eval.studies.experiment import Experiment, TaskSource
from kshot.eval.studies.plan import sample
from kshot.eval.studies.study import Study, find_study
from kshot.eval.tasks.loading import read_unlabelled
from kshot.eval.tasks.placeholders import fields_used
from kshot.kernels.backends import choose_device

__all__ = ["CellsFailed", "Run", "compare", "demo", "finetune", "predict", "prompt", "report", "score", "study"]

File = str | os.PathLike[str]
Columns = str | Sequence[str]


def prompt(task: File, *, method: str = "prompt", **options: Any) -> pd.DataFrame:
    """Prompt a decoder, or with `method="mask"` an encoder, on a built-in task, a task file or a table."""
    if not method_class(method).prompted:
        raise KshotError(f"the method {method} is trained, not prompted; use finetune")
    return _experiment(task, method, options)


def finetune(task: File, *, method: str = "finetune", seeds: Any = SEEDS[0], **options: Any) -> pd.DataFrame:
    """Train on a task and score the result. `method` may also be "ngram" or "lstm"."""
    if method_class(method).prompted:
        raise KshotError(f"the method {method} is prompted, not trained; use prompt")
    return _experiment(task, method, options | {"seeds": seeds})


def study(
    target: File | None = None,
    *,
    preset: str | None = None,
    decoder: File | None = None,
    encoder: File | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Carry out a study file, or a preset on its own tasks or on one task or table, and build the report.

    The preset is "paper" on a GPU and "quick" on a CPU. Other options replace the study's wherever they apply.
    """
    session = Session.taken_from(options)
    source = None if target is None else _source(target, options)
    preset = preset or ("paper" if choose_device(session.device).type == "cuda" else "quick")
    models = {role: os.fspath(name) for role, name in {"decoder": decoder, "encoder": encoder}.items() if name}
    if "model" in options:
        raise KshotError("a study has two models; name them with --decoder and --encoder")
    return session.carry_out(find_study(source, preset, models).overridden(options), whole=True)


def demo(**options: Any) -> pd.DataFrame:
    """The whole pipeline on the small data sets that ship in the package. It takes the options of `study`."""
    return study(preset="demo", **options)


def score(
    task: File,
    file: File,
    *,
    no_answer: File | None = None,
    name: str | None = None,
    split: str | None = None,
    seed: int | None = None,
    limit: int | None = None,
    out: File | None = None,
    data: File | None = None,
    text: Columns | None = None,
    label: str | None = None,
) -> pd.DataFrame:
    """Judge predictions made elsewhere: SQuAD's official JSON, or a table of class probabilities or labels."""
    loaded, path = TaskSource.of(task, text, label).load(data), Path(file)
    settings = Settings(limit=setting_values("limit", [limit])[0])
    seed = None if seed is None else AXES["seeds"].values("seed", [seed])[0]
    cell = Cell(
        loaded.name, split or loaded.evaluation_splits[0], name or path.stem, METHOD, None, None, seed, settings
    )
    run, scored = Run.for_writing(out, loaded.name), sample(loaded, cell.split, settings.limit)
    return run.frame(score_file(run, loaded, cell, scored, path, Path(no_answer) if no_answer else None))


def compare(first: File, second: File) -> pd.DataFrame:
    """Paired tests between two runs on the examples that they share: a row for each pair of systems."""
    return compare_runs(Run(first), Run(second))


def report(run: File) -> pd.DataFrame:
    """Write a run's report.html, figures and tables. Returns each system's mean and sd over seeds."""
    opened = Run(run)
    page = build_report(opened)
    table = summary(opened)
    table.attrs["report"] = str(page)
    return table


def predict(
    run: File,
    rows: File,
    *,
    out: File | None = None,
    text: Columns | None = None,
    target_accuracy: float | None = None,
    task: str | None = None,
    method: str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """A table's rows, each with `label`, `confidence` and `abstained` beside it; also written to `out`, if given.

    In fp32, the default here, rounding is too small for a row's company to move its confidence across the threshold.
    """
    opened = Run(run)
    write = export.writer(Path(out)) if out else None
    if out and Path(out).resolve() == Path(rows).resolve():
        raise KshotError(f"{out} is the file to label, and would be overwritten; give another --out")
    setting_values("precision", [precision])
    record = choose(opened, task, method)
    table, examples = read_unlabelled(rows, _text_columns(opened, record, text))
    runtime = Runtime(str(choose_device(device)), trust_remote_code)
    labels = Deployment.of(opened, record, target_accuracy).label(examples, runtime, precision, quiet)
    labelled = export.beside(table, labels)
    if write:
        write(labelled)
    return labelled


def _experiment(task: File, method: str, options: dict[str, Any]) -> pd.DataFrame:
    session = Session.taken_from(options)
    return session.carry_out(Study("", (Experiment.of(_source(task, options), method, options),)))


def _source(task: File, options: dict[str, Any]) -> TaskSource:
    """Removes its own keys from `options`."""
    return TaskSource.of(task, *(options.pop(name, None) for name in ("text", "label", "label_text")))


def _text_columns(run: Run, record: Mapping[str, Any], text: Columns | None) -> dict[str, Columns]:
    """By field, the column to read: the one that the run read, unless `text` names others."""
    task = thaw(run, record["frozen_task"])
    given = [text] if isinstance(text, str) else list(text or ())
    if given and len(given) != len(task.inputs):
        raise KshotError(f"{task.name} reads {', '.join(task.inputs)}; give --text once for each, in that order")
    worded = fields_used(task.template(record["template"]).pattern, task.columns)
    read = {name: column for name, column in task.columns.items() if name in (*task.inputs, *worded)}
    return read | dict(zip(task.inputs, given, strict=False))
