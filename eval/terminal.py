"""Results as plain text."""

from collections.abc import Sequence

import pandas as pd

from kshot.eval.analysis.recommendation import contenders, recommend
from kshot.eval.analysis.systems import Dataset, System, grouped, method_name, results, settings, systems, with_names
from kshot.eval.cells import CALIBRATION
from kshot.eval.store import Run

METRICS = {
    "classification": ("accuracy", "recall", "macro_f1", "ece"),
    "choice": ("accuracy", "ece"),
    "question": ("exact", "f1", "HasAns_exact", "HasAns_f1", "NoAns_exact", "ece"),
    "last_word": ("accuracy", "perplexity"),
    "perplexity": ("token_perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"),
}
BASELINES = {"classification": "the majority label", "choice": "one position", "question": "always abstaining"}


def cell_tables(run: Run) -> str:
    """A table for each data set, with a line for each method, template and k."""
    found = [one for system in systems(with_names(run.cells)) for one in system.by_template()]
    return _tables(grouped(found, lambda system: system.dataset))


def study_tables(run: Run) -> str:
    """A table for each data set, with a line for each method: its recommended configuration."""
    recommendations = recommend(run)
    return _tables({dataset: contenders(found, recommendations) for dataset, found in results(run).items()})


def comparison_text(pairs: pd.DataFrame) -> str:
    """A few lines for each compared pair."""

    def number(value: object, form: str = ".3g") -> str:
        return "undefined" if pd.isna(value) else format(value, form)

    blocks = []
    for row in pairs.itertuples():
        scale = 1 if row.metric == "log_probability_per_word" else 100
        lines = [
            f"{row.task} {row.split}, {row.metric} on {row.n:,} examples: {row.verdict}",
            f"  a  {scale * row.score_a:7.2f}  {row.a}",
            f"  b  {scale * row.score_b:7.2f}  {row.b}",
            f"  a - b {scale * row.difference:+.2f}, 95% interval {scale * row.low:+.2f} to {scale * row.high:+.2f} "
            f"(paired bootstrap p {number(row.p)}, after Holm {number(row.p_holm)})",
            f"  over seeds: t {number(row.t)}, p {number(row.t_p)}, Cohen's d {number(row.cohen_d)}",
            f"  McNemar: only a right {number(row.only_a, ',')}, only b {number(row.only_b, ',')}, "
            f"p {number(row.mcnemar_p)}",
            f"  Bland-Altman on {row.agreement_on}: bias {number(row.bias)}, "
            f"limits {number(row.agreement_low)} to {number(row.agreement_high)}",
        ]
        blocks.append("\n".join([*lines, f"  note: {row.note}"] if row.note else lines))
    return "\n\n".join(blocks)


def _tables(found: dict[Dataset, list[System]]) -> str:
    blocks = [_table(dataset, group) for dataset, group in found.items()]
    if any(len(system.by_seed()) > 1 for group in found.values() for system in group):
        blocks.append("± is the standard deviation over seeds.")
    return "\n\n".join(blocks)


def _table(dataset: Dataset, found: Sequence[System]) -> str:
    short = dataset.official_size and not dataset.limited and dataset.n < dataset.official_size
    heading = f"{dataset}: {dataset.n:,} examples" if not dataset.limited else str(dataset)
    heading += f" of the official {dataset.official_size:,}" if short else ""
    heading += " (held-out rows, for choosing; not a result)" if dataset.split == CALIBRATION else ""
    lines = [_line(system) for system in found]
    columns = [
        name for name in dict.fromkeys(name for line in lines for name in line) if any(line.get(name) for line in lines)
    ]
    rows = [columns, *([line.get(name, "") for name in columns] for line in lines)]
    widths = [max(len(row[index]) for row in rows) for index in range(len(columns))]
    body = ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    if dataset.kind in BASELINES:
        body.append(f"baseline, {BASELINES[dataset.kind]}: {dataset.metric} {_figure(found[0], 'baseline', sd=False)}")
    body += [
        _best_thresholds(system)
        for system in found
        if system.lead["metrics"].get("best_f1") is not None and system.method == "external"
    ]
    return "\n".join([heading, *body])


def _line(system: System) -> dict[str, str]:
    lead, templates = system.lead, system.templates
    marks = [mark for mark in (system.selection, "transductive" * system.transductive) if mark]
    used = system.shots_used
    rate = pd.Series([cell["cost"].get("examples_per_second") for cell in system.cells], dtype=float).mean()
    return {
        "method": method_name(lead) + (f" ({', '.join(marks)})" if marks else ""),
        "template": f"mean of {len(templates)}" if len(templates) > 1 else templates[0] or "",
        "k": "" if system.shots is None else f"{system.shots}" + (f" ({used:.1f} fit)" if used < system.shots else ""),
        "settings": " ".join(f"{name}={value}" for name, value in settings(lead).items()),
        "labelled rows": "" if lead["labelled_rows"] in (None, 0, system.shots) else f"{lead['labelled_rows']:,}",
        **{metric: _figure(system, metric) for metric in METRICS[system.dataset.kind]},
        "examples/s": "" if pd.isna(rate) else f"{rate:,.1f}",
    }


def _figure(system: System, metric: str, sd: bool = True) -> str:
    if (estimate := system.estimate(metric)) is None:
        return ""
    scale, digits = (1, 3) if "perplexity" in metric or metric == "bits_per_byte" else (100, 2)
    spread = f" ± {scale * estimate.sd:.{digits}f}" if sd and estimate.sd is not None else ""
    return f"{scale * estimate.mean:.{digits}f}{spread}"


def _best_thresholds(system: System) -> str:
    figures = ", ".join(f"{name} {_figure(system, f'best_{name}')}" for name in ("exact", "f1"))
    return f"{method_name(system.lead)} at the best no-answer threshold (an oracle, tuned on these rows): {figures}"
