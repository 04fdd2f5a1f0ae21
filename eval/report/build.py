"""Builds a run's report: report.html, figures/, tables/, the methods paragraph and the verdict sheet."""

import base64
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from kshot.errors import KshotError
from kshot.eval.analysis.recommendation import recommend
from kshot.eval.analysis.systems import results
from kshot.eval.report import analysis_tables, example_figures, formats, score_figures, score_tables
from kshot.eval.report.answer import answer
from kshot.eval.report.drawing import Chart, Palette, print_style
from kshot.eval.report.findings import Findings
from kshot.eval.report.methods import describe_methods
from kshot.eval.report.spreadsheet import write_csv
from kshot.eval.report.table import Table, write_text
from kshot.eval.report.verdicts import sync_verdicts
from kshot.eval.store import Run

# Each figure, in the paper's order, with what the page says when the run cannot give it.
FIGURES: dict[Callable[[Sequence[Findings], Palette], list[Chart]], str] = {
    score_figures.learning_curves: "learning curves (a fine-tuned method)",
    score_figures.templates: "equivalent prompts (--template all)",
    example_figures.confusions: "confusion matrices (a classification task)",
    score_figures.depth: "depth (several values of --layers)",
    score_figures.frontiers: "the Pareto frontier (two timed configurations)",
    score_figures.seeds: "spread over seeds (several --seeds)",
    example_figures.reliability: "reliability diagrams (predictions with a confidence)",
    example_figures.agreement: "Bland-Altman agreement (two methods, or several --shots)",
    example_figures.coverage: "accuracy against coverage (predictions with a confidence)",
    example_figures.flows: "label flows (a classification task)",
    score_figures.shots: "latency and memory against k (several --shots)",
}


@dataclass(frozen=True)
class Picture:
    """A saved figure, as the page embeds it."""

    name: str
    title: str
    caption: str
    inches: float
    png: str  # base64


def build_report(run: Run, target_accuracy: float = 0.9) -> Path:
    """Write the report into the run's folder, and return the page's path. No model is run."""
    recommendations = recommend(run)
    study = [Findings(run, dataset, found, recommendations, target_accuracy) for dataset, found in results(run).items()]
    if not study:
        raise KshotError(f"{run.path} has no finished cell on an evaluation split; run its command again first")
    opening = [(found.dataset, answer(found)) for found in study]
    examples = [example for found in study for errors in found.errors for example in errors.examples]
    verdicts = sync_verdicts(run.path / "verdicts.csv", examples)
    pictures, undrawn = _draw(study, run.path / "figures")
    sections = {
        "scores": score_tables.score_tables(study),
        "significance": analysis_tables.comparison_tables(study),
        "reliability": analysis_tables.reliability_tables(study),
        "sensitivity": analysis_tables.sensitivity_tables(study),
        "cost": analysis_tables.cost_tables(study),
        "errors": analysis_tables.error_tables(study, verdicts),
        "appendix": score_tables.appendix_tables(study),
    }
    tables = {name: _write(section, run.path / "tables") for name, section in sections.items()}
    write_csv(run.frame(), run.path / "tables" / "cells.csv")
    methods = describe_methods(run, study)
    write_text(methods.markdown(), run.path / "methods.md")
    write_text(methods.latex(), run.path / "methods.tex")
    page = _template().render(
        name=run.study.get("name") or run.path.resolve().name,
        failed=run.study.get("failed", ()),
        opening=opening,
        tables=tables,
        pictures=pictures,
        undrawn=undrawn,
        examples=examples,
        verdicts=verdicts,
        methods=methods,
        environment=json.dumps(run.environment, indent=2, ensure_ascii=False),
    )
    write_text(page, run.path / "report.html")
    return run.path / "report.html"


def _draw(study: Sequence[Findings], folder: Path) -> tuple[list[Picture], list[str]]:
    pictures, undrawn, palette = [], [], Palette(study)
    with print_style():
        for draw, need in FIGURES.items():
            if not (charts := draw(study, palette)):
                undrawn.append(need)
            for chart in charts:
                png = base64.b64encode(chart.write(folder).read_bytes()).decode()
                pictures.append(Picture(chart.name, chart.title, chart.caption, chart.figure.get_figwidth(), png))
    return pictures, undrawn


def _write(tables: Iterable[Table], folder: Path) -> list[Table]:
    filled = [table for table in tables if not table.frame.empty]
    for table in filled:
        table.write(folder)
    return filled


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["clipped"] = formats.clipped
    return environment.from_string((files("kshot.eval.report") / "page.html").read_text(encoding="utf-8"))
