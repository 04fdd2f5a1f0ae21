"""Training sets whose rows are phrases of one another, as SST-2's are. A random slice of such rows leaks."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from kshot.eval.tasks.partition import hold_out
from kshot.eval.tasks.task import Example

_SENTENCE_WORDS = 8
_PHRASE_WORDS = 3  # shorter phrases recur in unrelated sentences


def whole_sentences(examples: Sequence[Example]) -> list[Example]:
    """The rows of sentence length that end like a sentence and occur inside no other row."""
    long = [(example, text) for example in examples if len(text := _words(example)) >= _SENTENCE_WORDS]
    ending = [(example, text) for example, text in long if text[-1].endswith((".", "!", "?"))]
    inner = _contained({text for _, text in ending}, {text for _, text in long}, _SENTENCE_WORDS)
    return [example for example, text in ending if text not in inner]


def hold_out_sentences(
    examples: Sequence[Example], size: int, seed: str
) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
    """(kept, held out): whole sentences are held out, and their phrases of three words or more are dropped."""
    sentences = whole_sentences(examples) or examples
    _, held = hold_out(sentences, min(size, max(1, len(sentences) // 5)), seed)
    texts = [_words(example) for example in examples]
    held_texts = {_words(example) for example in held}
    dropped = held_texts | _contained(set(texts), held_texts, _PHRASE_WORDS)
    return tuple(example for example, text in zip(examples, texts, strict=True) if text not in dropped), held


def _words(example: Example) -> tuple[str, ...]:
    return tuple(map(sys.intern, " ".join(example.fields.values()).casefold().split()))


def _contained(parts: set[tuple[str, ...]], wholes: set[tuple[str, ...]], shortest: int) -> set[tuple[str, ...]]:
    """The parts of `shortest` words or more that lie inside a longer whole, looked up by their first words."""
    by_opening = defaultdict(list)
    for part in parts:
        by_opening[part[:shortest]].append(part)
    return {
        part
        for whole in wholes
        for start in range(len(whole) - shortest + 1)
        for part in by_opening.get(whole[start : start + shortest], ())
        if len(part) < len(whole) and whole[start : start + len(part)] == part
    }
