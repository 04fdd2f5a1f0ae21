"""`bench sweep`: sizes, models and thread counts that nothing was tuned to, from Python and from the command line."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kshot.bench import commands
from kshot.bench.contest import Contest, selected
from kshot.bench.jobs import DECODER, ENCODER
from kshot.bench.peers import Contests, add_contest, installed
from kshot.bench.report import Report
from kshot.bench.workloads import Workloads
from kshot.kernels.backends import choose_device

PEERS = ("transformers", "ctranslate2")  # the harness is the slowest in every workload of `peers`
LLAMA, NEOX = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
SINGLE_ITEMS = 31


def _rte(make: Contests, count: int = 120) -> Contest:
    return make.prompting(make.workloads.labels("rte", count, 4))


def _encoded(make: Contests, count: int = 120) -> Contest:
    return make.encoding("rte", count)


@dataclass(frozen=True)
class Case:
    contest: Callable[[Contests], Contest]
    model: str | None = None  # None for the command's
    encoder: str | None = None
    threads: int | None = None
    once: bool = False  # it is too long to repeat


CASES = {
    "one-prompt": Case(lambda make: replace(_rte(make, SINGLE_ITEMS), single_items=SINGLE_ITEMS)),
    "five-tokens": Case(lambda make: make.prompting(make.workloads.excerpts(1000, 5))),
    "100000-prompts": Case(lambda make: make.prompting(make.workloads.excerpts(100_000, 5)), once=True),
    "full-context": Case(lambda make: make.prompting(make.workloads.excerpts(12, 1020))),
    "shared-shots": Case(_rte),
    "own-shots": Case(lambda make: make.prompting(make.workloads.own_shots("rte", 30, 4))),
    "77-labels": Case(lambda make: make.prompting(make.workloads.labels("banking77", 50))),
    "one-thread": Case(lambda make: _rte(make, 60), threads=1),
    "llama": Case(lambda make: _rte(make, 80), LLAMA),
    "llama-decoding": Case(lambda make: make.prompting(make.workloads.sentences(96)), LLAMA),
    "neox": Case(_rte, NEOX),
    "bert": Case(lambda make: replace(_encoded(make), single_items=SINGLE_ITEMS)),
    "bert-one-thread": Case(lambda make: _encoded(make, 60), threads=1),
    "distilbert": Case(_encoded, encoder="distilbert/distilbert-base-uncased"),
    "roberta": Case(_encoded, encoder="FacebookAI/roberta-base"),
}


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(
    out: Path,
    only: Sequence[str] | None = None,
    repeats: int = 3,
    size: float = 1.0,
    model: str = DECODER,
    encoder: str = ENCODER,
    data: str | None = None,
    device: str = "auto",
    one_process: bool = False,
) -> None:
    names, where, peers = selected([*CASES, "commands"], only, "case"), choose_device(device), installed(PEERS)
    report = Report(out, where, model=model, encoder=encoder, size=size, repeats=repeats)
    for name, case in ((name, CASES[name]) for name in names if name in CASES):
        with _threads(case.threads), tempfile.TemporaryDirectory() as folder:
            workloads = Workloads(case.model or model, where, size=size, data=data)
            contest = case.contest(Contests(workloads, size, case.encoder or encoder, peers, Path(folder)))
            add_contest(report, name, contest, 1 if case.once else repeats, one_process)
    if "commands" in names:
        rows = commands.measure(Workloads(model, where, size=size, data=data), repeats)
        report.add("commands", "Commands, each in a new process", rows, commands.COLUMNS)
    report.finish()
