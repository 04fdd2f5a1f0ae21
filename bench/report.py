"""A benchmark's results, as JSON and as tables in the terminal."""

from __future__ import annotations

import json
import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from kshot import __version__
from kshot.atomic import replacing
from kshot.engine.meters import hardware
from kshot.errors import KshotError

Row = dict[str, Any]
Columns = dict[str, tuple[str, str]]  # heading -> a row's key, and the format of its value
PACKAGES = ("torch", "triton", "transformers", "lm_eval", "ctranslate2", "flash_attn")


class Report:
    """Written again after each addition, so that a run that is cut short leaves what it has measured."""

    def __init__(self, path: Path, device: torch.device, **settings: Any) -> None:
        if path.is_dir():
            raise KshotError(f"{path} is a folder: give --out the name of a JSON file")
        path.parent.mkdir(parents=True, exist_ok=True)
        versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
        versions |= {"kshot": __version__, "python": platform.python_version()}
        self.path, self.failures = path, list[str]()
        self.content: Row = {"format": 1, "hardware": hardware(device), "versions": versions, "settings": settings}
        print(f"{self.content['hardware']['name']}, {torch.get_num_threads()} threads", flush=True)

    def add(self, section: str, title: str, rows: Sequence[Row], columns: Columns) -> None:
        """A row with a `failure` makes the command fail at its end."""
        self.content.setdefault(section, []).extend(rows)
        self.failures += [row["failure"] for row in rows if row.get("failure")]
        print(f"\n{title}\n{table(rows, columns)}", flush=True)
        with replacing(self.path) as partial:
            partial.write_text(json.dumps(self.content, indent=1))

    def finish(self) -> None:
        print(f"\nResults: {self.path}")
        if self.failures:
            raise KshotError("; ".join(self.failures))


def table(rows: Sequence[Row], columns: Columns) -> str:
    """Columns without a value are left out. The format `MB` shows bytes as megabytes."""
    shown = [
        ([heading, *(_cell(row.get(key), form) for row in rows)], str.rjust if form else str.ljust)
        for heading, (key, form) in columns.items()
        if any(row.get(key) is not None for row in rows)
    ]
    padded = [[align(cell, max(map(len, cells))) for cell in cells] for cells, align in shown]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _cell(value: Any, form: str) -> str:
    if value is None:
        return "-"
    return f"{value / 1e6:,.0f}" if form == "MB" else format(value, form)


def spread(values: Sequence[float]) -> float:
    """The range of the values, as a share of their median."""
    return (max(values) - min(values)) / statistics.median(values)
