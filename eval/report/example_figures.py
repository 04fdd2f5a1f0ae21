"""Figures of per-example predictions: confusions, flows, reliability, coverage and agreement."""

import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from kshot.eval.analysis.comparison import agreement_values
from kshot.eval.analysis.reliability import BINS, reliability_bins
from kshot.eval.analysis.selective import coverage_curve, thinned
from kshot.eval.analysis.significance import bland_altman
from kshot.eval.analysis.taxonomy import confused_pairs
from kshot.eval.report.drawing import GREY, GUIDE, Chart, Palette, legend, panels, shown, title
from kshot.eval.report.findings import Findings

Study = Sequence[Findings]

MOST_CLASSES = 15  # past these, a matrix is unreadable and the most confused pairs are drawn
PAIRS = 10
SMALLEST_BIN = 5  # rows; a bin with fewer is mostly noise


def confusions(study: Study, palette: Palette) -> list[Chart]:
    charts = []
    for found in (found for found in study if found.confusions):
        labels, count = found.dataset.labels, len(found.confusions)
        if many := len(labels) > MOST_CLASSES:
            figure, axes = panels(count, columns=1, height=2.3, grid=False)
        else:
            columns = 3 if len(labels) <= 3 else 2 if len(labels) <= 8 else 1
            figure, axes = panels(count, columns, height=1.9 + 0.22 * len(labels), grid=False)
        for ax, (system, counts) in zip(axes, found.confusions.items(), strict=True):
            (_pair_bars if many else _matrix)(ax, counts, labels, palette.colour(system))
            ax.set_title(shown(system.label, 90, 22 if count > 2 and len(labels) <= 3 else 34))
        caption = "The commonest mistakes" if many else "Percent of each gold label's rows"
        caption += ", as a mean over templates and seeds (the paper's figures 4 and 5)."
        charts.append(Chart(_name("confusion", found, study), f"Confusions: {found.dataset}", caption, figure))
    return charts


def flows(study: Study, palette: Palette) -> list[Chart]:
    charts = []
    for found in (found for found in study if found.confusions):
        labels = found.dataset.labels
        columns, height = (2, 1.6 + 0.12 * len(labels)) if len(labels) <= 8 else (1, 2.8)
        figure, axes = panels(len(found.confusions), columns, height, grid=False)
        caption = "A band's width is its number of rows. "
        caption += "Only the commonest mistakes are drawn" if len(labels) > MOST_CLASSES else "Grey bands are correct"
        for ax, (system, counts) in zip(axes, found.confusions.items(), strict=True):
            _bands(ax, _commonest(counts) if len(labels) > MOST_CLASSES else counts, labels, palette.colour(system))
            ax.set_title(shown(system.label, 90, 40))
        name, heading = _name("flows", found, study), f"From gold to predicted label: {found.dataset}"
        charts.append(Chart(name, heading, f"{caption} (the paper's figure 12).", figure))
    return charts


def reliability(study: Study, palette: Palette) -> list[Chart]:
    calibrated = [found for found in study if found.calibrations]
    if not calibrated:
        return []
    figure, axes = panels(2 * len(calibrated), height=2.5)
    for found, before, after in zip(calibrated, axes[::2], axes[1::2], strict=True):
        least = 100 * min(min(one.raw.min(), one.calibrated.min()) for one in found.calibrations.values())
        for ax, stage in ((before, "raw"), (after, "calibrated")):
            ax.plot([least, 100], [least, 100], label="perfect calibration", **GUIDE)
            for system, calibration in found.calibrations.items():
                bins = reliability_bins(getattr(calibration, stage).ravel(), calibration.correct.ravel())
                bins = bins[bins["count"] >= min(SMALLEST_BIN * len(calibration.raw), bins["count"].median())]
                ax.plot(100 * bins["confidence"], 100 * bins["accuracy"], markersize=3, **palette.line(system))
            ax.set(title=title(found.dataset), xlabel=f"{stage.capitalize()} confidence (%)", ylabel="Accuracy (%)")
    legend(figure)
    caption = (
        f"{BINS} equal-width bins, without those of very few rows; first template, seeds pooled. On the right, after a "
        "cross-fitted temperature, or a logistic map for generated answers (the paper's figure 9)."
    )
    return [Chart("reliability", "Reliability, before and after calibration", caption, figure)]


def coverage(study: Study, palette: Palette) -> list[Chart]:
    calibrated = [found for found in study if found.calibrations]
    if not calibrated:
        return []
    figure, axes = panels(len(calibrated))
    for ax, found in zip(axes, calibrated, strict=True):
        ax.axhline(100 * found.target, label="target accuracy", **GUIDE)
        for system, calibration in found.calibrations.items():
            curve = thinned(coverage_curve(calibration.raw.ravel(), calibration.correct.ravel()), 50)
            style = palette.line(system, markevery=slice(None, None, -10), markersize=3)
            ax.plot(100 * curve["coverage"], 100 * curve["accuracy"], **style)
        ax.set(title=title(found.dataset), xlabel="Examples answered (%)", ylabel="Accuracy (%)", xlim=(0, 102))
    legend(figure)
    caption = "The most confident examples are answered first; first template, seeds pooled (the paper's figure 11)."
    return [Chart("coverage", "Accuracy against coverage", caption, figure)]


def agreement(study: Study, palette: Palette) -> list[Chart]:
    paired = [(found, rival) for found in study if (rival := found.counterpart or found.rival)]
    if not paired:
        return []
    figure, axes = panels(len(paired), height=3.0)
    for ax, (found, rival) in zip(axes, paired, strict=True):
        sides = found.panel.sides
        quantity, a, b = agreement_values(found.dataset.kind, sides[found.leader].rows, sides[rival].rows)
        # Scores such as F1 take few values, so examples that coincide make one larger point.
        (x, y), repeats = np.unique(np.stack([(a + b) / 2, a - b]).round(3), axis=1, return_counts=True)
        opacity, limits = float(np.clip(14 / np.sqrt(len(repeats)), 0.12, 0.6)), bland_altman(a, b)
        colour = palette.colour(found.leader)
        ax.scatter(x, y, s=7 * np.sqrt(repeats), color=colour, alpha=opacity, linewidths=0, rasterized=True)
        ax.axhline(limits.bias, color="black", linewidth=1, label="mean difference")
        for limit in (limits.low, limits.high):
            ax.axhline(limit, color="black", linewidth=1, linestyle="--", label="limits of agreement (± 1.96 sd)")
        names = f"A: {shown(found.leader.label, 48)}\nB: {shown(rival.label, 48)}"
        ax.set_title(f"{title(found.dataset)}\n{names}", fontsize=7.5)
        ax.set(xlabel=f"Mean of A and B: {quantity}", ylabel="A − B")
    legend(figure)
    caption = "A point for each example, larger where many coincide; first template and seed (the paper's figure 10)."
    return [Chart("agreement", "Bland-Altman agreement", caption, figure)]


def _name(prefix: str, found: Findings, study: Study) -> str:
    """A file name from the data set's, numbered where two would be the same."""
    slugs = [re.sub(r"[^a-z0-9]+", "-", str(other.dataset).lower())[:80].strip("-") for other in study]
    position = [other.dataset for other in study].index(found.dataset)
    return f"{prefix}-{slugs[position]}" + (f"-{position + 1}" if slugs[position] in slugs[:position] else "")


def _matrix(ax: Axes, counts: np.ndarray, labels: Sequence[str], colour: str) -> None:
    gold = counts.sum(1, keepdims=True)
    shares = 100 * counts / np.maximum(gold, 1)
    edges, shades = np.arange(len(labels) + 1) - 0.5, LinearSegmentedColormap.from_list("", ["white", colour])
    ax.pcolormesh(edges, edges, shares, cmap=shades, vmin=0, vmax=100)
    for (row, column), share in np.ndenumerate(shares):
        if gold[row] and (share >= 0.5 or len(labels) <= 5):
            ax.text(column, row, f"{share:.0f}", ha="center", va="center", color="white" if share > 70 else "black")
    names = [shown(label, 16 if len(labels) <= 8 else 26) for label in labels]
    ax.set_xticks(range(len(labels)), names, rotation=35, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(labels)), names)
    ax.set(xlabel="Predicted label", ylabel="Gold label", ylim=(edges[-1], edges[0]))
    ax.spines[:].set(visible=True, color="#cccccc")


def _pair_bars(ax: Axes, counts: np.ndarray, labels: Sequence[str], colour: str) -> None:
    pairs = confused_pairs(counts, PAIRS)
    ax.barh(range(len(pairs)), [counts[pair] for pair in pairs], color=colour)
    names = [f"{shown(labels[gold], 32)} → {shown(labels[predicted], 32)}" for gold, predicted in pairs]
    ax.set_yticks(range(len(pairs)), names, fontsize=7)
    ax.set(xlabel="Rows" if pairs else "No mistakes", ylabel="Gold → predicted", ylim=(PAIRS - 0.4, -0.6))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _commonest(counts: np.ndarray) -> np.ndarray:
    kept = np.zeros_like(counts)
    for pair in confused_pairs(counts, PAIRS):
        kept[pair] = counts[pair]
    return kept


def _bands(ax: Axes, counts: np.ndarray, labels: Sequence[str], colour: str) -> None:
    """Gold labels down the left, predicted ones down the right, and a band for each pair."""
    sides, x = (counts.sum(1), counts.sum(0)), np.linspace(0, 1, 30)
    gap = counts.sum() * 0.07
    left, right = (np.cumsum(sizes + gap * (sizes > 0)) - sizes for sizes in sides)
    for edge, align, sizes, tops in zip((0, 1), ("right", "left"), sides, (left, right), strict=True):
        used = np.flatnonzero(sizes).tolist()
        ax.vlines([edge] * len(used), tops[used], (tops + sizes)[used], color=GREY, linewidth=3)
        for i in used:
            name = shown(labels[i], 16 if len(labels) <= 8 else 32)
            ax.text(1.06 * edge - 0.03, tops[i] + sizes[i] / 2, name, ha=align, va="center", fontsize=7)
    for gold, predicted in np.argwhere(counts):
        size, right_answer = counts[gold, predicted], gold == predicted
        top = left[gold] + (right[predicted] - left[gold]) * x * x * (3 - 2 * x)
        ax.fill_between(x, top, top + size, color="#bbbbbb" if right_answer else colour, alpha=0.6, linewidth=0)
        left[gold] += size
        right[predicted] += size
    ax.set(xticks=[0, 1], xticklabels=["Gold label", "Predicted label"], yticks=[], xlim=(-0.02, 1.02))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.invert_yaxis()
