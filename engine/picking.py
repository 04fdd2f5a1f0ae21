"""Chooses each decoding row's next token, and says when the row is finished."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kshot.engine.spans import Span
from kshot.engine.tokens import Tokens, unpack_ids
from kshot.errors import KshotError
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import upload
from kshot.kernels.twins import TorchOps

SAMPLED_ROWS = {"cpu": 32, "cuda": 512}  # at a time: sampling needs each row's logits


@dataclass(slots=True)
class Row:
    """One output in the making."""

    prompt: bytes
    span: Span | None = None
    random: np.random.Generator | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str | None = None  # set when it is finished
    truncated: bool = False
    place: int = -1  # in the tree
    slot: int = -1  # of its last stored token


@dataclass(frozen=True)
class Picker:
    """The settings of one call to `generate`."""

    tokens: Tokens
    max_new_tokens: int
    stop: tuple[str, ...]
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int
    _harmless: set[int] = field(default_factory=set, init=False)  # tokens met so far that can end no text

    def __post_init__(self) -> None:
        problems = {
            "max_new_tokens must be at least 1": self.max_new_tokens < 1,
            "a stop string is empty": not all(self.stop),
            "temperature must be 0 or more": not 0 <= self.temperature < np.inf,
            "top_k must be at least 1": self.top_k is not None and self.top_k < 1,
            "top_p must be above 0 and at most 1": self.top_p is not None and not 0 < self.top_p <= 1,
            "top_k and top_p need a temperature above 0": not self.temperature and bool(self.top_k or self.top_p),
            "seed must be 0 or more": self.seed < 0,
        }
        for problem, found in problems.items():
            if found:
                raise KshotError(problem)

    def rows(self, prompts: Sequence[bytes], passages: Sequence[str] | None, seen: Counter[int]) -> list[Row]:
        """A row's random numbers depend on the seed, its prompt, and how often that prompt has been `seen`."""
        rows = [Row(prompt) for prompt in prompts]
        if passages is not None:
            spans = {passage: Span.over(passage, self.tokens) for passage in set(passages)}
            for row, passage in zip(rows, passages, strict=True):
                row.span = spans[passage]
        if self.temperature:
            for row in rows:
                content = zlib.crc32(row.prompt)
                row.random = np.random.default_rng([self.seed, content, seen[content]])
                seen[content] += 1
        return rows

    def extend(self, rows: Sequence[Row], ops: TorchOps, vocabulary: Vocabulary, hidden: Tensor) -> None:
        """Adds a token to each row, from its hidden state."""
        pick = self._within_spans if rows[0].span else self._sampled if self.temperature else self._greedy
        tokens, logprobs = pick(rows, ops, vocabulary, hidden)
        harmless = self._harmless
        harmless.update(token for token in set(tokens) - harmless if not self._may_stop(token))
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            if row.span or token not in harmless:
                row.text = self._stopped_text(row)
            if len(row.tokens) == self.max_new_tokens and row.text is None:
                row.text, row.truncated = row.span.text() if row.span else self.tokens.decode(row.tokens), True

    def _greedy(self, rows: Sequence[Row], ops: TorchOps, vocabulary: Vocabulary, hidden: Tensor) -> tuple[list, list]:
        none = torch.empty(0, dtype=torch.int32, device=hidden.device)
        scored = ops.score(hidden, vocabulary, none, none)
        return scored.best.tolist(), scored.best_logprob.tolist()

    def _within_spans(
        self, rows: Sequence[Row], ops: TorchOps, vocabulary: Vocabulary, hidden: Tensor
    ) -> tuple[list, list]:
        allowed = [row.span.allowed(self._stop_ids) for row in rows if row.span]
        counts = [len(tokens) for tokens in allowed]
        targets = upload([np.repeat(np.arange(len(rows)), counts), np.concatenate(allowed)], hidden.device)
        logprobs = np.split(ops.score(hidden, vocabulary, *targets).targets.cpu().numpy(), np.cumsum(counts)[:-1])
        picked = [tokens[scores.argmax()] for tokens, scores in zip(allowed, logprobs, strict=True)]
        return picked, [float(scores.max()) for scores in logprobs]

    def _sampled(self, rows: Sequence[Row], ops: TorchOps, vocabulary: Vocabulary, hidden: Tensor) -> tuple[list, list]:
        tokens, logprobs, generators = [], [], [row.random for row in rows if row.random]
        block = SAMPLED_ROWS[hidden.device.type]
        for start in range(0, len(rows), block):
            model = ops.logits(hidden[start : start + block], vocabulary).log_softmax(1)
            top, candidates = model.topk(min(self.top_k, model.shape[1])) if self.top_k else (model, None)
            token = self._drawn((top / self.temperature).softmax(1), generators[start : start + block])
            token = token if candidates is None else candidates.gather(1, token)
            tokens += token[:, 0].tolist()
            logprobs += model.gather(1, token)[:, 0].tolist()
        return tokens, logprobs

    def _drawn(self, weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
        """[rows, 1]: a column for each row of probabilities, which it overwrites.

        Top-p needs no sorting: where the likelier columns already hold that mass, the row draws again among them.
        """
        draws = torch.tensor([[1 - generator.random()] for generator in generators], device=weights.device)
        totals = weights.cumsum(1)
        columns = torch.searchsorted(totals, draws * totals[:, -1:]).clamp(max=totals.shape[1] - 1)
        if self.top_p:
            weights.masked_fill_(weights <= weights.gather(1, columns), 0)
            if again := (weights.sum(1) >= self.top_p).nonzero()[:, 0].tolist():
                columns[again] = self._drawn(weights[again], [generators[i] for i in again])
        return columns

    @cached_property
    def _stop_ids(self) -> list[int]:
        """The tokens that end a span. Each stop string is tokenised as it would be after a word."""
        requests = self.tokens.requests(["a"], [self.stop])
        return sorted({*self.tokens.ends, *(int(unpack_ids(stop)[0]) for _, stop in requests)})

    @cached_property
    def _window(self) -> int:
        """Enough tokens to hold any stop string, and a character that they begin inside."""
        return max(len(stop.encode()) for stop in self.stop) + 4

    def _may_stop(self, token: int) -> bool:
        """Whether it is an end token, or may hold a stop string's last character or some of that one's bytes."""
        # Alone it may lose a leading space, and doubled its bytes may join into a character.
        text = self.tokens.decode([token]) + self.tokens.decode([token] * 2) if self.stop else ""
        return token in self.tokens.ends or "\ufffd" in text or any(stop[-1] in text for stop in self.stop)

    def _stopped_text(self, row: Row) -> str | None:
        token = row.tokens[-1]
        if row.span:
            if token in self._stop_ids or np.isnan(row.logprobs[-1]):
                return row.span.text()
            row.span = row.span.followed_by(token)
            return None
        if token in self.tokens.ends:
            return self.tokens.decode(row.tokens[:-1])
        recent = self.tokens.decode(row.tokens[-self._window :])
        if not any(stop in recent for stop in self.stop):
            return None
        text = self.tokens.decode(row.tokens)
        found = [text.index(stop) for stop in self.stop if stop in text]
        return text[: min(found)] if found else None
