"""Inference without decoding: labels, answer spans and masked words, from sequences packed under a token budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kshot.engine.answers import Answer, Candidates, candidates
from kshot.engine.checkpoint import load_parameters
from kshot.engine.config import read_config
from kshot.engine.files import ModelFiles, locate
from kshot.engine.framing import Framer, Reading, Texts
from kshot.engine.heads import Head, head_layers, label_logits, span_logits, summary_rows, word_states
from kshot.engine.packing import Item, lengths_of, pack, under_budget
from kshot.engine.precision import Precision
from kshot.engine.stack import Stack
from kshot.errors import KshotError
from kshot.kernels.backends import choose_device
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import PAGE, Ints, upload
from kshot.kernels.strict import strict_products
from kshot.kernels.twins import TorchOps

TOKEN_BUDGETS = {"cpu": 1024, "cuda": 16384}
KIND = "labels"  # of work, for `Precision`
HEAD_NAMES = {"classifier": "classification", "span": "question-answering", "mask": "masked-language-model"}

T = TypeVar("T")
Floats = NDArray[np.floating]
Progress = Callable[[int], object]
Rule = Callable[[Floats], Floats]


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
        if token_budget is not None and token_budget < 1:
            raise KshotError(f"the token budget is {token_budget}: give 1 or more")
        self.stack, self.head, self.device, self.context = stack, head, stack.device, stack.config.context
        self.precision = Precision(self.device, precision) if isinstance(precision, str) else precision
        self.token_budget = token_budget or TOKEN_BUDGETS[self.device.type]
        self.files: ModelFiles | None = None
        self.labels: list[str] = []  # the checkpoint's names for the classifier's outputs
        self._scratch: Tensor | None = None
        self._tokens = 0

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
        config = read_config(source, layers)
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

        def compute(ops: TorchOps, chosen: Sequence[Item]) -> Iterator[Floats]:
            for part in under_budget(lengths := lengths_of(chosen), self.token_budget):
                hidden = self._hidden(ops, chosen[part], summary_rows(lengths[part], self.stack.config.causal))
                yield from label_logits(self.stack, hidden).log_softmax(1).cpu().numpy()

        scores = self._checked(items, Item.content, compute, np.stack, 1, progress)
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
        found = self.read(self.framer.readings(questions, passages, max_tokens, stride), progress)
        return [each.answer(passage) for each, passage in zip(found, passages, strict=True)]

    def read(self, readings: Sequence[Reading], progress: Progress | None = None) -> list[Candidates]:
        self._require("span")

        def logits(ops: TorchOps, items: Sequence[Item]) -> Iterator[Floats]:
            for part in under_budget(lengths := lengths_of(items), self.token_budget):
                yield from span_logits(self.stack, self._hidden(ops, items[part]), lengths[part]).cpu().numpy()

        def compute(ops: TorchOps, chosen: Sequence[Reading]) -> Iterator[Candidates]:
            windows = logits(ops, [window.item for reading in chosen for window in reading.windows])
            return (candidates(reading, [*islice(windows, len(reading.windows))]) for reading in chosen)

        def scores(found: list[Candidates]) -> Floats:
            return np.stack([each.logprobs for each in found])

        return self._checked(readings, lambda reading: reading.windows[0].item.content(), compute, scores, 2, progress)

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
        counts = np.unique(sizes).tolist()  # one sequence serves all the choices of a length

        def compute(ops: TorchOps, chosen: Sequence[tuple[Ints, Ints]]) -> Iterator[Floats]:
            lengths = np.array([len(before) + len(after) + counts[-1] for before, after in chosen])
            for part in under_budget(lengths, self.token_budget):
                scores = np.empty((len(chosen[part]), len(words)))
                for count in counts:
                    scores[:, sizes == count] = self._fill(
                        ops, chosen[part], np.stack([w for w in words if len(w) == count])
                    )
                yield from scores

        ids = self.framer.ids([part for text in texts for part in text])
        parts = list(zip(ids[::2], ids[1::2], strict=True))
        scores = self._checked(parts, b"".join, compute, np.stack, sizes, progress, rules, exact)
        return np.array(scores).reshape(len(texts), len(words))

    def reset(self) -> None:
        """Forgets the counts and the precision's statistics."""
        self.precision.reset()
        self._tokens = 0
        if self.files:
            self.framer.truncated = 0

    def warm_up(self) -> None:
        """Packs the weights, compiles the kernels and opens the tokeniser, so that the first real call does not."""
        ops = self.precision.ops(KIND)
        with torch.no_grad(), strict_products(self.device):
            hidden = self._hidden(ops, [self._probe()], None if self.head == "span" else np.array([0]))
            if self.head == "mask":
                (zero,) = upload([np.array([0])], self.device)
                ops.score(hidden, self._vocabulary, zero, zero)
        self.reset()

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.files and self.files.name,
            "revision": self.files and self.files.revision,
            "device": str(self.device),
            "layers": self.stack.config.layers,
            **self.precision.describe(),
            "token_budget": self.token_budget,
            "tokens_computed": self._tokens,
            "truncated_texts": self.framer.truncated if self.files else 0,
        }

    def _require(self, head: Head) -> None:
        if head != self.head:
            raise KshotError(f"this encoder has a {HEAD_NAMES[self.head]} head: load it with head={head!r}")

    def _checked(
        self,
        inputs: Sequence[Any],
        content: Callable[[Any], bytes],
        compute: Callable[[TorchOps, Sequence[Any]], Iterator[T]],
        scores: Callable[[list[T]], Floats],
        tokens: Any,
        progress: Progress | None,
        rules: Sequence[Rule] = (),
        exact: bool = False,
    ) -> list[T]:
        """`compute`'s result for each input, within the precision's bound and with near ties settled in fp32.

        `scores` gives results' log-probabilities [input, choice], each the sum of `tokens` terms.
        """
        precision, results = self.precision, []

        def on(ops: TorchOps, rows: Ints) -> list[T]:
            return list(compute(ops, [inputs[row] for row in rows]))

        with torch.no_grad(), strict_products(self.device):
            for result in compute(precision.exact if exact else precision.ops(KIND), inputs):
                results.append(result)
                if progress:
                    progress(1)
            if exact or not results or not precision.checks(KIND):
                return results
            fast = scores(results)
            if len(rows := precision.sample(KIND, [content(each) for each in inputs])):
                right = scores(on(precision.exact, rows))
                errors = np.subtract(fast[rows], right, out=np.zeros_like(right), where=right != -np.inf) / tokens
                if not precision.accept(KIND, errors, len(rows)):
                    return list(compute(precision.exact, inputs))
            ties = [precision.near_ties(KIND, view, tokens).any(1) for view in [fast, *(rule(fast) for rule in rules)]]
            rows = np.flatnonzero(np.any(ties, axis=0) | np.isnan(fast).any(1))
            for row, result in zip(rows, on(precision.exact, rows), strict=True):
                results[row] = result
            precision.rescored_rows += len(rows)
        return results

    def _hidden(self, ops: TorchOps, items: Sequence[Item], rows: Ints | None = None) -> Tensor:
        config, lengths = self.stack.config, lengths_of(items)
        if not 0 < lengths.min() <= lengths.max() <= self.context:
            raise KshotError(f"a sequence must have from 1 to {self.context} tokens for this model: shorten the text")
        self._tokens += int(lengths.sum())
        cache = None
        if ops is not self.precision.exact:  # no layer reads another's keys, so one cache serves them all
            pages = max(int(lengths.sum()), self.token_budget) // PAGE + 1
            if self._scratch is None or len(self._scratch) < pages:
                self._scratch = ops.new_cache(pages, config.kv_heads, config.head_dim)
            cache = self._scratch
        return self.stack.forward(ops, pack(items, config.causal, ops, rows), [cache] * config.layers)

    def _fill(self, ops: TorchOps, texts: Sequence[tuple[Ints, Ints]], words: Ints) -> Floats:
        """[text, word] for words [word, tokens] of one length."""
        count = words.shape[1]
        masks = np.full(count, self.framer.tokenizer.mask_token_id)
        items = [self.framer.frame(np.concatenate([before, masks, after])) for before, after in texts]
        firsts = summary_rows(lengths_of(items), causal=False) + self.framer.position(masks)
        places = (firsts + [len(before) for before, _ in texts])[:, None] + np.arange(count)
        hidden = word_states(self.stack, ops, self._hidden(ops, items, places.ravel()))
        rows, tokens = np.broadcast_arrays(np.arange(places.size).reshape(-1, count, 1), words.T)
        scored = ops.score(hidden, self._vocabulary, *upload([rows.ravel(), tokens.ravel()], self.device))
        return scored.targets.view(rows.shape).sum(1).cpu().numpy()

    def _probe(self) -> Item:
        """Tokens from all over the vocabulary."""
        size = len(self.stack.parameters["tokens.weight"])
        return Item(np.linspace(0, size - 1, min(32, self.context)).astype(np.int32))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        ops, layer = self.precision.exact, self.stack.linear("vocabulary")
        centre = word_states(self.stack, ops, self._hidden(ops, [self._probe()])).mean(0)
        return Vocabulary(layer.weight, layer.bias, centre)
