"""Times kshot beside its peers on one job: answers are checked first, and then the runs take turns."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from kshot.bench import hosts as hosted
from kshot.bench.ceilings import Ceilings
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import Answer, Job, Sample
from kshot.bench.report import Columns, Row, spread
from kshot.engine.tokens import common_length
from kshot.errors import KshotError

MOST_DEPARTURES = 0.1  # for each word; a near tie sends a greedy text another way, and a fault does so at once
MEMORY = ("resident_bytes", "allocated_bytes", "reserved_bytes", "nvml_bytes", "nvml_device_bytes")
MEMORY_COLUMNS: Columns = {
    "resident MB": ("resident_bytes", "MB"),
    "allocated MB": ("allocated_bytes", "MB"),
    "NVML MB": ("nvml_bytes", "MB"),
    "whole card MB": ("nvml_device_bytes", "MB"),
}
COLUMNS: Columns = {
    "": ("contender", ""),
    "shots": ("shots", "d"),
    "timed on": ("timed_items", ",d"),
    "items/s": ("items_per_second", ",.2f"),
    "spread": ("spread", ".0%"),
    "kshot's lead": ("lead", ".2f"),
    "of limit": ("share_of_limit", ".0%"),
    "median ms": ("median_ms", ".2f"),
    "p99 ms": ("p99_ms", ".2f"),
    **MEMORY_COLUMNS,
    "difference": ("largest_difference", ".1e"),
    "same answers": ("same_answers", ".0%"),
    "precision": ("precision", ""),
}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # `module:Class` among the contenders
    sample: Sample
    options: dict[str, Any] = field(default_factory=dict)
    job: Job | None = None  # if it is not the contest's


@dataclass(frozen=True)
class Contest:
    job: Job
    items: int
    entries: Sequence[Entry]  # kshot first
    tolerance: float  # between two contenders' log-probabilities, for each token
    single_items: int = 0  # to time one at a time as well
    notes: Row = field(default_factory=dict)  # stored in every row


def selected(names: Iterable[str], patterns: Sequence[str] | None, what: str) -> list[str]:
    """The names that match any of the patterns, or all of them."""
    names = list(names)
    for pattern in patterns or ():
        if not fnmatch.filter(names, pattern):
            raise KshotError(f"no {what} is named {pattern}: choose from {', '.join(names)}")
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, each) for each in patterns)]


def agreement(ours: dict[int, Answer], theirs: dict[int, Answer], tolerance: float) -> Row:
    """How far apart two contenders' answers are, on the items that the second has answered."""
    pairs = [(ours[i], theirs[i]) for i in theirs]
    largest = float(np.abs(np.concatenate([a.logprobs - b.logprobs for a, b in pairs])).max(initial=0.0))
    departures = sum(a.text != b.text for a, b in pairs)
    words = sum(1 + len(a.text[: common_length(a.text, b.text)].split()) for a, b in pairs)
    same = [a.text == b.text and (not a.logprobs.size or a.logprobs.argmax() == b.logprobs.argmax()) for a, b in pairs]
    return {
        "checked_items": len(pairs),
        "largest_difference": largest,
        "same_answers": float(np.mean(same)),
        "agrees": largest <= tolerance and departures <= MOST_DEPARTURES * words,
    }


def hold(name: str, contest: Contest, hosts: Hosts, repeats: int, ceilings: Ceilings) -> list[Row]:
    """A row for each contender. One whose answers are not kshot's gets no rate."""
    entries = contest.entries
    try:
        loads = [hosts[e.name].submit(hosted.load, e.name, e.kind, e.job or contest.job, e.options) for e in entries]
        for load in loads:
            load.result()
        rows = _check(contest, hosts)
        _time(contest, hosts, repeats, rows)
    finally:
        for unload in [hosts[entry.name].submit(hosted.unload, entry.name) for entry in entries[::-1]]:
            unload.result()
    for entry in entries:
        row = rows[entry.name]
        if not row.get("agrees", True):
            row["failure"] = f"{entry.name} and kshot give different answers on {name}"
        else:
            row |= _figures(contest, entry, row, ceilings, hosts.separate)
            if entry is not entries[0]:
                row["lead"] = rows[entries[0].name]["items_per_second"] / row["items_per_second"]
    common = {"workload": name, "items": contest.items} | contest.notes
    return [common | {"contender": each} | row for each, row in rows.items()]


def _ask(hosts: Hosts, entry: Entry, call: Any, *arguments: Any) -> Any:
    return hosts[entry.name].submit(call, entry.name, *arguments).result()


def _check(contest: Contest, hosts: Hosts) -> dict[str, Row]:
    """Compares the first batch of each peer with kshot. This warms them all up, too."""
    ours, *peers = contest.entries
    batches = {peer.name: peer.sample.batches[0][:32] for peer in peers}
    wanted = sorted({i for batch in batches.values() for i in batch}) or ours.sample.batches[0][:4]
    right = _ask(hosts, ours, hosted.check, wanted, ours.sample.batches[-1])
    found = {peer.name: _ask(hosts, peer, hosted.check, batches[peer.name], batches[peer.name]) for peer in peers}
    return {ours.name: {}} | {name: agreement(right, answers, contest.tolerance) for name, answers in found.items()}


def _time(contest: Contest, hosts: Hosts, repeats: int, rows: dict[str, Row]) -> None:
    """Adds each contender's `runs` to its row. The timed runs' answers are compared as well."""
    entries, device = [e for e in contest.entries if rows[e.name].get("agrees", True)], contest.job.device
    found = {}
    for repeat in range(repeats):
        for entry in entries[:: -1 if repeat % 2 else 1]:
            cost, found[entry.name] = _ask(hosts, entry, hosted.timed_run, entry.sample.batches, device)
            rows[entry.name].setdefault("runs", []).append(cost)
    for entry in entries:
        row = rows[entry.name]
        row |= _ask(hosts, entry, hosted.describe, entry.sample.batches)
        if entry is not entries[0] and found[entry.name]:
            row |= agreement(found[entries[0].name], found[entry.name], contest.tolerance)
        if contest.single_items:
            row |= _ask(hosts, entry, hosted.single_items, range(min(contest.single_items, contest.items)), device)


def _figures(contest: Contest, entry: Entry, row: Row, ceilings: Ceilings, separate: bool) -> Row:
    """A sample's time is scaled to the whole job, and the fixed cost is added once."""
    runs, sample = row["runs"], entry.sample
    rates = [contest.items / (run["fixed_seconds"] + sample.scale * run["work_seconds"]) for run in runs]
    figures: Row = {"timed_items": sum(map(len, sample.batches)), "batch_size": max(map(len, sample.batches))}
    figures |= {"scale": sample.scale, "items_per_second": median(rates), "spread": spread(rates)}
    if "operations" in row:
        rate = row["operations"] / median(run["work_seconds"] for run in runs)
        figures["share_of_limit"] = rate / ceilings.limit(row["precision"])
    return figures | (peaks(runs) if separate else {})


def peaks(costs: Sequence[Row]) -> Row:
    """The largest of each memory figure in a meter's costs."""
    return {name: max(cost[name] or 0 for cost in costs) or None for name in MEMORY}
