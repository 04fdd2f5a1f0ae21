"""Inference without decoding: labels, answer spans and masked words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kshot.engine.answers import Answer, Candidates, candidates
from kshot.engine.checkpoint import load_parameters
from kshot.engine.files import ModelFiles, locate
from kshot.engine.framing import Framer, Reading, Texts
from kshot.engine.heads import Head, head_layers, label_logits, span_logits, stack_config, summary_places, word_states
from kshot.engine.packing import Extents, Item, lengths_of
from kshot.engine.passes import KIND, Floats, Passes, Progress, Rule, Work
from kshot.engine.precision import Precision
from kshot.engine.stack import Stack
from kshot.errors import KshotError
from kshot.kernels.backends import choose_device
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import Ints, upload
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

HEAD_NAMES = {"classifier": "classification", "span": "question-answering", "mask": "masked-language-model"}
PROBE_TOKENS = 80  # enough for the kernels that a GPU uses on large inputs


class Encoder:
    """A stack with one head. A decoder may have a classifier, which reads its last token.

    Built directly from a `Stack`, it takes `Item`s of token ids. `load` gives one that takes text too.
    """

    def __init__(
        self,
        stack: Stack,
        head: Head = "classifier",
        precision: str | Precision = "auto",
        token_budget: int | None = None,
    ) -> None:
        self.stack, self.head, self.device, self.context = stack, head, stack.device, stack.config.context
        self.precision = Precision(self.device, precision) if isinstance(precision, str) else precision
        self.files: ModelFiles | None = None
        self.labels: list[str] = []  # the checkpoint's names for the classifier's outputs
        self._passes = Passes(stack, self.precision, token_budget)

    @classmethod
    def load(
        cls,
        name: str | Path,
        head: Head = "classifier",
        device: str | torch.device = "auto",
        precision: str = "auto",
        layers: int | None = None,
        token_budget: int | None = None,
    ) -> Encoder:
        files = locate(name)
        source = files.transformers_config()
        config = stack_config(source, layers)
        wanted = head_layers(config, head)
        parameters = load_parameters(files, config, wanted, choose_device(device))
        if any(f"{layer}.weight" not in parameters for layer in wanted):
            fix = "name a pretrained encoder" if head == "mask" else "fine-tune it, or name a checkpoint that has one"
            raise KshotError(f"{name} has no {HEAD_NAMES[head]} head: {fix}")
        encoder = cls(Stack(config, parameters), head, precision, token_budget)
        encoder.files, encoder.labels = files, [str(source.id2label[i]) for i in sorted(source.id2label)]
        return encoder

    @cached_property
    def framer(self) -> Framer:
        if self.files is None:
            raise KshotError("this encoder has no tokeniser: give it token ids, or make it with Encoder.load")
        return Framer(self.files.tokenizer(), self.context)

    def classify(self, texts: Texts, max_tokens: int | None = None, progress: Progress | None = None) -> Floats:
        """Log-probabilities [text, label] for texts or pairs."""
        return self.classify_items(self.framer.texts(texts, max_tokens), progress)

    def classify_items(self, items: Sequence[Item], progress: Progress | None = None) -> Floats:
        self._require("classifier")
        scores = self._passes.checked(Work(self._labels, Item.content, np.stack), items, progress)
        return np.array(scores, np.float64).reshape(len(items), len(self.stack.parameters["classifier.weight"]))

    def answer(
        self,
        questions: Sequence[str],
        passages: Sequence[str],
        max_tokens: int | None = None,
        stride: int | None = None,
        progress: Progress | None = None,
    ) -> list[Answer]:
        """Each question's best span of its passage, or no answer. Long passages are read in overlapping windows."""
        self._require("span")
        work = Work(self._spans, Reading.content, lambda found: np.stack([each.logprobs for each in found]), tokens=2)
        found = self._passes.checked(work, self.framer.readings(questions, passages, max_tokens, stride), progress)
        return [each.answer(passage) for each, passage in zip(found, passages, strict=True)]

    def fill(
        self,
        texts: Sequence[tuple[str, str]],
        choices: Sequence[str],
        rules: Sequence[Rule] = (),
        exact: bool = False,
        progress: Progress | None = None,
    ) -> Floats:
        """Log-probabilities [text, choice] of each choice between a text's two parts, summed over its tokens.

        A choice of n tokens fills n masks at once. Rows nearly tied under any of `rules`, which map the result to
        other scores, are computed again in fp32, as all are with `exact`.
        """
        self._require("mask")
        words = self.framer.ids(choices)
        sizes = np.array([len(word) for word in words])
        if not sizes.all() or len({word.tobytes() for word in words}) < len(words):
            raise KshotError("this model reads some labels as empty or as the same tokens: give them other text")
        groups = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]  # one sequence serves each length
        order = np.concatenate(groups).argsort()

        def compute(ops: TorchOps, chosen: Sequence[tuple[Ints, Ints]]) -> Iterator[Floats]:
            rows = [self._words(ops, chosen, np.stack([words[i] for i in group])) for group in groups]
            return (np.concatenate(scores)[order] for scores in zip(*rows, strict=True))

        ids = self.framer.ids([part for text in texts for part in text])
        work = Work(compute, lambda parts: np.concatenate(parts).tobytes(), np.stack, sizes, rules)
        scores = self._passes.checked(work, list(zip(ids[::2], ids[1::2], strict=True)), progress, exact)
        return np.array(scores, np.float64).reshape(len(texts), len(words))

    def reset(self) -> None:
        """Forgets the counts and the precision's statistics, and returns to the first token budget."""
        self._passes.reset()
        if self.files:
            self.framer.truncated = 0

    def warm_up(self) -> None:
        """Packs the weights, compiles the kernels and opens the tokeniser, so that the first real call does not."""
        ops, probe = self.precision.ops(KIND), self._probe()
        with torch.no_grad(), strict_products(self.device):
            for item in (probe, Item(probe.tokens[:2])):
                if self.head == "classifier":
                    list(self._labels(ops, [item]))
                elif self.head == "span":
                    list(self._passes.run(ops, [item], None, self._span_logits))
                else:
                    places = np.arange(len(item.tokens))[None]
                    list(self._passes.run(ops, [item], places, partial(self._word_scores, ops, item.tokens[None])))
        self.reset()

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.files and self.files.name,
            "revision": self.files and self.files.revision,
            "device": str(self.device),
            "layers": self.stack.config.layers,
            **self._passes.describe(),
            "truncated_texts": self.framer.truncated if self.files else 0,
        }

    def _require(self, head: Head) -> None:
        if head != self.head:
            raise KshotError(f"this encoder has a {HEAD_NAMES[self.head]} head: load it with head={head!r}")

    def _labels(self, ops: TorchOps, items: Sequence[Item]) -> Iterator[Floats]:
        places = summary_places(lengths_of(items), self.stack.config.causal)
        return self._passes.run(ops, items, places, lambda hidden, _: label_logits(self.stack, hidden).log_softmax(1))

    def _spans(self, ops: TorchOps, readings: Sequence[Reading]) -> Iterator[Candidates]:
        items = [window.item for reading in readings for window in reading.windows]
        logits = self._passes.run(ops, items, None, self._span_logits)
        return (candidates(reading, [*islice(logits, len(reading.windows))]) for reading in readings)

    def _span_logits(self, hidden: Tensor, lengths: Ints) -> Tensor:
        return span_logits(self.stack, hidden, Extents.of(lengths, self.device))

    def _words(self, ops: TorchOps, texts: Sequence[tuple[Ints, Ints]], words: Ints) -> Iterator[Floats]:
        """Each text's scores for words [word, tokens] of one length."""
        masks = np.full(words.shape[1], self.framer.tokenizer.mask_token_id, np.int32)
        items = [self.framer.frame(np.concatenate([before, masks, after])) for before, after in texts]
        places = np.add.outer([len(before) for before, _ in texts], self.framer.position(masks) + np.arange(len(masks)))
        return self._passes.run(ops, items, places, partial(self._word_scores, ops, words))

    def _word_scores(self, ops: TorchOps, words: Ints, hidden: Tensor, lengths: Ints) -> Tensor:
        """The masks' hidden states [texts * tokens of a word, width] -> [text, word]"""
        rows, tokens = np.broadcast_arrays(np.arange(len(hidden)).reshape(len(lengths), -1, 1), words.T)
        targets = upload([rows.ravel(), tokens.ravel()], self.device)
        scored = ops.score(word_states(self.stack, ops, hidden), self._vocabulary, *targets)
        return scored.targets.view(rows.shape).sum(1)

    def _probe(self) -> Item:
        """Tokens from all over the vocabulary."""
        size = len(self.stack.parameters["tokens.weight"])
        return Item(np.linspace(0, size - 1, min(PROBE_TOKENS, self.context)).astype(np.int32))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        ops, layer = self.precision.exact, self.stack.linear("vocabulary")
        states = self._passes.run(ops, [self._probe()], None, lambda hidden, _: word_states(self.stack, ops, hidden))
        return Vocabulary(layer.weight, layer.bias, torch.from_numpy(np.mean([*states], axis=0)).to(self.device))
