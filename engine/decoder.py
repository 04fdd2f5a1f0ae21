"""`Engine`: scoring and decoding with a causal language model."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kshot.engine.executor import Executor
from kshot.engine.files import ModelFiles, locate
from kshot.engine.generating import generate_texts
from kshot.engine.groups import Ticker
from kshot.engine.models import StackModel, TransformersModel, end_tokens, load_model
from kshot.engine.picking import Picker
from kshot.engine.precision import Precision
from kshot.engine.results import Generation, Progress, Rule, Scores
from kshot.engine.runner import BUDGETS
from kshot.engine.scoring import score_choices
from kshot.engine.tokens import ID_BYTES, Text, Tokens, pack_ids, unpack_ids
from kshot.errors import KshotError
from kshot.kernels.backends import choose_device

LONGEST_LABEL = 64  # characters or ids, on average; longer continuations are running text
WARM_UP_ROWS = 64
ROLLING_WINDOW = 4096  # tokens; the default where the model's context is longer


class Engine:
    """A prompt or continuation is a string, which is plain text, or token ids. Threads take turns."""

    def __init__(
        self,
        model: StackModel | TransformersModel,
        tokens: Tokens,
        precision: Precision,
        token_budget: int | None = None,
        files: ModelFiles | None = None,
    ) -> None:
        self.model, self.tokens, self.precision, self.files = model, tokens, precision, files
        self.device: torch.device = precision.fast.device
        self.context: int = model.context
        if token_budget is not None and token_budget < 1:
            raise KshotError("token_budget must be at least 1")
        if isinstance(model, StackModel):
            precision.confirm(model.stack)
        budget = BUDGETS[self.device.type]
        self.executor = Executor(model, precision, replace(budget, tokens=token_budget or budget.tokens))
        self._lock = threading.RLock()

    @classmethod
    def load(
        cls,
        model: str | Path,
        device: str | torch.device = "auto",
        precision: str = "auto",
        *,
        layers: int | None = None,
        token_budget: int | None = None,
        trust_remote_code: bool = False,
    ) -> Engine:
        """Loads a Hub model or a folder. `layers` keeps its first layers; `token_budget` is the size of a chunk."""
        where = choose_device(device)
        checked, files = Precision(where, precision), locate(model)
        loaded = load_model(files, where, layers, trust_remote_code)
        if isinstance(loaded, TransformersModel):
            if precision not in ("auto", "fp32"):
                raise KshotError(f"{model} runs through transformers, in fp32 only: use the precision auto")
            checked = Precision(where, "fp32", fast=loaded.ops)
        tokens = Tokens(files.tokenizer(trust_remote_code), loaded.size, end_tokens(files))
        return cls(loaded, tokens, checked, token_budget, files)

    def score(
        self,
        prompts: Iterable[Text],
        choices: Sequence[str] | Iterable[Sequence[Text]],
        *,
        rules: Sequence[Rule] = (),
        exact: bool = False,
        progress: Progress | None = None,
    ) -> Scores:
        """The log-probability of each choice after each prompt, as [prompt, choice].

        `choices` is one list of strings for all prompts, or a list for each. Choices that are nearly tied, raw or
        under any of the `rules`, are re-scored in fp32. `exact` computes everything in fp32.
        """
        prompts = _listed(prompts, "prompts")
        listed = _for_each(choices, len(prompts))
        if not all(listed):
            raise KshotError("a prompt has no choices: give each at least one")
        return self._score("labels", prompts, listed, None if exact else rules, progress)

    def loglikelihood(self, pairs: Iterable[tuple[Text, Text]], *, progress: Progress | None = None) -> Scores:
        """The log-probability of each (context, continuation) pair's continuation, as [pair]."""
        pairs = _listed(pairs, "pairs")
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise KshotError("each pair must be (context, continuation)")
        choices = _for_each([[continuation] for _, continuation in pairs], len(pairs))
        kind = "text" if sum(len(listed[0]) for listed in choices) > LONGEST_LABEL * len(pairs) else "labels"
        scores = self._score(kind, [context for context, _ in pairs], choices, (), progress)
        return Scores(*(array.reshape(len(pairs)) for array in vars(scores).values()))

    def rolling(
        self,
        texts: Iterable[Text],
        window: int | None = None,
        stride: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> Scores:
        """The log-probability of each whole text, as [text]. Every token is scored once, the first after a start token.

        The model reads `window` tokens at a time and moves on by `stride`, a whole window by default.
        """
        window = min(self.context, ROLLING_WINDOW) if window is None else window
        stride = window if stride is None else stride
        if not 1 <= stride <= window <= self.context:
            raise KshotError(f"need 1 <= stride ({stride}) <= window ({window}) <= the context ({self.context})")
        texts = _listed(texts, "texts")
        owners, contexts, continuations = [], [], []
        with self._lock:
            for i, text in enumerate(texts):
                ids = unpack_ids(self.tokens.start + self.tokens.plain(text))
                done = len(self.tokens.start) // ID_BYTES
                for end in [*range(max(window, done) + 1, len(ids), stride), len(ids)] if len(ids) > done else []:
                    owners.append(i)
                    contexts.append(ids[max(end - 1 - window, 0) : done])
                    continuations.append([ids[done:end]])
                    done = end
        ticker, finished = Ticker(progress).within(0, len(texts)), 0

        def tell(windows: int) -> None:
            nonlocal finished
            finished += windows
            ticker(finished / len(owners))

        scores = self._score("text", contexts, continuations, (), tell)
        ticker(1.0)
        parts = scores.logprobs, scores.tokens, ~scores.greedy
        logprobs, counts, misses = (np.bincount(np.array(owners, int), part.ravel(), len(texts)) for part in parts)
        return Scores(logprobs.astype(np.float64), counts.astype(np.int64), misses == 0)

    def generate(
        self,
        prompts: Iterable[Text],
        max_new_tokens: int = 32,
        stop: str | Iterable[str] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        spans: Iterable[str] | None = None,
        choices: Sequence[str] | Iterable[Sequence[Text]] | None = None,
        progress: Progress | None = None,
    ) -> list[Generation]:
        """Continues each prompt until a stop string or the model's end token: greedily, unless given a temperature.

        `spans` gives each prompt a passage, of which its output is a span. `choices` are scored in the same pass.
        """
        prompts = _listed(prompts, "prompts")
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        picker = Picker(self.tokens, max_new_tokens, stops, temperature, top_k, top_p, seed)
        passages = None if spans is None else _listed(spans, "spans")
        if passages is not None and (temperature or len(passages) != len(prompts)):
            raise KshotError("spans needs one passage for each prompt, and greedy decoding")
        listed, ticker = _for_each(() if choices is None else choices, len(prompts)), Ticker(progress)
        packed = self.tokens.packed(prompts)
        with self._lock:
            return self.executor.until_done(
                lambda: generate_texts(self.executor, picker, packed, passages, listed, ticker)
            )

    def _score(
        self,
        kind: str,
        prompts: Sequence[Text],
        choices: Sequence[Sequence[Text]],
        rules: Sequence[Rule] | None,
        progress: Progress | None,
    ) -> Scores:
        ticker, packed = Ticker(progress), self.tokens.packed(prompts)
        with self._lock:
            return self.executor.until_done(
                lambda: score_choices(self.executor, self.tokens, kind, packed, choices, rules, ticker)
            )

    def reset(self) -> None:
        """Empties the prefix cache and the counts, so that what comes next costs the same whatever came before."""
        with self._lock:
            self.executor.reset()

    def warm_up(self) -> None:
        """Packs the weights and compiles the kernels, which the first call would otherwise do."""
        request = self.tokens.start * 2, self.tokens.start[:ID_BYTES]
        with self._lock:
            self.executor.until_done(lambda: self.executor.queue(self.precision.fast, [request])())
            if self.device.type == "cuda":
                self.executor.until_done(self._warm_gpu)
            self.reset()

    def _warm_gpu(self) -> None:
        """Scoring many rows, decoding, sampling and the twins each have kernels of their own to compile or load."""
        requests = [(pack_ids([i % self.tokens.size]), pack_ids([0, 0])) for i in range(WARM_UP_ROWS)]
        picker = Picker(self.tokens, 3, (), temperature=1.0, top_k=None, top_p=None, seed=0)
        for ops in (self.precision.fast, self.precision.exact):
            self.executor.queue(ops, requests, picker.rows([self.tokens.start] * 2, None, Counter()), picker)()

    def describe(self) -> dict[str, Any]:
        """What has run since the last `reset`, and how."""
        executor = self.executor
        return {
            "model": self.files and self.files.name,
            "revision": self.files and self.files.revision,
            "layers": self.model.layers,
            "device": str(self.device),
            **self.precision.describe(),
            "token_budget": executor.budget.tokens,
            "out_of_memory": executor.budget != executor.first_budget,
            "tokens_asked": executor.asked,
            "tokens_computed": executor.computed,
        }


def _listed(items: Iterable[Any], name: str) -> list[Any]:
    if isinstance(items, str | bytes):
        raise KshotError(f"{name} must be a list, not one string: put it in [ ]")
    return list(items)


def _for_each(choices: Iterable[Any], prompts: int) -> list[list[Text]]:
    """A list of choices for each prompt."""
    choices = _listed(choices, "choices")
    if all(isinstance(choice, str) for choice in choices):
        return [choices] * prompts
    distinct = {id(listed): listed for listed in choices}
    if not all(isinstance(listed, Iterable) for listed in distinct.values()) or len(choices) != prompts:
        raise KshotError(f"choices must be one list of strings, or a list for each of the {prompts} prompts")
    lists = {key: _listed(listed, "each prompt's choices") for key, listed in distinct.items()}
    if any(not hasattr(choice, "__len__") for listed in lists.values() for choice in listed):
        raise KshotError("a choice must be a string or a list of token ids")
    return [lists[id(listed)] for listed in choices]
