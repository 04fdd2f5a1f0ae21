"""Runs requests and decoding rows through one tree, on one set of ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kshot.engine.cache import KVCache
from kshot.engine.graphs import StepGraphs
from kshot.engine.picking import Picker, Row
from kshot.engine.stack import Stack
from kshot.engine.tokens import ID_BYTES, Request, scored_tokens, unpack_ids
from kshot.engine.tree import Tree
from kshot.engine.walk import Walk
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import PAGE, Ints, download, upload
from kshot.kernels.twins import Scored, TorchOps


@dataclass(frozen=True)
class Budget:
    tokens: int  # in a chunk
    rows: int  # in a decoding step
    decoding_bytes: int  # of KV cache, past which no more rows join
    kept_bytes: int  # of KV cache that stays between calls

    def halved(self) -> Budget:
        return replace(self, **{name: max(value // 2, 1) for name, value in vars(self).items()})


BUDGETS = {"cpu": Budget(512, 96, 768 << 20, 128 << 20), "cuda": Budget(8192, 1024, 4 << 30, 1 << 30)}


class TokenScores(NamedTuple):
    """One entry for each scored token, request after request."""

    logprobs: NDArray[np.float32]
    leads: NDArray[np.float32]  # over the best other token
    greedy: NDArray[np.bool_]


class Runner(Protocol):
    computed: int  # tokens, so far

    def run(
        self, requests: Sequence[Request], rows: Sequence[Row], picker: Picker | None, report: Callable[[float], None]
    ) -> Callable[[], TokenScores]:
        """Finishes the rows and queues the requests; the call that it gives waits for their scores.

        `report` is told the share of the work that is done.
        """


def read_targets(scored: Scored, rows: Tensor, tokens: Tensor) -> Tensor:
    """[3, targets]: the fields of `TokenScores`, still on the device."""
    greedy = scored.best[rows] == tokens
    leads = torch.where(greedy, scored.margin[rows], scored.targets - scored.best_logprob[rows])
    return torch.stack([scored.targets, leads, greedy.float()])


def fetch_targets(parts: list[Tensor], order: Ints | slice = slice(None)) -> Callable[[], TokenScores]:
    """A call that waits for the parts. `order` says where each target goes."""
    wait = download(torch.cat(parts, dim=1) if parts else torch.empty(3, 0))

    def fetch() -> TokenScores:
        ordered = np.empty_like(found := wait())
        ordered[:, order] = found
        return TokenScores(ordered[0], ordered[1], ordered[2] > 0)

    return fetch


class Targets:
    """The tokens to score, in the order in which the walk reaches the places that predict them."""

    def __init__(self, requests: Sequence[Request], places: Ints) -> None:
        tokens = unpack_ids(b"".join([continuation for _, continuation in requests]))
        self._order = np.argsort(places, kind="stable")
        self._places, self._tokens = places[self._order], tokens[self._order]
        self._done = 0
        self._parts: list[Tensor] = []

    def score(self, ops: TorchOps, vocabulary: Vocabulary, places: Ints, hidden: Tensor) -> None:
        """Scores those that the chunk's read `places` predict."""
        due = slice(self._done, int(np.searchsorted(self._places, places[-1], side="right")))
        self._done = due.stop
        if due.start < due.stop:
            rows, tokens = upload([np.searchsorted(places, self._places[due]), self._tokens[due]], ops.device)
            self._parts.append(read_targets(ops.score(hidden, vocabulary, rows, tokens), rows, tokens))

    def fetch(self) -> Callable[[], TokenScores]:
        return fetch_targets(self._parts, self._order)


class TreeRunner:
    """Each distinct token is computed once. Rows join the decoding batch in tree order, as others leave it."""

    def __init__(self, stack: Stack, vocabulary: Vocabulary, ops: TorchOps, budget: Budget) -> None:
        self.stack, self.vocabulary, self.ops, self.budget = stack, vocabulary, ops, budget
        self.cache = KVCache(ops, stack.config, budget.kept_bytes)
        self._graphs = StepGraphs(stack, ops, self.cache, budget.rows) if ops.capturable else None
        self.computed = 0

    def run(
        self, requests: Sequence[Request], rows: Sequence[Row], picker: Picker | None, report: Callable[[float], None]
    ) -> Callable[[], TokenScores]:
        sequences = [row.prompt for row in rows] + [context + rest[:-ID_BYTES] for context, rest in requests]
        tree = Tree(sequences, np.append(np.ones(len(rows), int), scored_tokens(requests)), leaves=len(rows))
        walk = Walk(self.stack, self.ops, self.cache, tree)
        targets = Targets(requests, tree.read_places[len(rows) :])
        if picker:
            self._decode(walk, targets, rows, picker, report)
        else:
            self.cache.reserve(walk.pages_for(self.budget.tokens))
        while not walk.finished:
            self._prefill(walk, targets)
            walk.release()
            report(walk.computed / walk.size)
        walk.finish()
        self.computed += walk.size
        return targets.fetch()

    def _prefill(self, walk: Walk, targets: Targets) -> tuple[Ints, Tensor]:
        places, hidden = walk.advance(self.budget.tokens)
        if len(places):
            targets.score(self.ops, self.vocabulary, places, hidden)
        return places, hidden

    def _decode(
        self, walk: Walk, targets: Targets, rows: Sequence[Row], picker: Picker, report: Callable[[float], None]
    ) -> None:
        order = np.argsort(walk.tree.leaf_places)
        prompt_ends, waiting = walk.tree.read_places[order], [rows[i] for i in order.tolist()]
        for row, place in zip(rows, walk.tree.leaf_places.tolist(), strict=True):
            row.place = place
        pages, row_pages = self.budget.decoding_bytes // self.cache.page_bytes, -(-picker.max_new_tokens // PAGE)
        width = max(1, min(self.budget.rows, pages // (2 * row_pages)))
        expected = min(width, len(rows)) * (walk.size // (len(rows) * PAGE) + 1 + row_pages)
        self.cache.reserve(min(pages, expected) + walk.pages_for(self.budget.tokens))
        live: list[Row] = []
        started = 0
        while live or started < len(rows):
            room = len(live) < width and self.cache.working_pages() + len(live) * row_pages < pages
            if started < len(rows) and (room or not live):
                places, hidden = self._prefill(walk, targets)
                reached = int(np.searchsorted(prompt_ends, places[-1], side="right")) if len(places) else started
                for begin in range(started, reached, self.budget.tokens):
                    joining = slice(begin, min(begin + self.budget.tokens, reached))
                    (index,) = upload([np.searchsorted(places, prompt_ends[joining])], self.ops.device)
                    picker.extend(waiting[joining], self.ops, self.vocabulary, hidden.index_select(0, index))
                live, started = live + waiting[started:reached], reached
            else:
                picker.extend(live[:width], self.ops, self.vocabulary, self._step(walk, live[:width]))
            live = [row for row in live if row.text is None]
            walk.release(np.array([row.place for row in live], np.int32))
            report((started - len(live)) / len(rows))

    def _step(self, walk: Walk, rows: Sequence[Row]) -> Tensor:
        """Computes each row's newest token, in a page of the row's own."""
        tokens, places = np.array([row.tokens[-1] for row in rows]), np.array([row.place for row in rows])
        positions = np.array([len(row.prompt) // ID_BYTES + len(row.tokens) for row in rows]) - 1
        slots = np.array([row.slot for row in rows]) + 1
        full = slots % PAGE == 0
        slots[full] = self.cache.allocate(int(full.sum())) * PAGE
        self.cache.ranges.show(slots, places, places + 1)
        for row, slot in zip(rows, slots.tolist(), strict=True):
            row.slot = slot
        self.computed += len(rows)
        if self._graphs:
            return self._graphs.forward(tokens, positions, slots, places)
        return self.stack.forward(self.ops, walk.batch(tokens, positions, slots, places), self.cache.layers)
