"""Figures of scores: against training steps, templates, k, depth, compute and seeds. None is drawn without data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from kshot.eval.analysis.cost import Cost, pareto
from kshot.eval.analysis.recommendation import main_families
from kshot.eval.analysis.systems import (
    System,
    grouped,
    method_name,
    named_settings,
    on_shared_templates,
    settings,
    system_key,
)
from kshot.eval.report import formats as fmt
from kshot.eval.report.drawing import GREY, Chart, Palette, legend, mark_baseline, panels, score_label, shown, title
from kshot.eval.report.findings import Findings, is_prompted

Study = Sequence[Findings]

FRONTIER: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "marker": "o", "markersize": 9, "markerfacecolor": "white"}


def learning_curves(study: Study, palette: Palette) -> list[Chart]:
    trained = {system_key(s.lead): s for f in study for s in f.featured if (s.lead.get("training") or {}).get("curve")}
    if not trained:
        return []
    figure, axes = panels(len(trained), columns=3 if len(trained) > 4 else 2, height=2.3)
    for ax, system in zip(axes, trained.values(), strict=True):
        curves = pd.DataFrame([point for cell in system.cells for point in cell["training"]["curve"]], dtype=float)
        _loss_line(ax, curves, "train_loss", color=palette.colour(system), label="training", marker=".")
        _loss_line(ax, curves, "validation_loss", color=palette.colour(system), label="held-out", marker="o", ls="--")
        name = f"{shown(system.dataset.task, 28)}\n{shown(system.name, 84, 28)}"
        ax.set(title=name, xlabel="Training step", ylabel="Loss")
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        ax.legend()
    caption = "Mean ± standard deviation over the seeds that reached each step (the paper's figure 2)."
    return [Chart("learning-curves", "Training and held-out loss", caption, figure)]


def templates(study: Study, palette: Palette) -> list[Chart]:
    reworded = [
        (found, shown_systems)
        for found in study
        if (shown_systems := [s for s in found.tabled if len(s.templates) > 1 and not s.corrected])
    ]
    if not reworded:
        return []
    longest = max(len(system.templates) for _, found in reworded for system in found)
    figure, axes = panels(len(reworded), height=max(2.4, 0.9 + 0.3 * longest))
    for ax, (found, drawn) in zip(axes, reworded, strict=True):
        names = list(dict.fromkeys(name for system in drawn for name in system.templates))
        for i, system in enumerate(drawn):
            means, sds = _scores(system.by_template())
            rows = np.array([names.index(name) for name in system.templates]) + (i - (len(drawn) - 1) / 2) * 0.6 / len(
                drawn
            )
            ax.hlines(rows, means - sds, means + sds, color=palette.colour(system), linewidth=0.8)
            ax.plot(means, rows, **palette.line(system, linestyle=""))
        mark_baseline(ax, found, vertical=True)
        ax.set_yticks(range(len(names)), [shown(str(name), 20) for name in names])
        ax.set(title=title(found.dataset), xlabel=score_label(found.dataset), ylabel="Template")
        ax.invert_yaxis()
    legend(figure)
    caption = "Uncorrected scores; bars are ± the standard deviation over seeds (the paper's figure 3)."
    return [Chart("templates", "Score under equivalent prompts", caption, figure)]


def shots(study: Study, palette: Palette) -> list[Chart]:
    swept = [(found, series) for found in study if (series := _series_over_shots(found))]
    if not swept:
        return []
    figure, axes = panels(3 * len(swept), columns=3, height=2.2)
    for i, (found, series) in enumerate(swept):
        score, time, memory = row = axes[3 * i : 3 * i + 3]
        for line in series:
            used = [system.shots_used for system in line]
            _score_line(score, used, line, palette, _series_name(line[-1], without=[]))
            if not line[0].corrected:
                _cost_lines(time, memory, used, [Cost.of(system) for system in line], palette.colour(line[0]))
        mark_baseline(score, found)
        for ax, label in zip(
            row, (score_label(found.dataset), "Time a prediction (ms)", "Peak memory (MB)"), strict=True
        ):
            ax.set(xlabel="Demonstrations used", ylabel=label)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        time.set(title=title(found.dataset), ylim=(0, 1.1 * time.get_ylim()[1]))
        memory.set_ylim(0, 1.1 * memory.get_ylim()[1])
    legend(figure)
    caption = (
        "On the templates run at every k. Time is solid in bulk, and dashed for the median example alone. Memory is "
        "torch's allocated peak on a GPU, and the process's resident peak on a CPU."
    )
    return [Chart("shots", "Score, latency and memory against k", caption, figure)]


def depth(study: Study, palette: Palette) -> list[Chart]:
    swept = [(found, series) for found in study if (series := _series_over_depth(found))]
    if not swept:
        return []
    figure, axes = panels(len(swept))
    for ax, (found, series) in zip(axes, swept, strict=True):
        depths = sorted({_layers(system) for line in series for system in line})
        for line in series:
            name = _series_name(line[0], ["layers"]) + (f", {line[0].shots}-shot" if is_prompted(line[0]) else "")
            _score_line(ax, [depths.index(_layers(system)) for system in line], line, palette, name)
        mark_baseline(ax, found)
        ax.set_xticks(range(len(depths)), ["all" if np.isinf(layers) else str(layers) for layers in depths])
        ax.set(title=title(found.dataset), xlabel="Layers kept", ylabel=score_label(found.dataset))
    legend(figure)
    caption = "Bars are ± the standard deviation over seeds (the paper's figure 6)."
    return [Chart("depth", "Score against the number of layers", caption, figure)]


def frontiers(study: Study, palette: Palette) -> list[Chart]:
    caption = (
        "A point for each k, correction, depth and recommendation, timed on the device that the cost table names. "
        "Nothing is both cheaper and better than a ringed point"
    )
    total = _frontier(study, palette, lambda s: Cost.of(s).total(s.dataset.n), "Training and scoring the split (s)")
    charts = [Chart("pareto", "Score against compute", f"{caption} (the paper's figure 7).", total)] if total else []
    if any(system.lead.get("training") for found in study for system in found.systems) and (
        serving := _frontier(study, palette, lambda s: 1000 * (Cost.of(s).bulk or 0), "Time a prediction, in bulk (ms)")
    ):
        charts.append(Chart("pareto-serving", "Score against the cost of serving alone", f"{caption}.", serving))
    return charts


def seeds(study: Study, palette: Palette) -> list[Chart]:
    seeded = [(f, drawn) for f in study if (drawn := [s for s in f.featured if len(s.by_seed()) > 1 and s.score])]
    if not seeded:
        return []
    figure, axes = panels(len(seeded), columns=1, height=0.9 + 0.24 * max(len(drawn) for _, drawn in seeded))
    for ax, (found, drawn) in zip(axes, seeded, strict=True):
        ax.use_sticky_edges = False
        for row, system in enumerate(drawn):
            scores = np.array(list(system.seed_scores(found.dataset.metric).values())) * fmt.scale(found.dataset)
            colour, (first, median, third) = palette.colour(system), np.quantile(scores, [0.25, 0.5, 0.75])
            ax.barh(row, third - first, 0.6, first, color=colour, alpha=0.3)
            ax.vlines(median, row - 0.3, row + 0.3, color=colour, linewidth=1)
            ax.plot(scores, [row] * len(scores), "o-", color=colour, markersize=3, linewidth=0.8)
        mark_baseline(ax, found, vertical=True)
        ax.set_yticks(range(len(drawn)), [shown(system.label, 56) for system in drawn], fontsize=7)
        ax.set(title=title(found.dataset), xlabel=score_label(found.dataset), ylabel="Method")
        ax.set_ylim(len(drawn) - 0.4, -0.6)
    caption = (
        "A point for each seed, and a box over the quartiles; dotted, the trivial baseline (the paper's figure 8)."
    )
    return [Chart("seeds", "Spread over seeds", caption, figure)]


def _loss_line(ax: Axes, curves: pd.DataFrame, column: str, **style: Any) -> None:
    losses = curves.dropna(subset=column).groupby("step")[column]
    mean, sd = losses.mean(), losses.std().fillna(0)
    if len(mean):
        ax.plot(mean, **style)
        ax.fill_between(mean.index, mean - sd, mean + sd, color=style["color"], alpha=0.15, linewidth=0)


def _scores(drawn: Sequence[System]) -> tuple[np.ndarray, np.ndarray]:
    """Headline scores and their standard deviations over seeds, as they are shown."""
    estimates = [system.estimate(system.dataset.metric) for system in drawn]
    means, sds = np.array([(e.mean, e.sd or 0) if e else (np.nan, 0) for e in estimates]).T * fmt.scale(
        drawn[0].dataset
    )
    return means, sds


def _score_line(ax: Axes, x: Sequence[float], line: Sequence[System], palette: Palette, name: str) -> None:
    means, sds = _scores(line)
    ax.vlines(x, means - sds, means + sds, color=palette.colour(line[0]), linewidth=0.8)
    ax.plot(x, means, **palette.line(line[-1], label=name, linestyle="-"))


def _cost_lines(time: Axes, memory: Axes, used: Sequence[float], costs: Sequence[Cost], colour: str) -> None:
    time.plot(used, 1000 * np.array([cost.bulk for cost in costs], float), "o-", color=colour)
    time.plot(used, 1000 * np.array([cost.single for cost in costs], float), "o--", color=colour, mfc="white")
    peaks = [cost.memory.get("allocated_bytes", cost.memory.get("resident_bytes")) for cost in costs]
    memory.plot(used, np.array(peaks, float) / 1e6, "o-", color=colour)


def _series_name(system: System, without: Sequence[str]) -> str:
    name = ", ".join([method_name(system.lead), *named_settings(system.lead, without)])
    return name + (" (transductive)" if system.transductive else "")


def _series_over_shots(found: Findings) -> list[list[System]]:
    prompted = [system for family in main_families(found.systems) for system in family if is_prompted(system)]
    lines = grouped(prompted, lambda system: system_key(system.lead, ["shots"])).values()
    series = [shared for line in lines if (shared := on_shared_templates(line))]
    return series if any(len(line) > 1 for line in series) else []


def _series_over_depth(found: Findings) -> list[list[System]]:
    raw = [system for system in found.systems if not system.corrected]
    lines = grouped(raw, lambda system: system_key(system.lead, ["layers"])).values()
    return [shared for line in lines if len(shared := on_shared_templates(sorted(line, key=_layers))) > 1]


def _layers(system: System) -> float:
    return system.lead["settings"].get("layers") or np.inf


def _frontier(study: Study, palette: Palette, cost: Callable[[System], float | None], label: str) -> Figure | None:
    timed = [(f, drawn) for f in study if len(drawn := list(filter(cost, _deployable(f)))) > 1]
    if not timed:
        return None
    figure, axes = panels(len(timed))
    for ax, (found, drawn) in zip(axes, timed, strict=True):
        costs, scores = np.array([cost(system) for system in drawn]), _scores(drawn)[0]
        best = pareto(costs.tolist(), [system.merit for system in drawn])
        ax.step(costs[best], scores[best], where="post", label="Pareto frontier", **FRONTIER)
        names = np.array([method_name(system.lead) for system in drawn])
        for name in dict.fromkeys(names.tolist()):
            ax.plot(costs[names == name], scores[names == name], **palette.dots(name))
        mark_baseline(ax, found)
        ax.set(title=title(found.dataset), xscale="log", xlabel=label, ylabel=score_label(found.dataset))
        _plain_log_ticks(ax, costs.max() / costs.min())
    legend(figure)
    return figure


def _deployable(found: Findings) -> list[System]:
    """Every system that could serve, and the recommendations, which have one template each."""
    candidates = [*found.systems, *(system for system in found.contenders if system.selection == "recommended")]
    scored = (system for system in candidates if system.score is not None and not system.transductive)
    return [system for system in scored if not {"order", "persona"} & set(settings(system.lead))]


def _plain_log_ticks(ax: Axes, span: float) -> None:
    """Matplotlib's own labels for a log axis are mathtext, which is off."""
    ax.xaxis.set_major_locator(LogLocator(subs=(1,) if span > 100 else (1, 2, 5)) if span > 5 else MaxNLocator(4))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:,.6g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
