"""Expands a study into steps: the cells that one loaded or trained method serves."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kshot.errors import KshotError
from kshot.eval.analysis.systems import grouped
from kshot.eval.cells import CALIBRATION, Cell
from kshot.eval.methods import method_class
from kshot.eval.methods.method import Method
from kshot.eval.studies.experiment import Experiment, TaskSource
from kshot.eval.studies.study import Study
from kshot.eval.tasks.sampling import limit
from kshot.eval.tasks.task import Split, Task


@dataclass(frozen=True)
class Step:
    """Cells that differ only in split and limit."""

    task: Task
    cells: tuple[Cell, ...]

    @property
    def cell(self) -> Cell:
        """What its cells have in common."""
        return _common(self.cells[0])

    @property
    def method(self) -> type[Method]:
        return method_class(self.cell.method)

    @property
    def trains(self) -> bool:
        return self.method.trains(self.cell) and "train" in self.task.splits

    def train(self) -> Split:
        return sample(self.task, "train", self.cell.settings.train_limit)

    def scored(self, cell: Cell) -> Split:
        return sample(self.task, cell.split, cell.settings.limit)


@dataclass(frozen=True)
class Plan:
    study: Study
    steps: tuple[Step, ...]
    """A model's steps are side by side, so that it is loaded once."""


def make_plan(study: Study, data: str | os.PathLike[str] | None) -> Plan:
    """Reads the data and refuses what cannot apply. No model is touched."""
    tasks = _load_tasks(study, data)
    cells: dict[Cell, Task] = {}
    left_out = []
    for experiment in study.experiments:
        task = tasks[experiment.source]
        try:
            cells |= dict.fromkeys((_adapted(experiment, task) if study.any_task else experiment).cells(task), task)
        except KshotError as error:
            if not study.any_task:
                raise
            left_out.append(str(error).partition("; ")[0])  # the cause, without the advice
    if not cells:
        raise KshotError(left_out[0])
    steps = [Step(cells[group[0]], tuple(group)) for group in grouped(cells, _common).values()]
    for step in steps:
        for cell in step.cells:
            step.scored(cell)  # a missing split is refused now
        if step.trains:
            step.train()
    by_model = grouped(steps, lambda step: loaded(step.cell)).values()
    study = replace(study, left_out=(*study.left_out, *_sampled(steps), *dict.fromkeys(left_out)))
    return Plan(study, tuple(step for group in by_model for step in group))


def loaded(cell: Cell) -> tuple[object, ...]:
    """Equal for cells that one loaded model serves."""
    return cell.model, cell.method, cell.settings.precision, cell.settings.layers


@functools.lru_cache(maxsize=32)
def sample(task: Task, split: str, size: int | None) -> Split:
    """A split under a limit."""
    whole = task.split(split)
    return (
        whole if size is None or size >= len(whole.examples) else replace(whole, examples=limit(whole.examples, size))
    )


def _sampled(steps: Sequence[Step]) -> list[str]:
    """Sentences on the rows that limits leave out."""
    scored: list[str] = []
    trained: list[str] = []
    for step in steps:
        task = step.task
        if step.trains and step.train() is not (whole := task.split("train")):
            trained.append(
                f"{len(step.train().examples):,} of {len(whole.examples):,} ({task.name}, {step.cell.method})"
            )
        for cell in step.cells:
            if cell.split != CALIBRATION and step.scored(cell) is not (whole := task.split(cell.split)):
                scored.append(
                    f"{len(step.scored(cell).examples):,} of {len(whole.examples):,} ({task.name} {cell.split})"
                )
    samples = {"Evaluation": scored, "Training": trained}
    return [
        f"{name} rows outside samples of {', '.join(dict.fromkeys(sizes))}." for name, sizes in samples.items() if sizes
    ]


def _load_tasks(study: Study, data: str | os.PathLike[str] | None) -> dict[TaskSource, Task]:
    tasks = {source: source.load(data) for source in dict.fromkeys(one.source for one in study.experiments)}
    for name, sources in grouped(tasks, lambda source: tasks[source].name).items():
        if len(sources) > 1:
            raise KshotError(f"two tasks of this study are named {name}; give each a task file with its own name")
    return tasks


def _adapted(experiment: Experiment, task: Task) -> Experiment:
    """Without held-out cells, if the task has no rows to hold out."""
    splits = [name for name in experiment.options.get("split", ()) if name != CALIBRATION or name in task.splits]
    return experiment.overridden({"split": tuple(splits)}) if splits else experiment


def _common(cell: Cell) -> Cell:
    return replace(cell, split="", settings=replace(cell.settings, limit=None))
