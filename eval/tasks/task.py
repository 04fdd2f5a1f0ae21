"""What every method works on: a task, its splits of examples, and the templates that word them as prompts."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kshot.errors import KshotError
from kshot.eval.tasks.placeholders import fill

KINDS = ("classification", "choice", "question", "last_word", "perplexity")
CONTENT_FREE = ("N/A", "", "[MASK]")  # the inputs over which contextual calibration averages (Zhao et al., 2021)


@dataclass(frozen=True, slots=True)
class Example:
    """One row of data. Its text is as the file has it; templates strip it."""

    id: str
    group: str  # equal for rows with the same passage, premise or text; a group is never split
    fields: dict[str, str]  # questions: "context", "question", perhaps "title"; last_word and perplexity: "text"
    label: int | None = None  # index into the task's labels, or into `choices`
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # empty if a question is unanswerable; for last_word, the word
    answer_starts: tuple[int, ...] = ()  # character offsets into "context"; -1 for an answer that is not a span of it

    def with_fields(self, **fields: str) -> "Example":
        """A copy with some text replaced, such as the context by one window of it."""
        return replace(self, fields=self.fields | fields)

    def content_free(self, filler: str = CONTENT_FREE[0]) -> "Example":
        """A copy that says nothing, to measure a prompt's bias toward each label."""
        return replace(self, fields=dict.fromkeys(self.fields, filler), label=None)

    def words_and_bytes(self) -> tuple[int, int]:
        """The size of a document before any template, counted as lm-evaluation-harness counts it."""
        text = self.fields["text"]
        return len(re.split(r"\s+", text)), len(text.encode())


@dataclass(frozen=True)
class Template:
    """One wording of a task. A prompt is the instruction, the demonstrations and the query, joined by `separator`."""

    name: str
    pattern: str  # the query, with placeholders
    instruction: str = ""
    separator: str = "\n\n"
    verbalisers: tuple[str, ...] = ()  # each label's text, without the space before it
    abstention: str = ""  # questions only: the answer that says there is none, without the space before it
    stop: tuple[str, ...] = ("\n",)
    terminator: str = "\n"  # scored after each choice when one is a prefix of another
    after_mask: str = "."  # what a masked encoder reads after the mask, with placeholders

    def query(self, example: Example) -> str:
        """The text that the answer follows. For perplexity, the text to score."""
        return fill(self.pattern, example.fields)

    def after(self, example: Example) -> str:
        """For a masked encoder, which reads `query`, a space and the mask, then this."""
        return fill(self.after_mask, example.fields)

    def choices(self, example: Example) -> tuple[str, ...]:
        """The continuations to score, space and terminator included.

        They are the labels, the example's own choices, a question's abstention, or the last word.
        """
        words = self.verbalisers or example.choices or ((self.abstention,) if self.abstention else example.answers)
        return _continuations(words, self._gap, self.terminator)

    def demonstration(self, example: Example) -> str:
        """The query followed by its right answer."""
        if example.label is not None:
            answer = (self.verbalisers or example.choices)[example.label]
        else:
            answer = example.answers[0] if example.answers else self.abstention
        return self.query(example) + self._gap + answer

    def prefix(self, demonstrations: Sequence[Example] = ()) -> str:
        """All that comes before the query."""
        parts = [self.instruction, *map(self.demonstration, demonstrations)]
        return "".join(part + self.separator for part in parts if part)

    def prompt(self, example: Example, demonstrations: Sequence[Example] = ()) -> str:
        return self.prefix(demonstrations) + self.query(example)

    @property
    def _gap(self) -> str:
        return "" if self.pattern[-1:].isspace() else " "


@functools.lru_cache(maxsize=16)
def _continuations(words: tuple[str, ...], gap: str, terminator: str) -> tuple[str, ...]:
    """Without a terminator, "card lost" could never outscore "card"."""
    nested = any(later != word and later.startswith(word) for word, later in itertools.pairwise(sorted(words)))
    return tuple(gap + word + (terminator if nested else "") for word in words)


@dataclass(frozen=True, eq=False)
class Split:
    """The labelled examples of one part of a data set."""

    name: str
    examples: tuple[Example, ...] = field(repr=False)
    source: str = ""  # the file or Hub set
    skipped: int = 0  # rows of the source without a label or a text
    official_size: int | None = None  # labelled rows in the published source
    source_size: int | None = None  # labelled rows in this source, before any were held out

    @property
    def short(self) -> bool:
        """Whether the source has fewer rows than the published one."""
        return self.official_size is not None and (self.source_size or 0) < self.official_size

    @functools.cached_property
    def digest(self) -> str:
        """SHA-256 of the examples, so it is the same for the same data in any file format."""
        rows = [(e.id, e.group, e.fields, e.label, e.choices, e.answers, e.answer_starts) for e in self.examples]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Task:
    """A kind of problem, its data and its templates. Data is read on first use."""

    name: str
    kind: str  # one of KINDS
    inputs: tuple[str, ...]  # the fields that a fine-tuned model reads; for questions, ("context", "question")
    labels: tuple[str, ...]  # empty unless the kind is classification
    templates: Mapping[str, Template]  # the default comes first
    splits: tuple[str, ...]  # every name that `split` takes
    evaluation_splits: tuple[str, ...]
    read: Callable[[str], Split] = field(repr=False)
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each field's possible column names
    nested: bool = False  # training rows are phrases of one another, as in SST-2
    description: str = ""

    def split(self, name: str) -> Split:
        """A split by name.

        Every task with "train" has "calibration" too: rows held out of "train", the same for every model and
        seed, that share no passage, premise, text or phrase with it. Choose checkpoints and settings there.
        """
        if name not in self.splits:
            raise KshotError(f"{self.name} has no split {name!r}; it has {', '.join(self.splits)}")
        return self.read(name)

    def template(self, name: str | None = None) -> Template:
        """A template by name, or the default."""
        if name is None:
            return next(iter(self.templates.values()))
        if name not in self.templates:
            raise KshotError(f"{self.name} has no template {name!r}; it has {', '.join(self.templates)}")
        return self.templates[name]
