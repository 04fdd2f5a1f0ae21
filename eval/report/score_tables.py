"""Tables of scores: the paper's two, the other kinds of task, the two-by-two, and the full lists."""

from collections.abc import Iterator, Sequence

from kshot.eval.analysis.metrics import per_class
from kshot.eval.analysis.reliability import BINS
from kshot.eval.analysis.systems import System
from kshot.eval.report import formats as fmt
from kshot.eval.report import paper
from kshot.eval.report.answer import baseline_name
from kshot.eval.report.findings import Findings, is_prompted
from kshot.eval.report.table import Row, Table

COLUMNS = {
    "classification": {
        "accuracy": "Accuracy",
        "macro_f1": "Macro-F1",
        "balanced_accuracy": "Balanced accuracy",
        "label_mass": "Label mass",
        "ece": "ECE",
    },
    "question": {
        "exact": "Exact match",
        "f1": "F1",
        "HasAns_f1": "Has-answer F1",
        "NoAns_exact": "No-answer accuracy",
        "ece": "ECE",
    },
    "choice": {"accuracy": "Accuracy", "ece": "ECE"},
    "last_word": {"accuracy": "Accuracy", "perplexity": "Perplexity"},
    "perplexity": {
        "word_perplexity": "Per word",
        "token_perplexity": "Per token",
        "byte_perplexity": "Per byte",
        "bits_per_byte": "Bits per byte",
    },
}
TITLES = {
    "classification": "Classification",
    "question": "Question answering",
    "choice": "Multiple choice",
    "last_word": "Last-word prediction",
    "perplexity": "Perplexity",
}
NOTE = (
    "Scores are means over templates and seeds; ± is the standard deviation over seeds, and the range is over "
    f"templates. ECE has {BINS} equal-width bins."
)
MARKS = {
    "recommended": "Recommended: template, k and correction were chosen on held-out rows, which are not counted.",
    "oracle template": "Oracle template: the best template, k and correction on these same rows, and so optimistic.",
    "transductive": "Transductive: looks at the scored set and assumes equal classes; never recommended.",
}


def score_tables(study: Sequence[Findings]) -> Iterator[Table]:
    yield _at_a_glance(study)
    for kind, title in TITLES.items():
        of_kind = [found for found in study if found.dataset.kind == kind]
        rows = [row for found in of_kind for row in _score_rows(found)]
        if any(paper.reported(found.dataset, found.dataset.metric) for found in of_kind):
            title += ", beside the paper's figures"
        marks = [text for mark, text in MARKS.items() if any(mark in row["Method"] for row in rows)]
        note = "Lower is better. Per token, only models with one vocabulary compare." if kind == "perplexity" else NOTE
        unit = "" if kind == "perplexity" else " (%)"
        yield Table.of(kind, title + unit, " ".join([note, *marks]), rows)
    yield _two_by_two(study)


def appendix_tables(study: Sequence[Findings]) -> Iterator[Table]:
    note = "In percent, from the mean confusion matrix over templates and seeds."
    yield Table.of("classes", "Each class", note, (row for found in study for row in _class_rows(found)), folded=True)
    rows = (
        {"Data": str(found.dataset), "Method": one.label, "Template": one.lead["template"] or fmt.MISSING}
        | {"Seeds": str(len(one.cells)), "Metric": fmt.metric_name(found.dataset)}
        | {"Score": _metric(one, found.dataset.metric), "ECE": _metric(one, "ece"), "Shots used": _shots(one)}
        for found in study
        for system in found.systems
        for one in system.by_template()
    )
    note = "Every configuration in the run. ± is the standard deviation over seeds."
    yield Table.of("configurations", "Every configuration", note, rows, folded=True)


def _at_a_glance(study: Sequence[Findings]) -> Table:
    """The paper's own layout: its three methods by its five columns."""
    rows: dict[str, dict[str, str]] = {}
    for found in study:
        dataset = found.dataset
        ours = {paper.row_of(system): system for system in found.tabled if not system.selection}
        for metric, name in COLUMNS[dataset.kind].items():
            if (reported := paper.reported(dataset, metric)).keys() & ours.keys():
                column = f"{dataset.task} {dataset.split}, {name} (n = {dataset.n:,})"
                rows.setdefault("Trivial baseline", {})[column] = fmt.percent(found.baseline)
                for row, figure in reported.items():
                    rows.setdefault(f"{row}: ours", {})[column] = (
                        _sized(ours[row], metric) if row in ours else "not run"
                    )
                    rows.setdefault(f"{row}: paper", {})[column] = figure
    note = "Uncorrected, as a mean over templates and seeds; ± is the standard deviation over seeds."
    return Table.of("paper", "Ours and the paper's (%)", note, ({"Method": name} | row for name, row in rows.items()))


def _sized(system: System, metric: str) -> str:
    """The score, with the demonstrations or training rows behind it."""
    rows = system.lead.get("labelled_rows")
    size = f" (k = {system.shots})" if system.shots else f" ({rows:,} rows)" if rows else ""
    return _metric(system, metric) + size


def _score_rows(found: Findings) -> Iterator[Row]:
    dataset = found.dataset
    rows = [_system_row(found, system) for system in found.tabled]
    shared = dict.fromkeys(rows[0], fmt.MISSING) | {"Data": str(dataset)}
    if found.baseline:
        trivial = ("exact", "f1") if dataset.kind == "question" else (dataset.metric,)
        scores = {COLUMNS[dataset.kind][metric]: fmt.percent(found.baseline) for metric in trivial}
        yield shared | {"Method": f"baseline: {baseline_name(dataset.kind)}", "Scored rows": f"{dataset.n:,}"} | scores
    yield from rows
    repeated = {paper.row_of(system) for system in found.tabled}
    for name in paper.reported(dataset, dataset.metric):
        if name not in repeated:
            yield shared | {"Method": f"{name}: not run"} | _paper_columns(found, name)


def _system_row(found: Findings, system: System) -> Row:
    dataset = found.dataset
    reported = _paper_columns(found, None if system.selection else paper.row_of(system))
    row = {"Data": str(dataset), "Method": system.label}
    for metric, column in COLUMNS[dataset.kind].items():
        row[column] = _metric(system, metric)
        if metric in ("accuracy", "exact", "f1"):
            row[_paper_column(metric)] = reported.get(_paper_column(metric), fmt.MISSING)
    return row | {
        "Templates": _templates(system),
        "Shots used": _shots(system),
        "Seeds": str(len(system.by_seed())),
        "Labelled rows": fmt.number(system.lead.get("labelled_rows"), 0),
        "Scored rows": f"{dataset.n:,}",
    }


def _paper_column(metric: str) -> str:
    return {"exact": "Paper's EM", "f1": "Paper's F1"}.get(metric, "Paper")


def _paper_columns(found: Findings, row: str | None) -> dict[str, str]:
    figures = {metric: paper.reported(found.dataset, metric) for metric in COLUMNS[found.dataset.kind]}
    return {_paper_column(metric): rows[row] for metric, rows in figures.items() if row in rows}


def _metric(system: System, metric: str) -> str:
    if "perplexity" in metric or metric == "bits_per_byte":
        return fmt.spread(system.estimate(metric), factor=1, digits=3 if "byte" in metric else 2)
    return fmt.spread(system.estimate(metric))


def _templates(system: System) -> str:
    """The template's name, or the range of the headline metric over several."""
    estimate, factor = system.estimate(system.dataset.metric), fmt.scale(system.dataset)
    if len(system.templates) == 1 or estimate is None:
        return system.lead["template"] or fmt.MISSING
    low, high = (fmt.number(end * factor, 1) for end in (estimate.low, estimate.high))
    return f"{low}–{high} over {len(system.templates)}"


def _shots(system: System) -> str:
    """Shown only where some demonstrations did not fit."""
    used = system.shots_used
    return f"{used:.1f} of {system.shots}" if used < (system.shots or 0) else fmt.MISSING


def _two_by_two(study: Sequence[Findings]) -> Table:
    rows = []
    for found in study:
        corners = {(s.lead.get("architecture"), is_prompted(s)): s for s in reversed(found.contenders)}
        grid = {
            architecture: {
                "Prompted": corners.get((architecture, True)),
                "Fine-tuned": corners.get((architecture, False)),
            }
            for architecture in ("encoder", "decoder")
        }
        if sum(system is not None for pair in grid.values() for system in pair.values()) >= 3:
            rows += [
                {"Data": str(found.dataset), "Architecture": architecture}
                | {way: f"{_metric(s, found.dataset.metric)}: {s.label}" if s else "not run" for way, s in pair.items()}
                | {"Baseline": fmt.percent(found.baseline)}
                for architecture, pair in grid.items()
            ]
    note = "The headline metric in percent. Along a row the training changes; down a column, the architecture."
    return Table.of("two-by-two", "Architecture or training?", note, rows)


def _class_rows(found: Findings) -> Iterator[Row]:
    for system, counts in found.confusions.items():
        for label, row in zip(found.dataset.labels, per_class(counts).to_dict("records"), strict=True):
            yield (
                {"Data": str(found.dataset), "Method": system.label, "Class": label}
                | {"Gold rows": fmt.number(row["gold"], 0), "Predicted": fmt.number(row["predicted"], 0)}
                | {name.capitalize(): fmt.percent(row[name]) for name in ("precision", "recall", "f1")}
            )
