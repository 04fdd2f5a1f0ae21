"""Everything that the report says about one data set, computed once from the stored rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from kshot.eval.analysis.calibration import Calibrator, CrossFit, cross_fit
from kshot.eval.analysis.comparison import Panel
from kshot.eval.analysis.metrics import confusion
from kshot.eval.analysis.recommendation import Recommendation, best, contenders, main_families, recommended
from kshot.eval.analysis.reliability import ece
from kshot.eval.analysis.rows import confidences
from kshot.eval.analysis.selective import Threshold, fit_threshold
from kshot.eval.analysis.sensitivity import Sensitivity, sensitivities
from kshot.eval.analysis.significance import ALPHA
from kshot.eval.analysis.systems import Dataset, System
from kshot.eval.analysis.taxonomy import Errors, find_errors
from kshot.eval.store import Run

FEATURED = 6  # systems drawn for a data set, unless it has so many methods that zero- and few-shot would not fit


@dataclass(frozen=True)
class Calibration:
    """A system's first template; arrays are [seed, row]. `calibrator` and `threshold` are its lead cell's."""

    system: System
    raw: np.ndarray
    correct: np.ndarray
    calibrated: np.ndarray
    accepted: np.ndarray
    calibrator: Calibrator
    threshold: Threshold

    def ece(self, calibrated: bool, equal_mass: bool = False) -> float:
        seeds = zip(self.calibrated if calibrated else self.raw, self.correct, strict=True)
        return fmean(ece(confidence, correct, equal_mass=equal_mass) for confidence, correct in seeds)


@dataclass(frozen=True)
class Findings:
    run: Run
    dataset: Dataset
    systems: Sequence[System]
    recommendations: Sequence[Recommendation]
    target: float  # the accuracy that abstention should meet

    @cached_property
    def contenders(self) -> list[System]:
        return contenders(self.systems, self.recommendations)

    @property
    def leader(self) -> System:
        return self.contenders[0]

    @property
    def baseline(self) -> float | None:
        return self.leader.lead["metrics"].get("baseline")

    @cached_property
    def tabled(self) -> list[System]:
        """The rows of the main tables: each family at the study's k, its recommendation, and its oracle's choice."""
        rows: list[System] = []
        for family in main_families(self.systems):
            rows += self._at_study_shots(family)
            fair = [one for system in family if not system.transductive for one in system.by_template()]
            if choice := recommended(family, self.recommendations):
                rows.append(choice)
            if len(fair) > 1 and all(best(fair).cells != row.cells for row in rows):
                rows.append(replace(best(fair), selection="oracle template"))
        return rows

    @cached_property
    def featured(self) -> list[System]:
        """The systems that are tested and drawn: the contenders, best first, then uncorrected prompting by k."""
        taken = [system.cells for system in self.contenders]
        raw = [s for s in self.tabled if not s.corrected and not s.selection and s.cells not in taken]
        raw.sort(key=lambda system: system.method != "prompt")
        return [*self.contenders, *raw[: max(2, FEATURED - len(taken))]]

    @cached_property
    def panel(self) -> Panel:
        return Panel([(self.run, system) for system in self.featured], self.run.rows(self.leader.lead))

    @cached_property
    def comparisons(self) -> dict[System, dict[str, Any]]:
        """The leader against each other featured system."""
        others = self.featured[1:]
        return dict(zip(others, self.panel.compare([(self.leader, other) for other in others]), strict=True))

    @property
    def rival(self) -> System | None:
        """The second-best method or, with one method, its best other k."""
        others = self.contenders[1:] or self.featured[1:]
        return best(others) if others else None

    @property
    def counterpart(self) -> System | None:
        """The best prompted method if the leader is not one, and otherwise the best that is not."""
        return next((system for system in self.contenders if is_prompted(system) != is_prompted(self.leader)), None)

    def beats_baseline(self, system: System) -> bool:
        if self.baseline is None:
            return True
        margin = self.panel.over_baseline(system)
        return margin.low > 0 and margin.p < ALPHA

    @cached_property
    def calibrations(self) -> dict[System, Calibration]:
        return {system: found for system in self.featured if (found := self._calibration(system))}

    @cached_property
    def confusions(self) -> dict[System, np.ndarray]:
        """Counts [gold, predicted], as a mean over templates and seeds."""
        if self.dataset.kind != "classification":
            return {}
        classes, columns = len(self.dataset.labels), ["label", "prediction"]
        return {
            system: np.mean([confusion(self.run.rows(cell, columns), classes) for cell in system.cells], axis=0)
            for system in self.featured
        }

    @cached_property
    def sensitivities(self) -> list[Sensitivity]:
        return sensitivities(self.run, [system for system in self.systems if not system.corrected])

    @cached_property
    def errors(self) -> list[Errors]:
        if self.dataset.kind == "perplexity":
            return []
        return [find_errors(self.run, system, self._rewordings(system)) for system in self.featured]

    def _at_study_shots(self, family: list[System]) -> list[System]:
        """Zero-shot and the k that the study fixed beforehand; every k if it fixed none that the family has."""
        shots = self.run.study.get("shots")
        k = shots.get(self.dataset.task) if isinstance(shots, dict) else shots
        if not k or all(system.shots != k for system in family):
            return family
        return [system for system in family if system.shots in (0, k)]

    def _rewordings(self, system: System) -> list[dict[str, Any]]:
        lead = system.lead
        whole = next(other for other in self.systems if any(cell["id"] == lead["id"] for cell in other.cells))
        return [cell for cell in whole.cells if cell["seed"] == lead["seed"] and cell["id"] != lead["id"]]

    def _calibration(self, system: System) -> Calibration | None:
        if system.estimate("ece") is None:
            return None
        kind, columns = self.dataset.kind, ["id", "group", "label", "logprobs", "confidence", "correct"]
        seeds = [self.run.rows(cell, columns) for cell in system.by_template()[0].cells]
        fits: list[CrossFit] = [fit for rows in seeds if (fit := cross_fit(kind, rows, self.target))]
        if not fits:
            return None
        correct = np.array([rows["correct"].to_numpy(bool) for rows in seeds])
        calibrator = Calibrator.fit(kind, seeds[0])
        return Calibration(
            system,
            np.array([confidences(rows) for rows in seeds]),
            correct,
            np.array([fit.confidence for fit in fits]),
            np.array([fit.accepted for fit in fits]),
            calibrator,
            fit_threshold(calibrator.confidence(seeds[0]), correct[0], self.target),
        )


def is_prompted(system: System) -> bool:
    return system.shots is not None


def is_trained(system: System) -> bool:
    return bool(system.lead.get("training"))
