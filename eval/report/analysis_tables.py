"""Tables of significance, reliability, sensitivity, cost and errors."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kshot.eval.analysis.cost import Cost, break_even, per_device_hour
from kshot.eval.analysis.reliability import BINS
from kshot.eval.analysis.sensitivity import Sensitivity
from kshot.eval.analysis.significance import RESAMPLES
from kshot.eval.analysis.systems import System
from kshot.eval.analysis.taxonomy import KINDS
from kshot.eval.report import formats as fmt
from kshot.eval.report.findings import Calibration, Findings, is_prompted, is_trained
from kshot.eval.report.table import Row, Table
from kshot.eval.report.verdicts import Verdicts

MEMORY_NAMES = {
    "resident_bytes": "resident",
    "allocated_bytes": "allocated",
    "reserved_bytes": "reserved",
    "nvml_bytes": "NVML",
    "nvml_device_bytes": "NVML, whole card",
}


def comparison_tables(study: Sequence[Findings]) -> Iterator[Table]:
    note = (
        f"A minus B, in points (nats a word for perplexity). The interval comes from {RESAMPLES:,} resamples of seeds "
        "and of example groups, and p is Holm-adjusted within a data set. The t-test and Cohen's d are over seeds; "
        "McNemar's test and Bland-Altman's mean difference, ± its limits, are on each side's first template and seed."
    )
    rows = ({"Data": str(f.dataset)} | _comparison_row(test) for f in study for test in f.comparisons.values())
    yield Table.of("comparisons", "The leader against the others", note, rows)


def _comparison_row(test: Mapping[str, Any]) -> dict[str, str]:
    factor, digits = (100, 1) if test["only_a"] is not None else (1, 3)
    gap, low, high = (fmt.number(test[key] * factor, digits) for key in ("difference", "low", "high"))
    return {
        "A": test["a"],
        "B": test["b"],
        "Difference": gap,
        "95% interval": f"[{low}, {high}]",
        "Holm p": fmt.p_value(test["p_holm"]),
        "Verdict": test["verdict"].replace("a is", "A is").replace("b is", "B is"),
        "t-test p": fmt.p_value(test["t_p"]),
        "Cohen's d": fmt.number(test["cohen_d"], 2),
        "McNemar p": fmt.p_value(test["mcnemar_p"]),
        "Bland-Altman": f"{fmt.number(test['bias'], 2)} ± {fmt.number(test['agreement_high'] - test['bias'], 2)}",
        "Note": test["note"] or fmt.MISSING,
    }


def reliability_tables(study: Sequence[Findings]) -> Iterator[Table]:
    calibrations = [(found, calibration) for found in study for calibration in found.calibrations.values()]
    note = (
        f"On each method's first template, as a mean over seeds. ECE is in percent, with {BINS} bins. Calibrated "
        "figures are cross-fitted: no row is scored by a map that its own group helped to fit."
    )
    yield Table.of("calibration", "Calibration", note, (_calibration_row(*pair) for pair in calibrations))
    note = (
        "The threshold is on calibrated confidence: the lowest whose one-sided 95% bound on accuracy meets the target. "
        "Coverage and accuracy are what such thresholds achieved on rows that did not fit them, in percent."
    )
    yield Table.of("abstention", "Abstention", note, (_abstention_row(*pair) for pair in calibrations))


def sensitivity_tables(study: Sequence[Findings]) -> Iterator[Table]:
    rows = (_sensitivity_row(found, sweep) for found in study for sweep in found.sensitivities)
    note = (
        "Uncorrected prompting, in percent, as a mean over seeds. One thing is varied: the template, the order of the "
        "demonstrations, or a persona line. An answer changes if it is not the same under all the values."
    )
    yield Table.of("sensitivity", "Sensitivity to the prompt", note, rows)


def cost_tables(study: Sequence[Findings]) -> Iterator[Table]:
    note = (
        "Times are for one prediction, without loading the model. Memory is the peak in MB; resident memory is the "
        "whole process's. Score per device-hour is "
        "the headline metric, as a fraction, over the hours that training and scoring the split took."
    )
    rows = (_cost_row(found, system) for found in study for system in found.featured)
    yield Table.of("cost", "Time, memory and energy", note, (row for row in rows if row["In bulk"] != fmt.MISSING))
    note = (
        "Predictions past which training, and then serving, has taken less time than prompting. It says nothing of "
        "quality, nor of the cost of labels. Methods that ran on different hardware are not compared."
    )
    yield Table.of("break-even", "When training pays", note, (row for f in study for row in _break_even_rows(f)))


def error_tables(study: Sequence[Findings], verdicts: Verdicts) -> Iterator[Table]:
    every = [(found, errors) for found in study for errors in found.errors]
    for name, questions in (("label-errors", False), ("answer-errors", True)):
        chosen = [(found, errors) for found, errors in every if (found.dataset.kind == "question") == questions]
        kinds = [kind for kind in KINDS if any(kind in errors.counts for _, errors in chosen)]
        rows = (
            _named(found, errors.system)
            | {"Errors": f"{errors.wrong:,}"}
            | {kind.capitalize(): fmt.number(errors.counts.get(kind), 0) for kind in kinds}
            for found, errors in chosen
        )
        meanings = " ".join(f"{kind.capitalize()}: {KINDS[kind]}." for kind in kinds)
        note = f"Found by rule, on each method's first template and seed; one error can be of several kinds. {meanings}"
        yield Table.of(name, f"Errors in {'answers' if questions else 'labels'}", note, rows)
    links = (
        _named(found, errors.system)
        | {"Cue": link.cue, "Texts with it": f"{link.rows:,}", "Errors with it": fmt.percent(link.with_cue)}
        | {"Errors without": fmt.percent(link.without_cue), "Fisher p": fmt.p_value(link.p)}
        for found, errors in every
        for link in errors.links
    )
    yield Table.of("cues", "Polarity flips, negation and intensifiers", "Error rates are in percent.", links)
    tally = ({"Kind": kind, "Verdict": verdict, "Errors": f"{n:,}"} for (kind, verdict), n in verdicts.tally.items())
    yield Table.of("verdicts", "Verdicts", "As marked in verdicts.csv, on the errors listed here.", tally)


def _named(found: Findings, system: System) -> dict[str, str]:
    return {"Data": str(found.dataset), "Method": system.label}


def _calibration_row(found: Findings, calibration: Calibration) -> Row:
    first, fitted = calibration.system.by_template()[0], calibration.calibrator
    return _named(found, calibration.system) | {
        "Template": first.lead["template"] or fmt.MISSING,
        "ECE": fmt.percent(calibration.ece(calibrated=False)),
        "ECE, equal mass": fmt.percent(calibration.ece(calibrated=False, equal_mass=True)),
        "Brier": fmt.spread(first.estimate("brier"), factor=1, digits=3),
        "NLL": fmt.spread(first.estimate("nll"), factor=1, digits=3),
        "Temperature": fmt.number(fitted.temperature, 2),
        "Logistic slope": fmt.number(fitted.slope if fitted.temperature is None else None, 2),
        "Calibrated ECE": fmt.percent(calibration.ece(calibrated=True)),
        "Calibrated, equal mass": fmt.percent(calibration.ece(calibrated=True, equal_mass=True)),
    }


def _abstention_row(found: Findings, calibration: Calibration) -> Row:
    threshold, accepted = calibration.threshold, calibration.accepted
    unmet = f"not met: at most {fmt.percent(threshold.lower_bound)} assured"
    return _named(found, calibration.system) | {
        "Accuracy on all": fmt.percent(calibration.correct.mean()),
        "Area under the curve": fmt.spread(calibration.system.by_template()[0].estimate("selective_area")),
        "Target": fmt.percent(threshold.target),
        "Threshold": unmet if threshold.value is None else fmt.number(threshold.value),
        "Coverage": fmt.percent(accepted.mean()),
        "Accuracy": fmt.percent(calibration.correct[accepted].mean() if accepted.any() else None),
    }


def _sensitivity_row(found: Findings, sweep: Sensitivity) -> Row:
    factor, scores = fmt.scale(found.dataset), sweep.scores.values()
    return _named(found, sweep.system) | {
        "Varied": sweep.factor + ("" if sweep.factor == "template" else f" ({sweep.system.lead['template']})"),
        "Values": str(len(scores)),
        "Lowest": fmt.number(min(scores) * factor, 1),
        "Highest": fmt.number(max(scores) * factor, 1),
        "sd": fmt.number(sweep.sd * factor, 1),
        "Answers that change": fmt.percent(sweep.changed),
    }


def _cost_row(found: Findings, system: System) -> Row:
    cost = Cost.of(system)
    return _named(found, system) | {
        "In bulk": fmt.duration(cost.bulk),
        "Alone, median": fmt.duration(cost.single),
        "Alone, p95": fmt.duration(cost.single_p95),
        "Memory": _memory(cost.memory),
        "Joules": fmt.rough(cost.joules),
        "Training": fmt.duration(cost.training),
        "Training memory": _memory(cost.training_memory),
        "Training joules": fmt.rough(cost.training_joules),
        "Score per device-hour": fmt.rough(None if found.dataset.kind == "perplexity" else per_device_hour(system)),
        "Device": cost.device or fmt.MISSING,
    }


def _memory(peaks: Mapping[str, float]) -> str:
    return "; ".join(f"{size / 1e6:,.0f} {MEMORY_NAMES[name]}" for name, size in peaks.items()) or fmt.MISSING


def _break_even_rows(found: Findings) -> Iterator[Row]:
    pairs = itertools.product(filter(is_trained, found.contenders), filter(is_prompted, found.contenders))
    for trained, prompted in pairs:
        singly, bulk = (
            "never" if point == math.inf else fmt.number(point and math.ceil(point), 0)
            for point in break_even(Cost.of(trained), Cost.of(prompted))
        )
        names = {"Data": str(found.dataset), "Trained": trained.label, "Prompted": prompted.label}
        yield names | {"Served singly": singly, "In bulk": bulk}
