"""Jobs made from the built-in tasks' real data."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kshot.bench.jobs import HarnessRows, Prompts, Sequences, scaled
from kshot.engine.files import locate
from kshot.engine.framing import WINDOW_TOKENS, Framer
from kshot.engine.models import end_tokens
from kshot.engine.tokens import ID_BYTES, Tokens, common_length, unpack_ids
from kshot.eval.tasks.loading import load_task
from kshot.eval.tasks.sampling import demonstrations, limit
from kshot.eval.tasks.task import Example, Task

SEED = 42
NEW_TOKENS = 32
HARNESS_POOL = 2000  # training rows from which the harness draws demonstrations


@dataclass(frozen=True)
class Workloads:
    """Counts of items are multiplied by `size`. Items are a seeded sample of whole passages or premises."""

    model: str
    device: torch.device
    precision: str = "auto"
    size: float = 1.0
    data: str | None = None

    @cached_property
    def tokens(self) -> Tokens:
        files = locate(self.model)
        tokenizer = files.tokenizer()
        return Tokens(tokenizer, len(tokenizer), end_tokens(files))

    @cached_property
    def context(self) -> int:
        return locate(self.model).transformers_config().max_position_embeddings

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        return {}

    def examples(self, name: str, count: int | None = None, split: str | None = None) -> tuple[Task, list[Example]]:
        if name not in self._tasks:
            self._tasks[name] = load_task(name, self.data)
        task = self._tasks[name]
        examples = task.split(split or task.evaluation_splits[0]).examples
        return task, list(limit(examples, count and scaled(count, self.size)))

    def labels(self, name: str, count: int, shots: int = 0, template: str | None = None) -> Prompts:
        """If the longest prompt would not fit, every prompt loses the same last demonstrations."""
        task, examples = self.examples(name, count)
        wording = task.template(template)
        shown, choices = demonstrations(task, examples[:1], shots, SEED)[0], wording.choices(examples[0])
        longest = max(self.tokens.count([wording.query(e) for e in examples])) + max(self.tokens.count(choices))
        while shown and self.tokens.count([wording.prefix(shown)])[0] + longest >= self.context:
            shown = shown[:-1]
        return self._prompts([wording.prompt(example, shown) for example in examples], choices, bool(shown))

    def own_shots(self, name: str, count: int, shots: int) -> Prompts:
        """Each example has demonstrations of its own."""
        task, examples = self.examples(name, count)
        wording = task.template(None)
        texts = [wording.prompt(e, demonstrations(task, [e], shots, SEED + i)[0]) for i, e in enumerate(examples)]
        return self._prompts(texts, wording.choices(examples[0]))

    def excerpts(self, count: int, length: int) -> Prompts:
        """Runs of `length` tokens from all over WikiText-2, each with two words to score."""
        task, examples = self.examples("wikitext2")
        text = "".join(task.template().query(example) for example in examples)
        offsets, length = self.tokens.offsets(text), min(length, self.context - 4)
        starts = random.Random(SEED).sample(range(len(offsets) - length), scaled(count, self.size))
        texts = [text[offsets[start, 0] : offsets[start + length - 1, 1]].rstrip() or "." for start in starts]
        return self._prompts(texts, [" the", " a"], room=self.context)

    def questions(self, count: int) -> Prompts:
        """SQuAD as lm-evaluation-harness asks it: an answer is generated, and " unanswerable" is scored."""
        task, examples = self.examples("squad_v2", count)
        wording = task.template("harness")
        job = self._prompts([wording.prompt(example) for example in examples], wording.choices(examples[0]))
        return replace(job, new_tokens=NEW_TOKENS, stop=wording.stop)

    def separate_questions(self, count: int) -> Prompts:
        """One question on each passage, so that the prompts share nothing."""
        task, examples = self.examples("squad_v2")
        wording, passages = task.template("short"), {example.group: example for example in examples}.values()
        job = self._prompts(self._typical([wording.prompt(example) for example in passages], count))
        return replace(job, new_tokens=NEW_TOKENS, stop=wording.stop)

    def sentences(self, count: int) -> Prompts:
        """Short prompts with no stop string, so that decoding is most of the work."""
        texts = [example.fields["sentence"].strip(" .") for example in self.examples("sst2")[1]]
        return replace(self._prompts(self._typical(texts, count)), new_tokens=NEW_TOKENS)

    def windows(self, count: int) -> Prompts:
        """The opening of each article, as much as fills the context."""
        task, examples = self.examples("wikitext2", count)
        texts = [task.template().query(example) for example in examples]
        texts = [text[: self.tokens.offsets(text)[: min(self.context, 1024) - 4][-1, 1]] for text in texts]
        ids = [unpack_ids(self.tokens.start + self.tokens.plain(text)).tolist() for text in texts]
        return Prompts(self.model, self.device, self.precision, texts, ids)

    def harness_rows(self, count: int, shots: int, fixed: bool) -> HarnessRows:
        task, examples = self.examples("sst2", count)
        splits = {"validation": examples, "train": list(limit(task.split("train").examples, HARNESS_POOL))}
        rows = {name: [{**e.fields, "label": e.label} for e in _shuffled(part)] for name, part in splits.items()}
        changes: dict[str, Any] = {"fewshot_config": {"sampler": "first_n"}} if fixed else {}
        return HarnessRows(self.model, self.device, self.precision, rows, changes | {"num_fewshot": shots})

    def sequences(self, encoder: Path, name: str, count: int, split: str | None = None) -> Sequences:
        """A task's texts for a classifier. A question is read with its passage, and labelled by having an answer."""
        task, examples = self.examples(name, count, split)
        examples, files = _shuffled(examples), locate(encoder)
        fields = task.inputs[::-1] if task.kind == "question" else task.inputs
        texts = [tuple(example.fields[field] for field in fields) for example in examples]
        items = Framer(files.tokenizer(), WINDOW_TOKENS).texts(texts)
        labels = [int(bool(example.answers)) if example.label is None else example.label for example in examples]
        items = [replace(item, target=(label,)) for item, label in zip(items, labels, strict=True)]
        return Sequences(str(encoder), self.device, self.precision, items, texts)

    def _typical(self, texts: list[str], count: int) -> list[str]:
        """Those of middling length. A few of all lengths would pad a peer's batches more than the whole set does."""
        order, count = self.tokens.count(texts).argsort(kind="stable"), scaled(count, self.size)
        return [texts[i] for i in sorted(order[max(len(texts) - count, 0) // 2 :][:count])]

    def _prompts(self, texts: list[str], choices: Sequence[str] = (), prefixed: bool = False, room: int = 0) -> Prompts:
        room = room or self.context - NEW_TOKENS * (not prefixed)
        texts = [text for text, count in zip(texts, self.tokens.count(texts), strict=True) if count <= room]
        packed = self.tokens.prompts(texts)
        ids = [unpack_ids(each).tolist() for each in packed]
        requests = self.tokens.requests(texts[:1], [choices])
        endings = [unpack_ids(continuation).tolist() for _, continuation in requests]
        shared = common_length(min(packed)[:-ID_BYTES], max(packed)) // ID_BYTES if prefixed else 0
        return Prompts(self.model, self.device, self.precision, texts, ids, choices, endings, shared)


def _shuffled(examples: list[Example]) -> list[Example]:
    return random.Random(SEED).sample(examples, len(examples))
