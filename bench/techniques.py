"""`bench techniques`: 16-shot SST-2 with reuse, 16-bit arithmetic and the precision check taken away in turn."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from kshot.bench import lineups
from kshot.bench.ceilings import measure_ceilings
from kshot.bench.contest import COLUMNS, Contest, Entry, hold
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import DECODER, padded_sample
from kshot.bench.report import Report
from kshot.bench.workloads import Workloads
from kshot.kernels.backends import choose_device, fastest_precision

SHOTS = 16
EXAMPLES = 400
TOLERANCE = 0.01


def run(
    out: Path, repeats: int = 3, size: float = 1.0, model: str = DECODER, data: str | None = None, device: str = "auto"
) -> None:
    where = choose_device(device)
    job = Workloads(model, where, size=size, data=data).labels("sst2", EXAMPLES, SHOTS)
    ceilings, everything = measure_ceilings(where), lineups.whole(len(job.ids))
    report = Report(out, where, model=model, size=size, repeats=repeats, ceilings=asdict(ceilings))
    alone = padded_sample([len(ids) for ids in job.ids], 1, size * lineups.PACES[where.type].run_tokens / 2)
    entries = [Entry("tree, auto (checked)", "ours:Prompting", everything)]
    for precision in dict.fromkeys([fastest_precision(where), "fp32"]):
        fixed = replace(job, precision=precision)
        entries += [
            Entry(f"tree, {precision}", "ours:Prompting", everything, job=fixed),
            Entry(f"no reuse, {precision}", "ours:Prompting", alone, {"reuse": False}, fixed),
        ]
    with Hosts(one_process=True) as hosts:
        rows = hold("techniques", Contest(job, len(job.ids), entries, TOLERANCE), hosts, repeats, ceilings)
    report.add("contests", f"SST-2, {SHOTS} shots: {len(job.ids):,} items", rows, COLUMNS)
    report.finish()
