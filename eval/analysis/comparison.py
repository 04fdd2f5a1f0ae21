"""Paired comparison of systems, within a run or between two."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kshot.errors import KshotError
from kshot.eval.analysis import significance
from kshot.eval.analysis.metrics import baseline_scores, example_scores
from kshot.eval.analysis.recommendation import contenders, main_families, recommend
from kshot.eval.analysis.rows import LABELLED, aligned, group_codes, label_logprobs
from kshot.eval.analysis.significance import ALPHA, Difference, Resampled
from kshot.eval.analysis.systems import Dataset, System, on_shared_templates, results
from kshot.eval.store import Run

UNCLEAR = "no clear difference"
NULLABLE = dict.fromkeys(("t", "t_p", "cohen_d", "mcnemar_p"), "Float64") | {"only_a": "Int64", "only_b": "Int64"}


@dataclass(frozen=True)
class Side:
    """A system's results on the examples under comparison."""

    system: System
    seeds: tuple[int | None, ...]
    scores: Resampled
    rows: pd.DataFrame  # of its lead cell


class Panel:
    """Systems on the same examples, resampled together. `examples` has a row for each, as any cell stores it."""

    def __init__(self, members: Sequence[tuple[Run, System]], examples: pd.DataFrame) -> None:
        self.dataset, self.examples = members[0][1].dataset, examples
        kind, groups = self.dataset.kind, group_codes(examples)
        sizes = examples["words"].to_numpy(float) if kind == "perplexity" else np.ones(len(examples))
        scores = [self._seed_scores(run, system) for run, system in members]
        *resampled, self._baseline = significance.resample(
            [*scores, baseline_scores(kind, examples)[None]], groups, sizes
        )
        self.groups = int(groups.max()) + 1
        self.sides = {
            system: Side(system, tuple(system.by_seed()), draws, aligned(run.rows(system.lead), examples["id"]))
            for (run, system), draws in zip(members, resampled, strict=True)
        }

    def over_baseline(self, system: System) -> Difference:
        return significance.difference(self.sides[system].scores, self._baseline, same_seeds=False)

    def compare(self, pairs: Sequence[tuple[System, System]]) -> list[dict[str, Any]]:
        """Every test of a - b for each pair. Holm's correction spans these pairs."""
        rows = [self._tests(self.sides[a], self.sides[b]) for a, b in pairs]
        for row, p in zip(rows, significance.holm([row["p"] for row in rows]), strict=True):
            clear = p < ALPHA and not row["low"] <= 0 <= row["high"]
            row |= {"p_holm": p, "verdict": f"{'a' if row['difference'] > 0 else 'b'} is better" if clear else UNCLEAR}
        return rows

    def _seed_scores(self, run: Run, system: System) -> np.ndarray:
        """[seed, row], as a mean over templates."""
        kind, ids = self.dataset.kind, self.examples["id"]
        columns = ["id", "correct", "f1", "logprob"]
        return np.array(
            [
                np.mean([example_scores(kind, aligned(run.rows(cell, columns), ids)) for cell in cells], axis=0)
                for cells in system.by_seed().values()
            ]
        )

    def _tests(self, a: Side, b: Side) -> dict[str, Any]:
        kind = self.dataset.kind
        interval = significance.difference(a.scores, b.scores, a.seeds == b.seeds)
        seeds = significance.seed_test(_seed_differences(a, b))
        only_a = only_b = mcnemar_p = None
        if "correct" in a.rows:
            only_a, only_b, mcnemar_p = significance.mcnemar(*(side.rows["correct"].to_numpy(bool) for side in (a, b)))
        quantity, *values = agreement_values(kind, a.rows, b.rows)
        agreement = significance.bland_altman(*values)
        return {
            "task": self.dataset.task,
            "split": self.dataset.split,
            "metric": "log_probability_per_word" if kind == "perplexity" else self.dataset.metric,
            "n": len(self.examples),
            "groups": self.groups,
            "a": a.system.label,
            "b": b.system.label,
            "score_a": a.scores.mean,
            "score_b": b.scores.mean,
            "difference": interval.value,
            "low": interval.low,
            "high": interval.high,
            "p": interval.p,
            "t": seeds.t,
            "t_p": seeds.p,
            "cohen_d": seeds.cohen_d,
            "only_a": only_a,
            "only_b": only_b,
            "mcnemar_p": mcnemar_p,
            "agreement_on": quantity,
            "bias": agreement.bias,
            "agreement_low": agreement.low,
            "agreement_high": agreement.high,
            "note": seeds.note,
        }


def agreement_values(kind: str, a: pd.DataFrame, b: pd.DataFrame) -> tuple[str, np.ndarray, np.ndarray]:
    """What a Bland-Altman analysis compares on each example: its name, and its values in two cells' aligned rows."""
    if kind == "perplexity":
        first, second = ((rows["logprob"] / rows["words"].clip(lower=1)).to_numpy() for rows in (a, b))
        return "log-probability per word", first, second
    if kind == "last_word":
        return "gold word's probability", np.exp(a["logprob"].to_numpy()), np.exp(b["logprob"].to_numpy())
    if kind in LABELLED and (left := label_logprobs(a)) is not None and (right := label_logprobs(b)) is not None:
        gold = np.arange(len(a)), a["label"].to_numpy(int)
        return "gold label's probability", np.exp(left[gold]), np.exp(right[gold])
    return "answer's F1" if kind == "question" else "correctness", example_scores(kind, a), example_scores(kind, b)


def compare(run_a: Run, run_b: Run) -> pd.DataFrame:
    """Paired tests between two runs, on the examples that both scored; a row for each pair of systems.

    Like is paired with like (the same method and k), and each run's best with the other's. Runs with no method in
    common have all their systems paired. A statistic that is undefined is `pd.NA`, and `note` says why.
    """
    rows, recommendations = [], (recommend(run_a), recommend(run_b))
    for found_a, found_b, examples in _shared(run_a, run_b):
        leaders = contenders(found_a, recommendations[0])[0], contenders(found_b, recommendations[1])[0]
        pairs = _pairs(found_a, found_b, leaders)
        members = {a: run_a for a, _ in pairs} | {b: run_b for _, b in pairs}
        compared = Panel([(run, system) for system, run in members.items()], examples).compare(pairs)
        sizes = found_a[0].dataset.n, found_b[0].dataset.n
        shared = f"on the examples shared by {sizes[0]:,} and {sizes[1]:,}" if max(sizes) > len(examples) else ""
        rows += [row | {"note": "; ".join(filter(None, (shared, row["note"])))} for row in compared]
    if not rows:
        raise KshotError(f"{run_a.path} and {run_b.path} share no examples; compare runs on the same task and data")
    return pd.DataFrame(rows).astype(NULLABLE)


def _shared(run_a: Run, run_b: Run) -> Iterator[tuple[list[System], list[System], pd.DataFrame]]:
    """Each pair of data sets of one split, with the examples whose id, text and gold answer agree."""
    sides = results(run_a, beside=run_b.cells).items(), results(run_b, beside=run_a.cells).items()
    for (one, found_a), (other, found_b) in itertools.product(*sides):
        if _split(one) == _split(other):
            left, right = run_a.rows(found_a[0].lead), run_b.rows(found_b[0].lead)
            known = set(_identities(right))
            examples = left[[example in known for example in _identities(left)]].reset_index(drop=True)
            if len(examples):
                yield found_a, found_b, examples


def _split(dataset: Dataset) -> tuple[object, ...]:
    return dataset.task, dataset.split, dataset.kind, dataset.labels


def _identities(rows: pd.DataFrame) -> Iterator[tuple[object, ...]]:
    gold = rows["answers"].map(tuple) if "answers" in rows else rows.get("label", rows["id"])
    return zip(rows["id"], rows["text"], gold, strict=True)


def _pairs(
    found_a: Sequence[System], found_b: Sequence[System], leaders: tuple[System, System]
) -> list[tuple[System, System]]:
    main_a, main_b = ([system for family in main_families(found) for system in family] for found in (found_a, found_b))
    every = list(itertools.product(main_a, main_b))
    alike = [on_shared_templates([a, b]) or [a, b] for a, b in every if (a.method, a.shots) == (b.method, b.shots)]
    pairs = [(a, b) for a, b in alike] or every
    if not any((a.cells, b.cells) == (leaders[0].cells, leaders[1].cells) for a, b in pairs):
        pairs.insert(0, leaders)
    return pairs


def _seed_differences(a: Side, b: Side) -> np.ndarray:
    """a - b on each seed that both ran. A system without a seed has its one score on all of them."""
    left, right = (dict(zip(s.seeds, s.scores.totals.sum(1) / s.scores.size, strict=True)) for s in (a, b))
    if None in left:
        left = dict.fromkeys(right, left[None])
    if None in right:
        right = dict.fromkeys(left, right[None])
    return np.array([left[seed] - right[seed] for seed in left if seed in right])
