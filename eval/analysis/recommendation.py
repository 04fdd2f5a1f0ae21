"""Choosing template, k and label correction on held-out rows, and the systems that then stand for each method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kshot.eval.analysis.systems import SWEEPS, System, family_key, grouped, system_key, systems, with_names
from kshot.eval.cells import CALIBRATION
from kshot.eval.store import Record, Run


@dataclass(frozen=True)
class Recommendation:
    cell: Record
    """The calibration cell to deploy: of the chosen configuration's seeds, the best on the held-out rows."""
    held_out: float | None
    """The configuration's headline metric on the held-out rows, as a mean over seeds."""
    candidates: int
    cells: tuple[Record, ...]
    """The same configuration's cells on the evaluation splits."""


def recommend(run: Run) -> list[Recommendation]:
    """One recommendation for each task, model and method that has held-out cells, the best there first.

    A transductive correction is never chosen. A tie goes to the fewer shots, then to the earlier template.
    """
    cells = with_names(run.cells)
    held_out = [s for s in systems([cell for cell in cells if cell["split"] == CALIBRATION]) if not s.transductive]
    scored = grouped((cell for cell in cells if cell["split"] != CALIBRATION), _configuration)
    chosen = []
    for family in grouped(held_out, lambda system: family_key(system.lead)).values():
        largest = max((system.dataset for system in family), key=lambda dataset: dataset.n)
        candidates = [one for system in family if system.dataset == largest for one in system.by_template()]
        chosen.append((best(candidates), len(candidates)))
    return [
        Recommendation(
            best([System((cell,)) for cell in choice.cells]).lead,
            choice.score,
            candidates,
            tuple(scored.get(_configuration(choice.lead), ())),
        )
        for choice, candidates in sorted(chosen, key=lambda pair: -pair[0].merit)
    ]


def best(candidates: Sequence[System]) -> System:
    return max(candidates, key=lambda system: (system.merit, -(system.shots or 0)))


def main_families(found: Sequence[System]) -> list[list[System]]:
    """One data set's systems by family, without those that only sweep a family's depth, order or persona."""
    kin = grouped(found, lambda system: family_key(system.lead, without=SWEEPS)).values()
    return [min(grouped(group, lambda system: family_key(system.lead)).values(), key=_departure) for group in kin]


def contenders(found: Sequence[System], recommendations: Sequence[Recommendation]) -> list[System]:
    """The system that stands for each family on one data set, the best first.

    That is its recommendation, or else its best mean over templates, marked as an oracle's choice if there was one.
    """
    chosen = []
    for family in main_families(found):
        fair = [system for system in family if not system.transductive] or family
        selection = "oracle" if len(fair) > 1 else ""
        chosen.append(recommended(family, recommendations) or replace(best(fair), selection=selection))
    return sorted(chosen, key=lambda system: -system.merit)


def recommended(family: Sequence[System], recommendations: Sequence[Recommendation]) -> System | None:
    """The family's recommended configuration, if there was a choice to make and it was scored on this data set."""
    picked = {cell["id"] for choice in recommendations if choice.candidates > 1 for cell in choice.cells}
    configurations = (one for system in family for one in system.by_template())
    return next((replace(one, selection="recommended") for one in configurations if one.lead["id"] in picked), None)


def _configuration(cell: Record) -> tuple[object, ...]:
    return system_key(cell), cell["template"]


def _departure(family: Sequence[System]) -> tuple[int, int]:
    """Least for the unswept family; failing that, for the deepest."""
    given = family[0].lead["settings"]
    return sum(given.get(key) is not None for key in SWEEPS), -(given.get("layers") or 0)
