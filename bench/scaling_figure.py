"""Draws `bench scaling`'s results, from one machine or several."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from kshot.bench.report import Row
from kshot.errors import KshotError
from kshot.eval.report.drawing import COLOURS, DASHES, MARKERS, Chart, legend, panels, print_style

PANELS = {
    "cold_ms": "First query, empty cache (ms)",
    "median_ms": "Each later query (ms)",
    "items_per_second": "Bulk throughput (examples/s)",
    "megabytes": "Peak memory (MB)",
}


def read_profiles(paths: Sequence[Path]) -> list[Row]:
    """Refuses files whose precision, token budget or workload differ."""
    profiles = []
    for path in paths:
        try:
            profiles.append(json.loads(path.read_bytes()))
            first, settings, _ = profiles[0]["settings"], profiles[-1]["settings"], profiles[-1]["points"]
            different = [name for name, value in settings["pinned"].items() if value != first["pinned"][name]]
        except (ValueError, KeyError, TypeError) as error:
            raise KshotError(f"{path} is not a result of `bench scaling`: name the JSON that it wrote") from error
        if different or settings["hash"] != first["hash"]:
            raise KshotError(
                f"{path} and {paths[0]} differ in {' and '.join(different).replace('_', ' ') or 'their hash'}: "
                "run both on one kind of device, with the same --precision, --token-budget, --size and models"
            )
    return profiles


def draw_profiles(paths: Sequence[Path], out: Path) -> Path:
    """Writes a PNG and a PDF named as `out`, and gives the PNG's path."""
    profiles = read_profiles(paths)
    with print_style():
        figure, axes = panels(len(PANELS))
        for number, (profile, dashes) in enumerate(zip(profiles, cycle(DASHES)), 1):
            machine = profile["hardware"]
            name = machine["name"] if machine["gpu"] else f"{machine['name']}, {machine['threads']} threads"
            _draw(axes, profile["points"], f"{number}. {name}" if len(profiles) > 1 else name, dashes)
        for ax, (key, title) in zip(axes, PANELS.items(), strict=True):
            ax.set(title=title, xlabel="Shots used")
            if key == "megabytes":
                ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
            else:
                ax.set_yscale("log")
                ax.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
                ax.yaxis.set_major_formatter("{x:,g}")
        legend(figure)
        return Chart(out.stem, "Scaling with shots", "", figure).write(out.parent)


def _draw(axes: Sequence[Axes], points: Sequence[Row], machine: str, dashes: object) -> None:
    for series, colour, marker in zip(dict.fromkeys(p["series"] for p in points), COLOURS, MARKERS, strict=False):
        rows = [
            point | {"megabytes": (point["allocated_bytes"] or point["resident_bytes"] or float("nan")) / 1e6}
            for point in points
            if point["series"] == series
        ]
        for ax, key in zip(axes, PANELS, strict=True):
            style: Row = {"color": colour, "linestyle": dashes, "marker": marker, "label": f"{machine}: {series}"}
            ax.plot([row["shots"] for row in rows], [row[key] for row in rows], **style)
