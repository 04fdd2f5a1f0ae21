"""`bench gpu`: kernels, scoring, decoding and training beside transformers, on random weights and token workloads."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from kshot.bench import lineups, synthetic
from kshot.bench.ceilings import measure_ceilings
from kshot.bench.contest import COLUMNS, Contest, Entry, hold, selected
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import Job, scaled
from kshot.bench.kernels import add_kernels
from kshot.bench.models import save_random
from kshot.bench.report import Report
from kshot.engine.files import locate
from kshot.errors import KshotError
from kshot.kernels.backends import choose_device, fastest_precision

CONTEXT = 1024
NEW_TOKENS = 32
SINGLE_ITEMS = 101  # the first warms up
TOLERANCE = 0.05  # training's bf16 is the coarsest
TINY_SIZE = 0.002


@dataclass(frozen=True)
class Contests:
    folder: Path
    device: torch.device
    size: float
    tiny: bool

    @cached_property
    def decoder(self) -> Job:
        return Job(str(save_random("gpt2", self.folder / "gpt2", self.tiny)), self.device, "auto")

    @cached_property
    def encoder(self) -> Job:
        return Job(str(save_random("bert", self.folder / "bert", self.tiny)), self.device, "auto")

    def scoring(self, task: str, count: int, shots: int) -> Contest:
        job, used = synthetic.scoring(
            self.decoder, _drawn(task, self.decoder), scaled(count, self.size), shots, CONTEXT
        )
        entries = lineups.prompting(job, self.size)
        if used:
            sample = lineups.sorted_sample(job, self.size, cached=False)
            entries.append(Entry("transformers-whole", "tuned:Prompting", sample, {"cached": False}))
        return Contest(job, len(job.ids), entries, TOLERANCE, SINGLE_ITEMS, {"shots": used})

    def decoding(self, task: str, count: int, sharing: bool) -> Contest:
        new = 4 if self.tiny else NEW_TOKENS
        job = synthetic.decoding(self.decoder, _drawn(task, self.decoder), scaled(count, self.size), new, sharing)
        entries = lineups.prompting(job, self.size / 2)
        return Contest(job, len(job.ids), entries, TOLERANCE, 6)

    def encoding(self, task: str, count: int) -> Contest:
        job = synthetic.sequences(self.encoder, _drawn(task, self.encoder), scaled(count, self.size))
        return Contest(job, len(job.items), lineups.encoding(job, self.size), TOLERANCE, SINGLE_ITEMS)

    def training(self, task: str, count: int) -> Contest:
        """Steps of 32 are bound by launches on a GPU, so a run is far fewer tokens than one of inference."""
        job = synthetic.sequences(self.encoder, _drawn(task, self.encoder), scaled(count, self.size))
        return Contest(job, len(job.items), lineups.training(job, self.size / 4, 32), TOLERANCE)


def _drawn(task: str, base: Job) -> synthetic.Drawn:
    return synthetic.Drawn(task, locate(base.model).config["vocab_size"])


WORKLOADS: dict[str, Callable[[Contests], Contest]] = {
    **{f"sst2-{k}": partial(Contests.scoring, task="sst2", count=8720, shots=k) for k in (0, 4, 16, 32)},
    "mnli-16": partial(Contests.scoring, task="mnli", count=9815, shots=16),
    "decode-squad": partial(Contests.decoding, task="squad", count=4096, sharing=True),
    "decode-unshared": partial(Contests.decoding, task="sst2", count=4096, sharing=False),
    "encode-mnli": partial(Contests.encoding, task="mnli", count=9815),
    "train-sst2": partial(Contests.training, task="sst2", count=4096),
    "train-squad": partial(Contests.training, task="squad", count=4096),
}


def run(
    out: Path,
    device: str = "auto",
    only: Sequence[str] | None = None,
    repeats: int = 3,
    size: float = 1.0,
    tiny: bool = False,
) -> None:
    names, where = selected(["kernels", *WORKLOADS], only, "workload"), choose_device(device)
    if where.type != "cuda" and not tiny:
        raise KshotError("this benchmark needs a GPU: on a CPU run `bench peers`, or try this one with --tiny")
    with torch.cuda.device(where) if where.type == "cuda" else nullcontext():
        ceilings = measure_ceilings(where, tiny)
        report = Report(out, where, size=size, repeats=repeats, tiny=tiny, ceilings=asdict(ceilings))
        print(ceilings)
        if "kernels" in names:
            add_kernels(report, where, fastest_precision(where), ceilings, tiny)
        torch.cuda.empty_cache()
    # A process serves the contender of its name throughout, as starting one on a GPU takes longer than a workload.
    with tempfile.TemporaryDirectory() as folder, Hosts(one_process=where.type == "cpu") as hosts:
        contests = Contests(Path(folder), where, size * TINY_SIZE if tiny else size, tiny)
        for name in (name for name in names if name in WORKLOADS):
            contest = WORKLOADS[name](contests)
            rows = hold(name, contest, hosts, repeats, ceilings)
            report.add("contests", f"{name}: {contest.items:,} items", rows, COLUMNS)
    report.finish()
