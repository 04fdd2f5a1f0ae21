"""One metered pass of a prepared method over a split, by one rank or shared among all."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from kshot.engine.heap import trim_heap
from kshot.engine.meters import Meter, latency
from kshot.eval.methods.method import Method, Predictions, Progress
from kshot.eval.running.ranks import Ranks
from kshot.eval.tasks.task import Example

LATENCY_SHARE = 0.02  # of a pass's time, spent on single calls unless their number is given
LATENCY_CALLS = (3, 100)  # the fewest and the most
SUMMED = ("seconds", "energy_joules")  # over ranks, so that a shared pass costs what a lone one does; peaks are maxima


@dataclass(frozen=True)
class Measured:
    predictions: Predictions
    cost: dict[str, Any]
    details: dict[str, Any]


def measure(method: Method, examples: Sequence[Example], ranks: Ranks, progress: Progress) -> Measured:
    """Rows for all the examples, in order, with the variants that look at the whole split."""
    share = ranks.share(examples)
    gathered = ranks.each(lambda: (share, _metered(method, [examples[index] for index in share], progress)))
    parts = [part for _, part in gathered if part]
    order = pd.Index([index for indices, _ in gathered for index in indices]).argsort()
    rows = {
        name: pd.concat([part.predictions.rows[name] for part in parts]).iloc[order].reset_index(drop=True)
        for name in parts[0].predictions.rows
    }
    prompts = [part.predictions.prompts for part in parts if part.predictions.prompts is not None]
    predictions = Predictions(method.finish(rows), pd.concat(prompts) if prompts else None)
    cost = _combined([part.cost for part in parts])
    return Measured(predictions, cost | {"examples_per_second": len(examples) / cost["seconds"]}, parts[0].details)


def single_calls(method: Method, examples: Sequence[Example], seconds: float, calls: int | None) -> dict[str, Any]:
    """Latency on examples given one at a time: `calls` of them, or as many as a small share of `seconds` allows."""
    fewest, most = LATENCY_CALLS if calls is None else (calls, calls)
    if not most or (calls is None and method.task.kind == "perplexity"):
        reason = "no single calls were made; ask for some with --latency-calls"
        figures = dict.fromkeys(("median_ms", "p95_ms", "p99_ms", "warmup_ms"))
        return figures | {"calls": 0, "missing": dict.fromkeys(figures, reason)}
    drawn = iter(random.Random(0).sample(range(len(examples)), min(most + 1, len(examples))))

    def chosen() -> Iterator[int]:
        yield next(drawn)  # warms the prefix that all prompts share
        deadline = time.perf_counter() + LATENCY_SHARE * seconds
        yield from itertools.islice(drawn, fewest)
        yield from itertools.takewhile(lambda _: time.perf_counter() < deadline, drawn)

    method.reset()
    return latency(lambda index: method.predict([examples[index]], lambda count: None), chosen(), method.device)


def _metered(method: Method, examples: Sequence[Example], progress: Progress) -> Measured | None:
    if not examples:
        return None
    method.reset()
    trim_heap()
    with Meter(method.device) as meter:
        predictions = method.predict(examples, progress)
    return Measured(predictions, meter.cost(), method.describe())


def _combined(costs: list[dict[str, Any]]) -> dict[str, Any]:
    if len(costs) == 1:
        return costs[0]
    missing = {name: reason for cost in costs for name, reason in cost["missing"].items()}
    figures = {
        name: None if name in missing else (math.fsum if name in SUMMED else max)([cost[name] for cost in costs])
        for name in costs[0].keys() - {"missing"}
    }
    return figures | {"missing": missing, "ranks": len(costs), "wall_seconds": max(cost["seconds"] for cost in costs)}
