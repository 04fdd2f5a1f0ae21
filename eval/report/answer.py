"""The sentences that open the report: which method is best, how sure that is, how well calibrated, at what cost."""

import math

from kshot.eval.analysis.comparison import UNCLEAR
from kshot.eval.analysis.cost import Cost, break_even
from kshot.eval.analysis.systems import System
from kshot.eval.report import formats as fmt
from kshot.eval.report.findings import Findings, is_prompted, is_trained

BASELINES = {"question": "always abstaining", "last_word": "never guessing", "choice": "the commonest position"}
SELECTIONS = {
    "recommended": "Its template ({template}), k and correction were chosen on held-out rows.",
    "oracle": "Its k and correction were picked on the rows that score it, so that figure is optimistic.",
}


def answer(found: Findings) -> list[str]:
    """The first sentence is the verdict."""
    leader = found.leader
    sentences = [
        _verdict(found),
        SELECTIONS.get(leader.selection, "").format(template=leader.lead["template"]),
        *(_margin(found, rival) for rival in _rivals(found)),
        _calibration(found),
        _cost(leader),
        _payback(found),
        _collapse(found),
    ]
    return [sentence for sentence in sentences if sentence]


def baseline_name(kind: str) -> str:
    return BASELINES.get(kind, "the majority label")


def _score(system: System) -> str:
    dataset = system.dataset
    if (estimate := system.estimate(dataset.metric)) is None:
        return f"a {fmt.metric_name(dataset)} too large to state"
    factor = fmt.scale(dataset)
    varies = []
    if estimate.sd is not None:
        varies.append(f"sd {fmt.number(estimate.sd * factor, 1)} over {len(system.by_seed())} seeds")
    elif system.lead["seed"] is not None:
        varies.append("one seed")
    if len(system.templates) > 1:
        varies.append(f"mean of {len(system.templates)} templates")
    value = fmt.number(estimate.mean * factor, 1) + ("%" if factor == 100 else "")
    return f"{value} {fmt.metric_name(dataset)}" + (f" ({'; '.join(varies)})" if varies else "")


def _verdict(found: Findings) -> str:
    leader, rival = found.leader, found.rival
    baseline = f"{baseline_name(found.dataset.kind)} ({fmt.percent(found.baseline)}%)"
    if not found.beats_baseline(leader):
        beat = "clearly beat" if leader.merit > (found.baseline or 0) else "beat"
        return f"No winner: the highest score, {_score(leader)} from {leader.label}, does not {beat} {baseline}."
    ending = f", clearly above {baseline}." if found.baseline else "."
    if len(found.contenders) > 1 and rival and found.comparisons[rival]["verdict"] == UNCLEAR:
        return f"No single winner: {leader.label} scores highest, with {_score(leader)}{ending}"
    verb = "is best, with" if len(found.contenders) > 1 else "reaches"
    return f"{leader.label} {verb} {_score(leader)}{ending}"


def _rivals(found: Findings) -> list[System]:
    """The runner-up, and the best from the other side of the question whether to prompt or to train."""
    if found.rival is None or not found.beats_baseline(found.leader):
        return []
    return list(dict.fromkeys([found.rival, found.counterpart or found.rival]))


def _margin(found: Findings, rival: System) -> str:
    test, factor = found.comparisons[rival], fmt.scale(found.dataset)
    digits, unit = (1, "points") if factor == 100 else (3, "nats a word")
    gap, low, high = (fmt.number(test[key] * factor, digits) for key in ("difference", "low", "high"))
    outcome = UNCLEAR if test["verdict"] == UNCLEAR else f"a clear {'lead' if test['difference'] > 0 else 'loss'}"
    p = fmt.p_value(test["p_holm"])
    return (
        f"Against {rival.label}, at {_score(rival)}, there is {outcome}: {gap} {unit} "
        f"(95% interval {low} to {high}; Holm-adjusted p {p if p.startswith('<') else f'= {p}'})."
    )


def _calibration(found: Findings) -> str:
    if (calibration := found.calibrations.get(found.leader)) is None:
        return ""
    fix = "a logistic map" if calibration.calibrator.temperature is None else "temperature scaling"
    before, after = (fmt.percent(calibration.ece(calibrated)) for calibrated in (False, True))
    opening = f"Its calibration error (ECE) is {before}%, and {after}% after {fix}"
    if not calibration.accepted.any():
        return f"{opening}; these rows assure no threshold of {found.target:.0%} accuracy."
    kept, accuracy = calibration.accepted.mean(), calibration.correct[calibration.accepted].mean()
    return (
        f"{opening}; abstaining to meet {found.target:.0%} accuracy, it answers {fmt.percent(kept)}% of unseen rows "
        f"and gets {fmt.percent(accuracy)}% of those right."
    )


def _collapse(found: Findings) -> str:
    collapsed = [
        f"{system.name} gives “{fmt.clipped(top['label'], 60)}” to {top['share']:.0%} of rows"
        for system in found.featured
        if (top := system.lead.get("collapsed"))
    ]
    return f"On the first template and seed, predictions collapse: {'; '.join(collapsed)}." if collapsed else ""


def _cost(system: System) -> str:
    cost = Cost.of(system)
    if cost.bulk is None:
        return ""
    single = f" and {fmt.duration(cost.single)} alone" if cost.single else ""
    training = f", after {fmt.duration(cost.training)} of training" if cost.training else ""
    return f"It takes {fmt.duration(cost.bulk)} an example in bulk{single}{training}."


def _payback(found: Findings) -> str:
    trained, prompted = (next(filter(test, found.contenders), None) for test in (is_trained, is_prompted))
    if trained is None or prompted is None:
        return ""
    points = zip(break_even(Cost.of(trained), Cost.of(prompted)), ("served singly", "in bulk"), strict=True)
    parts = [
        f"at no volume {way}" if math.isinf(point) else f"past {fmt.count(math.ceil(point), 'prediction')} {way}"
        for point, way in points
        if point is not None
    ]
    return f"Training {trained.name} saves time over {prompted.name} {', and '.join(parts)}." if parts else ""
