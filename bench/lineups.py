"""Who runs each kind of job, with which settings, and on how much of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kshot.bench.contest import Entry
from kshot.bench.jobs import Prompts, Sample, Sequences, in_batches, padded_sample


@dataclass(frozen=True)
class Pace:
    """The sizes that suit transformers on one kind of device."""

    run_tokens: int  # what it computes in a timed run of a few seconds
    batch_tokens: int  # new ones in a batch; more is no faster
    cache_tokens: int  # in a batch's KV cache
    rows: int  # in a batch


PACES = {"cpu": Pace(2800, 640, 6144, 32), "cuda": Pace(600_000, 32_768, 131_072, 256)}
FEWEST_DECODED = 12  # rows in a batch; with fewer, a peer would mostly wait for its weights
TRAINING_COST = 3  # forward passes


def whole(items: int) -> Sample:
    return Sample([range(items)])


def batch_size(device: torch.device, lengths: Sequence[int], cached: int = 0, decoding: bool = False) -> int:
    """Decoding reads all the weights at each step, so it takes as many rows as the cache allows."""
    pace, mean = PACES[device.type], sum(lengths) / len(lengths)
    limits = pace.rows, pace.cache_tokens / (cached + mean), pace.rows if decoding else pace.batch_tokens / mean
    return max(1, int(min(limits)))


def sorted_sample(job: Prompts, size: float, cached: bool = True, passes: int = 1) -> Sample:
    """For a peer that reads each prompt `passes` times, after the shared prefix if it has that `cached`."""
    skipped = job.shared if cached else 0
    extra = job.new_tokens + sum(len(ids) - 1 for ids in job.choice_ids)
    lengths = [len(ids) - skipped + extra for ids in job.ids]
    rows, budget = batch_size(job.device, lengths, skipped, bool(job.new_tokens)), PACES[job.device.type].run_tokens
    if job.new_tokens:  # one batch is all that a run has time for
        rows = min(rows, max(FEWEST_DECODED, round(budget / passes * len(lengths) / sum(lengths))))
    return padded_sample(lengths, rows, size * budget / passes)


def prompting(job: Prompts, size: float) -> list[Entry]:
    passes = 2 if job.new_tokens and job.choices else 1
    return [
        Entry("kshot", "ours:Prompting", whole(len(job.ids))),
        Entry("transformers", "tuned:Prompting", sorted_sample(job, size, passes=passes)),
    ]


def encoding(job: Sequences, size: float) -> list[Entry]:
    lengths = [len(item.tokens) for item in job.items]
    sample = padded_sample(lengths, batch_size(job.device, lengths), size * PACES[job.device.type].run_tokens)
    return [Entry("kshot", "ours:Encoding", whole(len(lengths))), Entry("transformers", "tuned:Encoding", sample)]


def training(job: Sequences, size: float, rows: int) -> list[Entry]:
    """All take steps of `rows` items. Only transformers-grouped has them sorted by length, which changes the recipe."""
    lengths, budget = [len(item.tokens) for item in job.items], size * PACES[job.device.type].run_tokens / TRAINING_COST

    def tokens(batch: Any) -> int:
        return sum(lengths[i] for i in batch)

    return [
        Entry("kshot", "ours:Training", Sample.of(in_batches(range(len(lengths)), rows), tokens, 2 * budget)),
        Entry("transformers", "tuned:Training", padded_sample(lengths, rows, budget, by_length=False)),
        Entry("transformers-grouped", "tuned:Training", padded_sample(lengths, rows, budget)),
    ]
