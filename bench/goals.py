"""`bench goals`: start-up, one warm query, 32 shots against none, and ten times the examples."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch

from kshot.bench.commands import process_seconds
from kshot.bench.jobs import DECODER, Prompts
from kshot.bench.report import Columns, Report, Row, spread
from kshot.bench.workloads import Workloads
from kshot.engine.decoder import Engine
from kshot.engine.meters import Meter, latency
from kshot.kernels.backends import choose_device

COLUMNS: Columns = {"": ("goal", ""), "measured": ("value", ",.2f"), "unit": ("unit", ""), "spread": ("spread", ".0%")}
FIRST_SCORE = """
import sys
from kshot.engine import Engine
Engine.load(sys.argv[1], sys.argv[2]).score(["Review: a fine film\\nSentiment:"], [" negative", " positive"])
"""
WARM_QUERIES = 100
MANY = 4000  # rows of MNLI; a tenth of them is the smaller run


def _row(goal: str, unit: str, values: Sequence[float]) -> Row:
    figures = {"goal": goal, "value": median(values), "unit": unit, "runs": list(values)}
    return figures | ({"spread": spread(values)} if len(values) > 1 else {})


def start_up(model: str, device: torch.device, repeats: int) -> list[Row]:
    helps = [process_seconds("-m", "kshot", "eval", "--help") for _ in range(repeats)]
    scores = [process_seconds("-c", FIRST_SCORE, model, str(device)) for _ in range(repeats)]
    return [_row("--help", "s", helps), _row("a new process, to its first score and exit", "s", scores)]


def _scored(engine: Engine, job: Prompts) -> Row:
    engine.reset()
    with Meter(engine.device) as meter:
        engine.score(job.texts, [job.choices] * len(job.texts))
    return meter.cost()


def warm_query(engine: Engine, job: Prompts) -> list[Row]:
    engine.reset()
    found = latency(lambda text: engine.score([text], [job.choices]), job.texts, engine.device)
    return [
        _row(f"one new query after 16 cached shots, {key}", "ms", [found[f"{key}_ms"]]) for key in ("median", "p95")
    ]


def many_shots(engine: Engine, none: Prompts, many: Prompts, repeats: int) -> list[Row]:
    shares = [_scored(engine, none)["seconds"] / _scored(engine, many)["seconds"] for _ in range(repeats)]
    return [_row(f"throughput with 32 shots asked for ({many.shared} tokens) over that with none", "x", shares)]


def ten_times(engine: Engine, few: Prompts, many: Prompts) -> list[Row]:
    """The larger run is long enough to be timed once. The smaller is timed before and after it."""
    before, large, after = (_scored(engine, job) for job in (few, many, few))
    memory = "allocated_bytes" if engine.device.type == "cuda" else "resident_bytes"
    name = f"{len(many.texts):,} examples against {len(few.texts):,}"
    return [
        _row(f"{name}: time", "x", [large["seconds"] / small["seconds"] for small in (before, after)]),
        _row(f"{name}: added peak memory", "MB", [(large[memory] - before[memory]) / 1e6]),
    ]


def run(
    out: Path, repeats: int = 3, size: float = 1.0, model: str = DECODER, data: str | None = None, device: str = "auto"
) -> None:
    where = choose_device(device)
    labels = Workloads(model, where, size=size, data=data).labels
    report = Report(out, where, model=model, size=size, repeats=repeats)
    engine, queries = Engine.load(model, where), labels("sst2", WARM_QUERIES, 16)
    _scored(engine, queries)  # the precision's first check is the model's, not a run's
    rows = ten_times(engine, labels("mnli", MANY // 10), labels("mnli", MANY)) + warm_query(engine, queries)
    rows += many_shots(engine, labels("sst2", 872), labels("sst2", 872, 32), repeats) + start_up(model, where, repeats)
    report.add("goals", "Goals", rows, COLUMNS)
    report.finish()
