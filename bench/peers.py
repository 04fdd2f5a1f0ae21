"""`bench peers`: real workloads on kshot, tuned transformers, lm-evaluation-harness and CTranslate2."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch

from kshot.bench import lineups
from kshot.bench.ceilings import measure_ceilings
from kshot.bench.contest import COLUMNS, Contest, Entry, hold, selected
from kshot.bench.hosts import Hosts
from kshot.bench.jobs import DECODER, ENCODER, Job, Prompts, Sample, scaled
from kshot.bench.models import save_classifier
from kshot.bench.report import Report
from kshot.bench.workloads import Workloads
from kshot.engine.files import locate
from kshot.kernels.backends import choose_device

PEERS = {  # each one's package
    "transformers": "transformers",
    "transformers-grouped": "transformers",
    "lm-eval": "lm_eval",
    "ctranslate2": "ctranslate2",
}
TOLERANCES = {"cpu": 0.01, "cuda": 0.25}  # on a GPU the peers' fp16 logits are themselves that coarse
GPU_SIZE = 20  # times the items
HARNESS_SHOTS = 16
HARNESS_TOKENS = 500  # in such a prompt, roughly
TRAINING_ITEMS = 2048


class Contests:
    """Makes each workload's contest. `folder` holds the checkpoints that are made for them."""

    def __init__(self, workloads: Workloads, size: float, encoder: str, peers: Sequence[str], folder: Path) -> None:
        self.workloads, self.size, self.peers = workloads, size, peers
        self._encoder, self._folder = encoder, folder
        self._conversions: dict[str, str] = {}

    @cached_property
    def classifier(self) -> Path:
        return save_classifier(self._encoder, self._folder / "classifier")

    def prompting(self, job: Prompts, harness: bool = True) -> Contest:
        entries = lineups.prompting(job, self.size)
        if harness:
            passes = bool(job.new_tokens) + len({tuple(ids[:-1]) for ids in job.choice_ids}) or 1
            sample = lineups.sorted_sample(job, self.size, cached=False, passes=passes)
            entries.append(Entry("lm-eval", "harness:Prompting", sample, {"batch_size": len(sample.batches[0])}))
        if all(len(ids) == 1 and not job.new_tokens for ids in job.choice_ids):
            entries += self._ctranslate(job, "ctranslate:Prompting", entries[1].sample)
        return self._contest(job, len(job.ids), entries)

    def harness(self, count: int, fixed: bool) -> Contest:
        job, pace = self.workloads.harness_rows(count, HARNESS_SHOTS, fixed), lineups.PACES[self.workloads.device.type]
        items = len(job.splits["validation"])
        first = min(items, scaled(pace.run_tokens // HARNESS_TOKENS, self.size))
        options = {"batch_size": lineups.batch_size(job.device, [HARNESS_TOKENS])}
        peer = Entry("lm-eval", "harness:WholeTask", Sample([range(first)], items / first), options)
        return self._contest(job, items, [Entry("kshot", "harness:WholeTask", lineups.whole(items)), peer])

    def encoding(self, task: str, count: int) -> Contest:
        job = self.workloads.sequences(self.classifier, task, count)
        entries = lineups.encoding(job, self.size)
        if locate(job.model).config["model_type"] == "bert":
            entries += self._ctranslate(job, "ctranslate:Encoding", entries[1].sample)
        return self._contest(job, len(job.items), entries)

    def training(self, task: str, rows: int) -> Contest:
        job = self.workloads.sequences(self.classifier, task, TRAINING_ITEMS, "train")
        return self._contest(job, len(job.items), lineups.training(job, self.size, rows))

    def _ctranslate(self, job: Job, kind: str, sample: Sample) -> list[Entry]:
        if "ctranslate2" not in self.peers or job.device.type != "cpu":
            return []
        if job.model not in self._conversions:
            from kshot.bench.contenders.ctranslate import convert

            self._conversions[job.model] = convert(job.model, self._folder / f"converted-{len(self._conversions)}")
        return [Entry("ctranslate2", kind, sample, {"converted": self._conversions[job.model]})]

    def _contest(self, job: Job, items: int, entries: list[Entry]) -> Contest:
        chosen = [entries[0], *(entry for entry in entries if entry.name in self.peers)]
        return Contest(job, items, chosen, TOLERANCES[job.device.type])


WORKLOADS: dict[str, Callable[[Contests], Contest]] = {
    "sst2-0": lambda make: make.prompting(make.workloads.labels("sst2", 872)),
    "sst2-16": lambda make: make.prompting(make.workloads.labels("sst2", 872, 16)),
    "mnli-0": lambda make: make.prompting(make.workloads.labels("mnli", 450, 0, "harness")),
    # The harness would read each prompt once for every label, which takes half a minute an example on a CPU.
    "banking77-16": lambda make: make.prompting(make.workloads.labels("banking77", 60, 16), harness=False),
    "squad": lambda make: make.prompting(make.workloads.questions(250)),
    "decode-passages": lambda make: make.prompting(make.workloads.separate_questions(64), harness=False),
    "decode-sentences": lambda make: make.prompting(make.workloads.sentences(160), harness=False),
    "perplexity": lambda make: make.prompting(make.workloads.windows(8)),
    "harness-new": lambda make: make.harness(28, fixed=False),
    "harness-fixed": lambda make: make.harness(400, fixed=True),
    "encode-sst2": lambda make: make.encoding("sst2", 500),
    "encode-mnli": lambda make: make.encoding("mnli", 320),
    "encode-squad": lambda make: make.encoding("squad_v2", 80),
    "train-sst2": lambda make: make.training("sst2", 32),
    "train-mnli": lambda make: make.training("mnli", 32),
    "train-squad": lambda make: make.training("squad_v2", 8),
}


def installed(asked: Sequence[str]) -> list[str]:
    peers = [peer for peer in asked if find_spec(PEERS[peer])]
    if missing := [peer for peer in asked if peer not in peers]:
        print(f"Left out, as not installed: {', '.join(missing)} (pip install 'kshot[peers]')")
    return peers


def add_contest(report: Report, name: str, contest: Contest, repeats: int, one_process: bool) -> None:
    """The ceilings are measured for each, as a shared machine's speed drifts."""
    ceilings = measure_ceilings(contest.job.device)
    notes = {"threads": torch.get_num_threads(), "ceilings": asdict(ceilings)}
    with Hosts(one_process) as hosts:
        rows = hold(name, replace(contest, notes=notes), hosts, repeats, ceilings)
    report.add("contests", f"{name}: {contest.items:,} items\n{ceilings}", rows, COLUMNS)


def run(
    out: Path,
    only: Sequence[str] | None = None,
    against: Sequence[str] | None = None,
    repeats: int = 3,
    size: float = 1.0,
    model: str = DECODER,
    encoder: str = ENCODER,
    data: str | None = None,
    precision: str = "auto",
    device: str = "auto",
    one_process: bool = False,
) -> None:
    names, where = selected(WORKLOADS, only, "workload"), choose_device(device)
    peers = installed(selected(PEERS, against, "peer"))
    names = [name for name in names if find_spec("lm_eval") or not name.startswith("harness")]
    workloads = Workloads(model, where, precision, size, data)
    if where.type == "cuda":
        workloads = replace(workloads, size=GPU_SIZE * size)
    report = Report(out, where, model=model, encoder=encoder, size=size, repeats=repeats)
    with tempfile.TemporaryDirectory() as folder:
        contests = Contests(workloads, size, encoder, peers, Path(folder))
        for name in names:
            add_contest(report, name, WORKLOADS[name](contests), repeats, one_process)
    report.finish()
