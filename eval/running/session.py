"""One command's work on a run folder, from a study to its finished cells."""

import logging
import os
import sys
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from kshot.errors import KshotError
from kshot.eval.analysis.systems import grouped
from kshot.eval.cells import CALIBRATION, Cell, CellsFailed
from kshot.eval.frozen import store_splits
from kshot.eval.methods.method import Runtime
from kshot.eval.running.ranks import join
from kshot.eval.running.runner import Runner
from kshot.eval.store import Record, Run
from kshot.eval.studies.estimate import estimate
from kshot.eval.studies.outline import outline, rendered_templates
from kshot.eval.studies.plan import Plan, make_plan
from kshot.eval.studies.study import Study

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """Where and how to run. Only `device` has a part in any result."""

    out: str | os.PathLike[str] | None = None
    data: str | os.PathLike[str] | None = None
    device: str = "auto"
    trust_remote_code: bool = False
    latency_calls: int | None = None
    dry_run: bool = False
    quiet: bool = False

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Session":
        """Removes its own keys from `options`."""
        given = {field.name: options.pop(field.name, None) for field in fields(cls)}
        session = cls(**{name: value for name, value in given.items() if value is not None})
        if session.latency_calls is not None and session.latency_calls < 0:
            raise KshotError(f"--latency-calls is {session.latency_calls}; give 0 or more")
        return session

    def carry_out(self, study: Study, whole: bool = False) -> pd.DataFrame:
        """A row for each cell. A `whole` study prints its plan first, and ends with a report."""
        ranks, device = join(self.device)
        plan = make_plan(study, self.data)
        speaks = ranks.leads and not self.quiet
        if self.dry_run:
            seconds = {step: estimate(step, step.cells, device) / ranks.size for step in plan.steps}
            if speaks:
                print(outline(plan, seconds), rendered_templates(plan), sep="\n\n")
            return pd.DataFrame([cell.record() for step in plan.steps for cell in step.cells])
        run = Run.for_writing(self.out, study.name or plan.steps[0].task.name)
        runner = Runner(plan, run, ranks, Runtime(str(device), self.trust_remote_code), self.latency_calls)
        if whole and speaks:
            seconds = {pending.keyed.step: pending.seconds / ranks.size for pending in runner.pending}
            print(outline(plan, seconds), file=sys.stderr, flush=True)
        cells = runner.execute(show_progress=speaks)
        finished = run.frame(cells)
        if not ranks.leads:  # if it raised, torchrun would end the first rank before the report is written
            return finished
        _warn(cells, runner.failed)
        if whole and cells:
            _conclude(run, plan, runner.failed)
        if runner.failed:
            raise CellsFailed(runner.failed, finished)
        return finished


def _conclude(run: Run, plan: Plan, failed: dict[Cell, str]) -> None:
    from kshot.eval.report.build import build_report  # only a study pays for importing matplotlib

    study = plan.study
    errors = [{"cell": str(cell), "error": error} for cell, error in failed.items()]
    run.note_study({"name": study.name, "shots": dict(study.table_shots), "left_out": study.left_out, "failed": errors})
    if study.any_task:
        store_splits(run, plan.steps[0].task)
    build_report(Run(run.path))


def _warn(cells: list[Record], failed: dict[Cell, str]) -> None:
    collapsed = [cell for cell in cells if cell.get("collapsed") and cell["split"] != CALIBRATION]
    for task, group in grouped(collapsed, lambda cell: cell["task"]).items():
        worst = max((cell["collapsed"] for cell in group), key=lambda collapse: collapse["share"])
        log.warning(
            "%s: predictions collapse onto one label in %d of the cells (%s), at worst giving %r to %.0f%% of rows",
            *(task, len(group), ", ".join(dict.fromkeys(cell["method"] for cell in group))),
            *(worst["label"], 100 * worst["share"]),
        )
    for error, same in list(grouped(failed, failed.__getitem__).items())[1:]:  # the first is raised
        log.warning("%s%s failed: %s", same[0], f" and {len(same) - 1} more" if len(same) > 1 else "", error)
