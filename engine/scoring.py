"""Scores each prompt's choices, and re-scores in fp32 those that come out nearly tied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kshot.engine.executor import Executor
from kshot.engine.groups import Ticker, one_behind, sorted_groups
from kshot.engine.results import Rule, Scores
from kshot.engine.runner import TokenScores
from kshot.engine.tokens import Prompt, Request, Text, Tokens, read_tokens, scored_tokens
from kshot.kernels.plan import ragged_arange


def score_choices(
    executor: Executor,
    tokens: Tokens,
    kind: str,
    prompts: Sequence[Prompt],
    choices: Sequence[Sequence[Text]],
    rules: Sequence[Rule] | None,
    ticker: Ticker,
) -> Scores:
    """[prompt, choice]. With `rules` None, all is computed in fp32."""
    precision = executor.precision
    scores, doubtful = _score(executor, tokens, None if rules is None else kind, prompts, choices, ticker)
    if rules is None or not precision.checks(kind) or not scores.logprobs.size:
        return scores
    for ranked in (scores.logprobs, *(rule(scores) for rule in rules)):
        doubtful |= precision.near_ties(kind, ranked, scores.tokens) & (scores.tokens > 0)
    rows = np.flatnonzero(doubtful.any(1)).tolist()
    contenders = [[choices[row][i] for i in np.flatnonzero(doubtful[row]).tolist()] for row in rows]
    asked = executor.asked
    exact, _ = _score(executor, tokens, None, [prompts[row] for row in rows], contenders, Ticker(None))
    executor.asked = asked
    scores.logprobs[doubtful], scores.greedy[doubtful] = (
        exact.logprobs[exact.tokens > 0],
        exact.greedy[exact.tokens > 0],
    )
    precision.rescored_rows += len(rows)
    return scores


def _score(
    executor: Executor,
    tokens: Tokens,
    kind: str | None,
    prompts: Sequence[Prompt],
    choices: Sequence[Sequence[Text]],
    ticker: Ticker,
) -> tuple[Scores, NDArray[np.bool_]]:
    """The scores (in fp32 if `kind` is None), and the entries whose `greedy` could be another in fp32."""
    precision, counts = executor.precision, [len(listed) for listed in choices]
    ops = precision.ops(kind) if kind else precision.exact
    shape = (len(prompts), max(counts, default=0))
    scores = Scores(np.full(shape, -np.inf), np.zeros(shape, np.int64), np.zeros(shape, bool))
    closest = np.full(shape, -np.inf)  # the smallest lead among a continuation's tokens

    def queued() -> Iterator[tuple[list[int], list[Request], Callable[[], TokenScores]]]:
        done = 0
        for group in sorted_groups(prompts, counts):
            requests = tokens.requests([prompts[i] for i in group], [choices[i] for i in group])
            executor.admit(read_tokens(requests))
            yield group, requests, executor.queue(ops, requests, report=ticker.within(done, len(group)))
            done += len(group)

    for group, requests, fetch in one_behind(queued(), ops.device):
        found = fetch()
        widths, lengths = np.array([counts[i] for i in group]), scored_tokens(requests)
        executor.check(kind, requests, found.logprobs, [0, *np.cumsum(widths).tolist()])
        where, starts = (np.repeat(group, widths), ragged_arange(0 * widths, widths)), np.cumsum(lengths) - lengths
        scores.logprobs[where] = np.add.reduceat(found.logprobs, starts, dtype=np.float64)
        scores.tokens[where], scores.greedy[where] = lengths, np.logical_and.reduceat(found.greedy, starts)
        closest[where] = np.minimum.reduceat(found.leads, starts)
    executor.settle()
    return scores, np.abs(closest) < (precision.tie_margin(kind) if kind else 0)
