"""Reads a task's splits once each, and keeps training, calibration and evaluation rows apart."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kshot.errors import KshotError
from kshot.eval.tasks.examples import labelled_examples
from kshot.eval.tasks.labels import find_labels
from kshot.eval.tasks.partition import hold_out
from kshot.eval.tasks.phrases import hold_out_sentences
from kshot.eval.tasks.sources import MissingDataError, read_source
from kshot.eval.tasks.table import Table, folded, listed
from kshot.eval.tasks.task import Example, Split
from kshot.eval.tasks.taskfile import WHOLE, TaskFile

log = logging.getLogger(__name__)

_HELD_SHARE = 0.2  # of a single table for its test rows, and at most for calibration rows


class Splits:
    """The data of one task."""

    def __init__(self, spec: TaskFile, data: Path | None) -> None:
        self._spec = spec
        self._data = data
        self._tables: dict[str, Table] = {}  # read to find the labels, and not yet turned into examples
        self._sources: dict[str, Split] = {}
        self.labels = spec.labels or (self._find_labels() if spec.kind == "classification" else ())

    @property
    def names(self) -> tuple[str, ...]:
        if WHOLE in self._spec.files:
            return ("train", "calibration", "test")
        held = ("train", "calibration") if "train" in self._spec.files else ()
        return tuple(dict.fromkeys((*held, *self._spec.files)))

    def read(self, name: str) -> Split:
        if WHOLE in self._spec.files:
            split = self._from_whole[name]
        elif name == "train" or name not in self._spec.files:
            split = self._from_train[name]
        else:
            split = self._source(name)
        if not split.examples:
            raise KshotError(f"{split.source} has too few distinct rows to leave any for {name}; add rows")
        return split

    @functools.cached_property
    def _from_whole(self) -> dict[str, Split]:
        whole = self._source(WHOLE)
        rest, test = hold_out(whole.examples, _share(whole.examples), "test")
        train, calibration = self._hold_out(self._without_copies(rest, test), _share(whole.examples))
        tested = {example.label for example in test}
        if rare := [label for index, label in enumerate(self.labels) if index not in tested]:
            log.warning("%s: too few rows of %s for any to be tested", whole.source, listed(rare))
        parts = {"train": train, "calibration": calibration, "test": test}
        return {name: replace(whole, name=name, examples=examples) for name, examples in parts.items()}

    @functools.cached_property
    def _from_train(self) -> dict[str, Split]:
        source = self._source("train")
        train = self._without_copies(source.examples, self._scored())
        if "calibration" in self._spec.files:
            return {"train": replace(source, examples=train)}
        train, calibration = self._hold_out(train, _share(train))
        return {
            "train": replace(source, examples=train),
            "calibration": Split("calibration", calibration, source.source),
        }

    def _hold_out(self, examples: Sequence[Example], size: int) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
        choose = hold_out_sentences if self._spec.nested_phrases else hold_out
        kept, held = choose(examples, min(size, self._spec.calibration_rows), "calibration")
        return self._without_copies(kept, held), held

    def _scored(self) -> list[Example]:
        scored: list[Example] = []
        for name in self._spec.files:
            if name in (*self._spec.evaluate, "calibration"):
                with contextlib.suppress(MissingDataError):  # an absent split is never scored
                    scored += self._source(name).examples
        return scored

    def _without_copies(self, examples: Sequence[Example], scored: Sequence[Example]) -> tuple[Example, ...]:
        """The examples whose text is not that of a scored one."""

        def content(example: Example) -> tuple[str, ...]:
            return (*(folded(example.fields[name]) for name in self._spec.inputs), *example.choices)

        # Copies share a group, which is quicker to compare, unless the groups come from a column.
        groups = {example.group for example in (examples if "group" in self._spec.columns else scored)}
        contents = set(map(content, scored))
        kept = tuple(e for e in examples if e.group not in groups or content(e) not in contents)
        if copies := len(examples) - len(kept):
            log.info("%s: %d rows are left out of training, as copies of scored rows", self._spec.name, copies)
        return kept

    def _source(self, name: str) -> Split:
        if name not in self._sources:
            table = self._tables.pop(name, None) or read_source(self._spec, name, self._data)
            self._sources[name] = self._labelled(name, table)
        return self._sources[name]

    def _labelled(self, name: str, table: Table) -> Split:
        examples = labelled_examples(table, self._spec, self.labels)
        if not examples:
            raise KshotError(f"{table.source} has no rows with both a text and a label; use a labelled file or split")
        skipped = [number for row, number in enumerate(table.numbers) if row not in examples]
        if skipped:
            log.warning(
                "%s: skipped %d without a text or a label (rows %s)", table.source, len(skipped), listed(skipped, 5)
            )
        split = Split(
            name, tuple(examples.values()), table.source, len(skipped), self._spec.sizes.get(name), len(examples)
        )
        if split.short:
            log.warning("%s has %d of the official %d rows", table.source, len(examples), split.official_size)
        return split

    def _find_labels(self) -> tuple[str, ...]:
        missing = []
        for name in self._spec.files:
            if name in (WHOLE, "train", "calibration", *self._spec.evaluate):
                try:
                    self._tables[name] = read_source(self._spec, name, self._data)
                except MissingDataError as error:
                    missing.append(error)
        if not self._tables:
            raise missing[-1]
        return find_labels(self._tables.values(), self._spec.columns["label"])


def _share(examples: Sequence[Example]) -> int:
    return max(1, round(len(examples) * _HELD_SHARE))
