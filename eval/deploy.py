"""Labels new rows with a finished run's method. All that is fitted comes from the run, never from the new file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kshot.engine.files import locate
from kshot.errors import KshotError
from kshot.eval.analysis.calibration import Calibrator
from kshot.eval.analysis.recommendation import best, recommend
from kshot.eval.analysis.selective import Threshold, fit_threshold
from kshot.eval.analysis.systems import System
from kshot.eval.cells import Cell
from kshot.eval.frozen import thaw
from kshot.eval.methods import method_class
from kshot.eval.methods.method import Job, Method, Runtime
from kshot.eval.running.progress import Display
from kshot.eval.store import Record, Run
from kshot.eval.tasks.table import listed
from kshot.eval.tasks.task import Example

log = logging.getLogger(__name__)

KINDS = ("classification", "question")


def choose(run: Run, task: str | None, method: str | None) -> Record:
    """The cell to deploy: the recommended one or, in a run without held-out cells, the best that it has."""
    cells = [cell for cell in run.cells if cell["kind"] in KINDS and cell.get("frozen_task")]
    if not cells:
        raise KshotError(
            f"{run.path} has no method that classifies or answers questions; run study, prompt or finetune"
        )
    tasks = list(dict.fromkeys(cell["task"] for cell in cells))
    if (task or tasks[0]) not in tasks or (task is None and len(tasks) > 1):
        raise KshotError(f"{run.path} has the tasks {listed(tasks)}; name one with --task")
    cells = [cell for cell in cells if cell["task"] == (task or tasks[0])]
    if any(cell["method"] == method and cell["transductive"] for cell in cells):
        raise KshotError(
            f"{method} makes a row's label depend on the other rows, so it is never deployed; name another"
        )
    cells = [cell for cell in cells if not cell["transductive"]]
    named = [cell for cell in cells if method in (None, cell["method"], cell["method"].partition("+")[0])]
    if not named:
        raise KshotError(
            f"{run.path} has no method {method!r}; it has {listed(sorted({cell['method'] for cell in cells}))}"
        )
    recommended = recommend(run.only(named))
    most = max(cell["n"] for cell in named)
    return recommended[0].cell if recommended else best([System((c,)) for c in named if c["n"] == most]).lead


@dataclass(frozen=True)
class Deployment:
    """A cell's method, with a temperature and a threshold fitted on all of the cell's rows."""

    run: Run
    record: Record
    calibrator: Calibrator
    threshold: Threshold | None

    @classmethod
    def of(cls, run: Run, record: Record, target_accuracy: float | None) -> "Deployment":
        rows = run.rows(record)
        calibrator, threshold = Calibrator.fit(record["kind"], rows), None
        log.info("using %s, calibrated on its %d rows", Cell.from_record(record), len(rows))
        if target_accuracy is not None:
            threshold = fit_threshold(calibrator.confidence(rows), rows["correct"].to_numpy(bool), target_accuracy)
            if threshold.value is None:
                raise KshotError(f"{threshold}; lower --target-accuracy, or make the run with more labelled rows")
            log.info("%s", threshold)
        return cls(run, record, calibrator, threshold)

    def label(self, examples: Sequence[Example], runtime: Runtime, precision: str, quiet: bool) -> pd.DataFrame:
        """`label` (or `answer`), `confidence` and `abstained`. A row without text abstains, and has no label."""
        record, classifying = self.record, self.record["kind"] == "classification"
        usable = [index for index, one in enumerate(examples) if any(map(str.strip, one.fields.values()))]
        answers, confidence = np.full(len(examples), "", object), np.full(len(examples), np.nan)
        if usable:
            method = self._method(runtime, precision)
            with Display(1, not quiet) as display:
                method.prepare()
                progress = display.counting(Cell.from_record(record), len(usable))
                rows = method.predict([examples[index] for index in usable], progress).rows[record["method"]]
            answers[usable] = [record["labels"][x] if classifying else x for x in rows["prediction"]]
            confidence[usable] = self.calibrator.confidence(rows)
        accepted = self.threshold.accepts(confidence) if self.threshold else ~np.isnan(confidence)
        name = "label" if classifying else "answer"
        return pd.DataFrame({name: answers, "confidence": confidence, "abstained": ~accepted})

    def _method(self, runtime: Runtime, precision: str) -> Method:
        record, cell = self.record, Cell.from_record(self.record)
        method, model = method_class(cell.method), record["model_folder"] or cell.model
        unchanged = record["checkpoint"] or locate(model).fingerprint() == record["inputs"][f"model:{cell.model}"]
        if not unchanged:
            raise KshotError(
                f"{model} has changed since the run, so its calibration no longer holds; make the run again"
            )
        settings = replace(cell.settings, precision=precision) if "precision" in method.settings else cell.settings
        cell = replace(cell, model=model, method=cell.method.partition("+")[0], settings=settings)
        folder = self.run.file("checkpoints", record["checkpoint"] or record["id"])
        return method(Job(cell, thaw(self.run, record["frozen_task"]), (), folder, runtime))
