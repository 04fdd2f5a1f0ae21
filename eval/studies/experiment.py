"""An experiment: one task and method, with lists of values whose every combination is a cell."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kshot.errors import KshotError
from kshot.eval.cells import Cell, Settings
from kshot.eval.methods import method_class
from kshot.eval.options import AXES, SEEDS, SETTINGS, flag, setting_values
from kshot.eval.tasks.loading import load_task
from kshot.eval.tasks.sampling import check_shots
from kshot.eval.tasks.task import Task

EVALUATION = "evaluation"  # stands for all of a task's evaluation splits
MAX_CELLS = 100_000
FEW_SHOT_SETTINGS = ("sampling", "order")


@dataclass(frozen=True)
class TaskSource:
    """The arguments of `load_task`, as a key, so that experiments on one task share its data."""

    source: str
    text: tuple[str, ...] = ()
    label: str | None = None
    label_text: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, source: Any, text: Any = None, label: Any = None, label_text: Any = None) -> "TaskSource":
        columns = (text,) if isinstance(text, str) else tuple(text or ())
        return cls(os.fspath(source), columns, label, tuple(dict(label_text or {}).items()))

    def load(self, data: str | os.PathLike[str] | None) -> Task:
        return load_task(self.source, data, self.text, self.label, dict(self.label_text))


@dataclass(frozen=True)
class Experiment:
    source: TaskSource
    method: str
    options: Mapping[str, tuple[Any, ...]]
    """The values of each name in `AXES` or `SETTINGS` that was given."""

    @classmethod
    def of(cls, source: TaskSource, method: str, options: Mapping[str, Any]) -> "Experiment":
        """Refuses an option that the method does not read. None stands for an option not given."""
        experiment = cls(source, method, parse_options(options))
        if "+" in method:
            raise KshotError(f"{method} comes with {method.partition('+')[0]}; ask for that method")
        for name, values in experiment.options.items():
            if not experiment.reads(name) and values != (None,):
                raise KshotError(f"{flag(name)} does not apply to the method {method}; leave it out")
        return experiment

    def reads(self, option: str) -> bool:
        method = method_class(self.method)
        if option in AXES:
            return {"model": method.pretrained, "template": method.prompted, "shots": method.prompted}.get(option, True)
        return option == "limit" or option in method.settings

    def overridden(self, options: Mapping[str, tuple[Any, ...]]) -> "Experiment":
        """With those of these options that it reads."""
        return replace(self, options={**self.options, **{name: x for name, x in options.items() if self.reads(name)}})

    def cells(self, task: Task) -> list[Cell]:
        """Its distinct cells. Whatever cannot apply is refused here, before any model loads."""
        method = method_class(self.method)
        if task.kind not in method.kinds:
            raise KshotError(f"the method {self.method} does not apply to {task.name}, a {task.kind} task")
        cells = list(dict.fromkeys(map(self._without_idle_values, self._combinations(task))))
        for name in FEW_SHOT_SETTINGS:
            if any(self.options.get(name, ())) and not any(cell.shots for cell in cells):
                raise KshotError(f"{flag(name)} needs demonstrations; give --shots, or leave it out")
        for cell in cells:
            check_shots(task, cell.shots or 0)
            # A language model can instead be counted on the other documents of the scored split.
            if method.trains(cell) and "train" not in task.splits and task.kind != "perplexity":
                raise KshotError(f"{task.name} has no training rows, which {self.method} needs; add them to the task")
            if method.trains(cell) and cell.split == "train":
                raise KshotError(f"{self.method} learns from the split train and cannot be scored on it; name another")
            method.check(cell, task)
        return cells

    def _combinations(self, task: Task) -> Iterator[Cell]:
        method, given = method_class(self.method), self.options
        names = given.get("template", (None,))
        templates = list(task.templates) if "all" in names else [task.template(name).name for name in names]
        wanted = given.get("split", (EVALUATION,))
        splits = [split for name in wanted for split in (task.evaluation_splits if name == EVALUATION else [name])]
        swept = [name for name in given if name in SETTINGS]
        axes: list[Any] = [
            given.get("model", (method.default_model,)),
            templates if method.prompted else [None],
            given.get("shots", (0,)) if method.prompted else [None],
            given.get("seeds", SEEDS),
            splits,
            *(given[name] for name in swept),
        ]
        if (count := math.prod(map(len, axes))) > MAX_CELLS:
            raise KshotError(f"an experiment of {count:,} cells is past the limit of {MAX_CELLS:,}; sweep fewer values")
        for model, template, shots, seed, split, *values in itertools.product(*axes):
            settings = Settings(**dict(zip(swept, values, strict=True)))
            yield Cell(task.name, split, model, self.method, template, shots, seed, settings)

    def _without_idle_values(self, cell: Cell) -> Cell:
        """Blank what cannot change the result, so that such cells are computed once."""
        if not cell.shots:
            cell = replace(cell, settings=replace(cell.settings, **dict.fromkeys(FEW_SHOT_SETTINGS)))
        return cell if method_class(self.method).seeded(cell) else replace(cell, seed=None)


def parse_options(options: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Each given option's values."""
    for name in options:
        if name not in AXES and name not in SETTINGS:
            raise KshotError(f"unknown option {name!r}; use {', '.join([*AXES, *SETTINGS])}")
    return {
        name: AXES[name].values(name, given) if name in AXES else setting_values(name, given)
        for name, given in options.items()
        if given is not None
    }
