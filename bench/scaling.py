"""`bench scaling`: latency, throughput and memory against the number of demonstrations, up to the context's end."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from kshot.bench.contest import MEMORY, MEMORY_COLUMNS, peaks
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import DECODER, ENCODER, scaled
from kshot.bench.models import save_classifier
from kshot.bench.report import Columns, Report, Row, spread
from kshot.bench.synthetic import LABEL_IDS, Drawn
from kshot.bench.tracing import NamedOps, tracing
from kshot.engine.config import read_config
from kshot.engine.decoder import Engine
from kshot.engine.encoder import Encoder
from kshot.engine.files import locate
from kshot.engine.meters import Meter, latency, milliseconds
from kshot.engine.packing import Item
from kshot.engine.precision import Precision
from kshot.engine.runner import BUDGETS
from kshot.kernels.backends import choose_device, fastest_precision
from kshot.kernels.plan import Ints

SERIES = ("decoder, reuse", "decoder, no reuse", "encoder")
BULK_TOKENS = {"cpu": 3500, "cuda": 400_000}  # computed in a bulk run, the shared prefix apart
SINGLE_TOKENS = {"cpu": 1500, "cuda": 100_000}  # and in all the single queries
SINGLE_QUERIES = (5, 200)  # the fewest and the most
REPEATS = 3
TRACED_SHOTS = 16
COLUMNS: Columns = {
    "shots": ("shots", "d"),
    "prefix tokens": ("prefix_tokens", ",d"),
    "cold ms": ("cold_ms", ",.1f"),
    "warm ms": ("median_ms", ",.1f"),
    "p95 ms": ("p95_ms", ",.1f"),
    "items/s": ("items_per_second", ",.1f"),
    "spread": ("spread", ".0%"),
    **MEMORY_COLUMNS,
}


@dataclass(frozen=True)
class Point:
    shots: int  # really used
    prefix_tokens: int
    singles: Sequence[Ints]
    bulk: Sequence[Ints]


@dataclass(frozen=True)
class Series:
    name: str
    model: str
    device: torch.device
    precision: str
    token_budget: int
    size: float

    def points(self) -> list[Point]:
        """k doubles until the demonstrations no longer fit."""
        source = locate(self.model).transformers_config()
        context, points, asked = read_config(source).context, list[Point](), 0
        while True:
            prefix, used = Drawn("sst2", source.vocab_size).prefix(asked, context)
            if points and used == points[-1].shots:
                return points
            points.append(self._point(prefix, used, source.vocab_size))
            asked = 2 * asked or 1

    def _point(self, prefix: list[int], shots: int, vocabulary: int) -> Point:
        """Without reuse each prompt has a first token of its own: it is the same work, with nothing to share."""
        drawn, reuse = Drawn("sst2", vocabulary, seed=1), self.name == SERIES[0]
        cost = sum(drawn.shape.query) / 2 + (0 if reuse else len(prefix))
        singles = int(np.clip(self.size * SINGLE_TOKENS[self.device.type] / cost, *SINGLE_QUERIES))
        bulk = BULK_TOKENS[self.device.type] * (2 if reuse else 1) / cost  # more, to spread the prefix's cost
        queries = drawn.examples(singles + scaled(round(bulk), self.size))
        prompts = [np.array(prefix + query, np.int32) for query in queries]
        for i, prompt in enumerate([] if reuse else prompts):
            prompt[0] = i % vocabulary
        return Point(shots, len(prefix), prompts[:singles], prompts[singles:])

    def pinned(self) -> Row:
        """All that must be the same for two machines' figures to be compared."""
        tokens = b"".join(
            ids.astype("<i4").tobytes() for point in self.points() for ids in (*point.singles, *point.bulk)
        )
        config = read_config(locate(self.model).transformers_config())
        shape = [config.family, config.layers, config.width, config.heads, config.kv_heads, config.context]
        return {"shape": shape, "tokens": hashlib.sha256(tokens).hexdigest()}

    def load(self, traced: bool = False) -> tuple[Callable[[Sequence[Ints]], object], Callable[[], None]]:
        """A call that scores prompts, and one that empties the cache."""
        precision = Precision(self.device, self.precision)
        if traced:
            precision = Precision(self.device, self.precision, fast=NamedOps.around(precision.fast))
        if self.name == "encoder":
            encoder = Encoder(
                Encoder.load(self.model, device=self.device).stack, "classifier", precision, self.token_budget
            )
            return lambda prompts: encoder.classify_items([Item(ids) for ids in prompts]), encoder.reset
        loaded = Engine.load(self.model, self.device)
        engine = Engine(loaded.model, loaded.tokens, precision, self.token_budget)
        return lambda prompts: engine.score(prompts, [LABEL_IDS[:2]] * len(prompts)), engine.reset


def measure(series: Series) -> list[Row]:
    (score, reset), points = series.load(), series.points()
    for prompts in (points[0].bulk, points[-1].singles[:1]):  # packs the weights and compiles
        score(prompts)
    return [{"series": series.name} | _measure_point(point, score, reset, series.device) for point in points]


def _measure_point(point: Point, score: Callable[..., Any], reset: Callable[[], None], device: torch.device) -> Row:
    """Cold is the first query on an empty cache, warm each later one, and bulk a whole call on an empty cache."""
    colds, costs = [], []
    for _ in range(REPEATS):
        reset()
        with Meter(device) as meter:
            score(point.bulk)
        costs.append(meter.cost())
        reset()
        colds.append(milliseconds(lambda: score(point.singles[:1]), device))
    warm = latency(lambda prompt: score([prompt]), point.singles[1:], device)
    rates = [len(point.bulk) / cost["seconds"] for cost in costs]
    row = {"shots": point.shots, "prefix_tokens": point.prefix_tokens, "cold_ms": median(colds), **warm}
    row |= {"bulk_items": len(point.bulk), "items_per_second": median(rates), "spread": spread(rates)}
    return row | peaks(costs)


def write_trace(all_series: Sequence[Series], path: Path) -> None:
    loaded = [(series, series.load(traced=True)) for series in all_series]
    points = [[point for point in series.points() if point.shots <= TRACED_SHOTS][-1] for series in all_series]
    for (_, (score, reset)), point in zip(loaded, points, strict=True):
        score(point.singles)
        reset()
    with tracing(path, all_series[0].device):
        for (series, (score, reset)), point in zip(loaded, points, strict=True):
            for phase, prompts in (("cold", point.singles[:1]), ("warm", point.singles[1:2]), ("bulk", point.bulk)):
                if phase == "bulk":
                    reset()
                with torch.profiler.record_function(f"{series.name}, {point.shots} shots: {phase}"):
                    score(prompts)
    print(f"Trace: {path}")


def run(
    out: Path,
    device: str = "auto",
    precision: str = "auto",
    token_budget: int | None = None,
    size: float = 1.0,
    model: str = DECODER,
    encoder: str = ENCODER,
    trace: Path | None = None,
    draw: Sequence[Path] = (),
    one_process: bool = False,
) -> None:
    from kshot.bench.scaling_figure import draw_profiles

    if draw:
        print(f"Figure: {draw_profiles(draw, out)}")
        return
    where = choose_device(device)
    precision = fastest_precision(where) if precision == "auto" else precision
    token_budget = token_budget or BUDGETS[where.type].tokens
    with tempfile.TemporaryDirectory() as folder:
        models = model, model, str(save_classifier(encoder, Path(folder, "classifier")))
        all_series = [Series(*pair, where, precision, token_budget, size) for pair in zip(SERIES, models, strict=True)]
        if trace:
            write_trace(all_series, trace)
            return
        pinned = {"precision": precision, "token_budget": token_budget}
        pinned |= {"workload": {series.name: series.pinned() for series in all_series}}
        digest = hashlib.sha256(json.dumps(pinned, sort_keys=True).encode()).hexdigest()
        report = Report(out, where, model=model, encoder=encoder, size=size, pinned=pinned, hash=digest)
        for series in all_series:
            with Hosts(one_process) as hosts:
                rows = hosts[series.name].submit(measure, series).result()
            rows = [row | dict.fromkeys(MEMORY) for row in rows] if one_process else rows
            report.add("points", series.name, rows, COLUMNS)
    report.finish()
    print(f"Figure: {draw_profiles([out], out)}")
