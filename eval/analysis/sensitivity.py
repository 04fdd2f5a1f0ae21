"""How much a prompted method's score and answers move with wording, the order of demonstrations and persona."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
import pandas as pd

from kshot.eval.analysis.rows import aligned
from kshot.eval.analysis.systems import System, grouped, settings, system_key
from kshot.eval.store import Record, Run

FACTORS = ("template", "order", "persona")


@dataclass(frozen=True)
class Sensitivity:
    """One factor varied and all else fixed. Scores and shares are means over the seeds."""

    factor: str
    system: System  # its first cell, without the factor
    scores: dict[object, float]  # by the factor's value; None is the default
    changed: float | None  # share of examples that do not get one answer under all values

    @property
    def sd(self) -> float:
        return stdev(self.scores.values())


def sensitivities(run: Run, found: Sequence[System]) -> list[Sensitivity]:
    """Every sweep among one data set's systems."""
    cells = [cell for system in found if system.score is not None for cell in system.cells]
    measured = (_measure(run, factor, sweep) for factor in FACTORS for sweep in _sweeps(cells, factor))
    return [sensitivity for sensitivity in measured if sensitivity]


def changes(run: Run, cells: Sequence[Record]) -> np.ndarray | None:
    """For each row of the first cell, whether another cell answers differently; None if rows hold no answers."""
    first = run.rows(cells[0], ["id", "prediction"])
    if "prediction" not in first:
        return None
    others = (aligned(run.rows(cell, ["id", "prediction"]), first["id"]) for cell in cells[1:])
    answers, changed = _answers(first), np.zeros(len(first), bool)
    for rows in others:
        changed |= (_answers(rows) != answers).to_numpy(bool)
    return changed


def _answers(rows: pd.DataFrame) -> pd.Series:
    answers = rows["prediction"]
    return answers if pd.api.types.is_numeric_dtype(answers) else answers.str.strip().str.lower()


def _level(cell: Record, factor: str) -> object:
    return cell["template"] if factor == "template" else cell["settings"].get(factor)


def _sweeps(cells: Sequence[Record], factor: str) -> list[list[Record]]:
    """Groups of cells that differ in nothing but the factor and the seed."""
    if factor == "template":
        return list(grouped(cells, system_key).values())
    return list(grouped(cells, lambda cell: (system_key(cell, [factor]), cell["template"])).values())


def _measure(run: Run, factor: str, cells: Sequence[Record]) -> Sensitivity | None:
    """Uses the seeds that have the most values of the factor, so that every value is scored on the same seeds."""
    by_seed = grouped(cells, lambda cell: cell["seed"]).values()
    levels = {_level(cell, factor) for cell in max(by_seed, key=len)}
    if len(levels) < 2:
        return None
    seeds = [seed for seed in by_seed if {_level(cell, factor) for cell in seed} == levels]
    system = System((seeds[0][0] | {"settings": settings(seeds[0][0], without=[factor])},))
    by_level = grouped((cell for seed in seeds for cell in seed), lambda cell: _level(cell, factor))
    scores = {level: fmean(c["metrics"][system.dataset.metric] for c in same) for level, same in by_level.items()}
    shares = [changed.mean() for seed in seeds if (changed := changes(run, seed)) is not None]
    return Sensitivity(factor, system, scores, fmean(shares) if shares else None)
