"""Decodes each prompt's output, and scores its choices in the same pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kshot.engine.executor import Checked, Executor
from kshot.engine.groups import Ticker, sorted_groups
from kshot.engine.picking import Picker, Row
from kshot.engine.results import Generation
from kshot.engine.tokens import ID_BYTES, Prompt, Request, Text, pack_ids, read_tokens, scored_tokens

KIND = "text"


def generate_texts(
    executor: Executor,
    picker: Picker,
    prompts: Sequence[Prompt],
    passages: Sequence[str] | None,
    choices: Sequence[Sequence[Text]],
    ticker: Ticker,
) -> list[Generation]:
    ops, tokens = executor.precision.ops(KIND), picker.tokens
    seen: Counter[int] = Counter()

    def tokenise(group: list[int]) -> tuple[list[Row], list[Request]]:
        texts, listed = [prompts[i] for i in group], [choices[i] for i in group]
        rows = picker.rows(tokens.prompts(texts), None if passages is None else [passages[i] for i in group], seen)
        return rows, tokens.requests(texts, listed) if any(listed) else []

    results: dict[int, Generation] = {}
    for group in sorted_groups(prompts, [1 + len(listed) for listed in choices]):
        rows, requests = tokenise(group)
        lengths = [len(row.prompt) // ID_BYTES + picker.max_new_tokens - 1 for row in rows]
        executor.admit(lengths + read_tokens(requests))
        found = executor.queue(ops, requests, rows, picker, ticker.within(len(results), len(group)))()
        executor.asked -= sum(picker.max_new_tokens - len(row.tokens) for row in rows)
        by_choice = zip(requests, np.split(found.logprobs, np.cumsum(scored_tokens(requests))), strict=False)
        checked, bounds = Checked(), [0]  # each row's output as a request, then its choices
        for i, row in zip(group, rows, strict=True):
            scored = [next(by_choice) for _ in choices[i]]
            checked += [((row.prompt, pack_ids(row.tokens)), np.array(row.logprobs)), *scored]
            bounds.append(len(checked))
            sums = np.array([logprobs.sum(dtype=np.float64) for _, logprobs in scored])
            results[i] = Generation(row.text or "", sum(row.logprobs), row.tokens, row.truncated, sums)
        executor.check(KIND, [request for request, _ in checked], np.concatenate([part for _, part in checked]), bounds)
    executor.settle()
    return [results[i] for i in range(len(prompts))]
