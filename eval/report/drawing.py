"""What all figures share: print style, one colour for each method, panels, legends and saving."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kshot.atomic import replacing
from kshot.eval.analysis.systems import Dataset, System, grouped, method_name
from kshot.eval.report import formats as fmt
from kshot.eval.report.findings import Findings
from kshot.eval.report.table import one_line

WIDTH = 7.2  # inches: a page's text width
GREY = "#555555"
# The first six are told apart by colour-blind readers too.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255"),
    *("#999933", "#222222", "#8C564B", "#44AA99", "#AA4499", "#117733", "#EE6677", "#7788AA"),
)
MARKERS = "osD^vP<>Xph"
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
STYLE = {
    "text.parse_math": False,  # dollar signs in a label are dollar signs
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "figure.dpi": 170,
    "figure.constrained_layout.w_pad": 0.08,
    "figure.constrained_layout.h_pad": 0.06,
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    figure: Figure

    def write(self, folder: Path) -> Path:
        """Save as PDF and PNG; return the PNG's path."""
        # Laid out once, for both files.
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
        self.figure.set_layout_engine(None)
        for suffix in (".pdf", ".png"):
            with replacing(path := folder / f"{self.name}{suffix}") as partial:
                self.figure.savefig(partial)
        return path


class Palette:
    """A colour for each model and method, the same in every figure. Markers and dashes tell its systems apart."""

    def __init__(self, study: Sequence[Findings]) -> None:
        found = [system for findings in study for system in findings.featured]
        found += [system for findings in study for system in findings.systems]
        methods = grouped(found, lambda system: method_name(system.lead))
        self._colours = dict(zip(methods, itertools.cycle(COLOURS)))
        self._ranks = {
            label: rank for same in methods.values() for rank, label in enumerate(dict.fromkeys(s.label for s in same))
        }

    def colour(self, system: System) -> str:
        return self._colours[method_name(system.lead)]

    def line(self, system: System, **changes: Any) -> dict[str, Any]:
        """Keyword arguments for `plot`."""
        rank = self._ranks[system.label]
        dashes, marker = DASHES[rank % len(DASHES)], self._marker(method_name(system.lead), rank)
        return {"color": self.colour(system), "linestyle": dashes, "marker": marker, "label": system.label} | changes

    def dots(self, method: str) -> dict[str, Any]:
        """The same for unjoined points that stand for any of a method's systems."""
        return {"color": self._colours[method], "linestyle": "", "marker": self._marker(method), "label": method}

    def _marker(self, method: str, rank: int = 0) -> str:
        """Methods start on different markers, so that they stay apart in black and white."""
        return MARKERS[(list(self._colours).index(method) + rank) % len(MARKERS)]


@contextmanager
def print_style() -> Iterator[None]:
    """Ours alone, whatever the user's matplotlibrc says. A character that the font lacks is drawn as a box."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def panels(count: int, columns: int = 2, height: float = 2.5, grid: bool = True) -> tuple[Figure, list[Axes]]:
    """`count` panels in rows; `height` is one row's, in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH if columns > 1 else 0.8 * WIDTH, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.grid(grid)
    return figure, axes


def legend(figure: Figure) -> None:
    """One legend under the panels, of every labelled line. The figure grows to hold it."""
    lines: dict[str, Line2D] = {str(line.get_label()): line for ax in figure.axes for line in ax.lines}
    named = {name: line for name, line in lines.items() if not name.startswith("_child")}
    labels = [shown(name, 110, 48) for name in named]
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / 2)
    figure.set_figheight(figure.get_figheight() + 0.16 * rows + 0.1)
    figure.legend(list(named.values()), labels, loc="outside lower center", ncols=2, handlelength=3.2)


def shown(text: str, most: int = 60, width: int = 60) -> str:
    """A name as a figure can hold it: at most `most` characters, in lines of `width`."""
    return textwrap.fill(fmt.clipped(one_line(text), most), width, break_on_hyphens=False)


def title(dataset: Dataset) -> str:
    return shown(str(dataset), 80, 48)


def score_label(dataset: Dataset) -> str:
    name = fmt.metric_name(dataset)
    return name[0].upper() + name[1:] + (" (%)" if fmt.scale(dataset) == 100 else "")


def mark_baseline(ax: Axes, found: Findings, vertical: bool = False) -> None:
    if found.baseline:
        (ax.axvline if vertical else ax.axhline)(100 * found.baseline, label="trivial baseline", **GUIDE)
