"""Which cells belong together. Only templates and seeds are ever averaged, and only on the same examples."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from kshot.eval.analysis.metrics import headline, higher_is_better
from kshot.eval.cells import CALIBRATION
from kshot.eval.store import Record, Run

SWEEPS = ("layers", "order", "persona")  # settings that a study varies to probe a method, not to make another
RECIPE = ("max_tokens", "max_new_tokens", "epochs", "min_steps", "train_limit", "learning_rate", "batch_size")


@dataclass(frozen=True)
class Dataset:
    """The examples that a cell scored."""

    task: str
    split: str
    kind: str
    n: int
    sample: Hashable  # tells apart two sets of n examples
    labels: tuple[str, ...] = field(compare=False)
    official_size: int | None = field(compare=False)
    limited: bool = field(compare=False)

    @classmethod
    def of(cls, cell: Record) -> "Dataset":
        limited = cell["settings"].get("limit") == cell["n"] != cell.get("official_size")
        identity = cell["task"], cell["split"], cell["kind"], cell["n"], cell.get("data") or limited
        return cls(*identity, tuple(cell.get("labels") or ()), cell.get("official_size"), limited)

    @property
    def metric(self) -> str:
        return headline(self.kind)

    def __str__(self) -> str:
        return f"{self.task} {self.split}" + (f", sample of {self.n:,}" if self.limited else "")


@dataclass(frozen=True)
class Estimate:
    """A mean over templates and seeds; `sd` is over seeds, and `low` to `high` the range over templates."""

    mean: float
    sd: float | None
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class System:
    """Cells on one data set that differ only in template and seed."""

    cells: tuple[Record, ...]
    selection: str = ""  # how it was picked among others: "recommended" (on held-out rows) or "oracle" (on these)

    @property
    def lead(self) -> Record:
        """The first template's first seed: the cell shown where one has to stand for all."""
        return self.cells[0]

    @property
    def dataset(self) -> Dataset:
        return Dataset.of(self.lead)

    @property
    def method(self) -> str:
        return self.lead["method"]

    @property
    def shots(self) -> int | None:
        return self.lead["shots"]

    @property
    def shots_used(self) -> float:
        """The mean number of demonstrations that fitted in a prompt."""
        return fmean(cell.get("mean_shots", cell["shots"]) or 0 for cell in self.cells)

    @property
    def templates(self) -> list[str | None]:
        return list(dict.fromkeys(cell["template"] for cell in self.cells))

    @property
    def corrected(self) -> bool:
        """Whether it is a variant of a method's raw prediction, such as `prompt+contextual`."""
        return "+" in self.method

    @property
    def transductive(self) -> bool:
        """Whether a row's prediction depends on the other scored rows."""
        return bool(self.lead.get("transductive"))

    @property
    def name(self) -> str:
        parts = [method_name(self.lead)]
        if self.shots is not None:
            parts.append(f"{self.shots}-shot")
        return ", ".join([*parts, *named_settings(self.lead)])

    @property
    def label(self) -> str:
        """The name, with what a reader must know before trusting the score."""
        marks = [mark for mark in (self.selection, "transductive" if self.transductive else "") if mark]
        return self.name + (f" ({', '.join(marks)})" if marks else "")

    @property
    def score(self) -> float | None:
        estimate = self.estimate(self.dataset.metric)
        return estimate.mean if estimate else None

    @property
    def merit(self) -> float:
        """The score, signed so that higher is better."""
        if (score := self.score) is None:
            return -float("inf")
        return score if higher_is_better(self.dataset.kind) else -score

    def by_template(self) -> list["System"]:
        return [replace(self, cells=tuple(cells)) for cells in grouped(self.cells, lambda c: c["template"]).values()]

    def by_seed(self) -> dict[int | None, list[Record]]:
        """The cells of each seed that has every template, so that seeds differ in nothing else."""
        seeds = grouped(self.cells, lambda cell: cell["seed"])
        whole = {seed: cells for seed, cells in seeds.items() if len(cells) == len(self.templates)}
        return whole or {None: list(self.cells)}

    def seed_scores(self, metric: str) -> dict[int | None, float]:
        return {seed: fmean(cell["metrics"][metric] for cell in cells) for seed, cells in self.by_seed().items()}

    def estimate(self, metric: str) -> Estimate | None:
        """None if a cell lacks the metric."""
        if any(cell["metrics"].get(metric) is None for cell in self.cells):
            return None
        templates = [fmean(cell["metrics"][metric] for cell in one.cells) for one in self.by_template()]
        seeds = list(self.seed_scores(metric).values())
        return Estimate(fmean(templates), stdev(seeds) if len(seeds) > 1 else None, min(templates), max(templates))


def grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups in order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def method_name(cell: Record) -> str:
    """Model and method, as in "gpt2 prompt+batch". `with_names` decides how a model is written."""
    model = cell.get("model_name") or cell["model"]
    return model if model.endswith(cell["method"]) else f"{model} {cell['method']}"


def with_names(cells: Sequence[Record], beside: Sequence[Record] = ()) -> list[Record]:
    """Add what names each cell shortly, yet apart from the others and from those `beside` them.

    `model_name` is the last part of the model's path, or all of it where two models share that part.
    `unnamed` lists the recipe's settings in which no two cells of its task and method differ.
    """
    every = [*cells, *beside]
    short = grouped({cell["model"] for cell in every}, base_name)
    names = {model: name if len(models) == 1 else model for name, models in short.items() for model in models}
    unnamed = {
        method: [key for key in RECIPE if len({cell["settings"].get(key) for cell in same}) == 1]
        for method, same in grouped(every, _task_and_method).items()
    }
    return [cell | {"model_name": names[cell["model"]], "unnamed": unnamed[_task_and_method(cell)]} for cell in cells]


def named_settings(cell: Record, without: Sequence[str] = ()) -> list[str]:
    return [f"{key}={value}" for key, value in settings(cell, [*cell.get("unnamed", ()), *without]).items()]


def _task_and_method(cell: Record) -> tuple[str, str, str]:
    return cell["task"], cell["model"], cell["method"].partition("+")[0]


def base_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def settings(cell: Record, without: Sequence[str] = ()) -> dict[str, Any]:
    """The settings that make a system. The limit belongs to the data set."""
    given = sorted(cell["settings"].items())
    return {key: value for key, value in given if value is not None and key not in ("limit", *without)}


def system_key(cell: Record, without: Sequence[str] = ()) -> Hashable:
    """Equal for cells of one system, on whatever data; `without` names keys or settings that may differ too."""
    keys = [cell[key] for key in ("task", "model", "method", "shots") if key not in without]
    return json.dumps([keys, settings(cell, without)])


def family_key(cell: Record, without: Sequence[str] = ()) -> Hashable:
    """Equal for the systems among which a recommendation chooses: every k, correction and way to draw shots."""
    free = ("method", "shots", "sampling", *without)
    return _task_and_method(cell), system_key(cell, free)


def systems(cells: Sequence[Record]) -> list[System]:
    """Group cells, keeping the run's order of templates, with seeds in rising order."""
    found = []
    for group in grouped(cells, lambda cell: (Dataset.of(cell), system_key(cell))).values():
        distinct = {(cell["template"], cell["seed"]): cell for cell in group}.values()
        templates = grouped(distinct, lambda cell: cell["template"]).values()
        found.append(System(tuple(c for one in templates for c in sorted(one, key=lambda cell: cell["seed"] or 0))))
    return found


def on_shared_templates(found: Sequence[System]) -> list[System]:
    """The systems, cut to the templates that all of them have; none if they have none in common."""
    shared = set.intersection(*(set(system.templates) for system in found))
    return [replace(s, cells=tuple(c for c in s.cells if c["template"] in shared)) for s in found] if shared else []


def results(run: Run, beside: Sequence[Record] = ()) -> dict[Dataset, list[System]]:
    """The systems on each evaluation data set, a family's side by side in order of k. Held-out cells are left out."""
    found = systems([cell for cell in with_names(run.cells, beside) if cell["split"] != CALIBRATION])
    families = grouped(found, lambda system: family_key(system.lead)).values()
    ordered = [system for family in families for system in sorted(family, key=lambda s: (s.shots or 0, s.method))]
    datasets = grouped(ordered, lambda system: system.dataset)
    return {system.dataset: datasets[system.dataset] for system in found}


def summary(run: Run) -> pd.DataFrame:
    """One row for each system and template: every metric's mean over seeds, and beside it `<metric>_sd`."""
    rows = []
    for system in (one for found in results(run).values() for whole in found for one in whole.by_template()):
        row = {key: system.lead[key] for key in ("task", "split", "model", "method", "template", "shots", "n")}
        row |= system.lead["settings"] | {"seeds": len(system.cells)}
        for metric in system.lead["metrics"]:
            if estimate := system.estimate(metric):
                row |= {metric: estimate.mean, f"{metric}_sd": estimate.sd}
        rows.append(row)
    return pd.DataFrame(rows)
