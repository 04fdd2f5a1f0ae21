"""A decoder answers questions about a passage, or abstains. A passage that is too long is read in windows."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kshot.errors import KshotError
from kshot.eval.analysis.squad import normalise
from kshot.eval.methods.method import Progress, scaled
from kshot.eval.methods.prompts import JOIN_SLACK, Prompts
from kshot.eval.methods.reader import Reader
from kshot.eval.methods.rows import answer_rows
from kshot.eval.tasks.task import Example

MAX_NEW_TOKENS = 32
OVERLAP = 128  # tokens that neighbouring windows share, or half a window if that is less


def answer(reader: Reader, examples: Sequence[Example], progress: Progress) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows, and the table of prompts."""
    budget = reader.settings.max_new_tokens or MAX_NEW_TOKENS
    abstention = reader.choices(examples[:1])
    reserved = max(budget, int(reader.longest(abstention)[0]))
    readings, owners, prompts = _readings(reader, examples, reserved)
    spans = reader.settings.answering == "span"
    outputs = reader.engine.generate(
        reader.inputs(prompts),
        max_new_tokens=budget,
        stop=list(reader.template.stop),
        spans=[reading.fields["context"] for reading in readings] if spans else None,
        choices=list(abstention[0]),
        progress=scaled(progress, len(examples), len(readings)),
    )
    texts = [output.text.strip() for output in outputs]
    confidence = np.exp([output.logprob for output in outputs])
    no_answer = np.exp([output.choice_logprobs[0] for output in outputs])
    if spans:  # a span cannot spell the abstention, so it competes with it
        abstains = no_answer > confidence
        confidence = np.maximum(confidence, no_answer)
    else:
        refusal = normalise(abstention[0][0])
        abstains = np.array([normalise(text) == refusal for text in texts])
    abstains |= np.array([not text for text in texts])

    # An example takes its most confident answer; if every window abstains, the least confident abstention.
    order = np.lexsort((np.where(abstains, confidence, -confidence), abstains, owners))
    firsts = np.searchsorted(owners, np.arange(len(examples)))
    best = order[firsts]
    rows = answer_rows(
        examples,
        ["" if abstains[index] else texts[index] for index in best],
        confidence[best],
        np.minimum.reduceat(no_answer, firsts),
        [outputs[index].truncated and not abstains[index] for index in best],
        prompts.shots[best],
    )
    return rows, prompts.table(readings)


def _readings(reader: Reader, examples: Sequence[Example], reserved: int) -> tuple[list[Example], np.ndarray, Prompts]:
    """Each example, or else its windows; the index of the example that each came from; and their prompts."""
    prompts = reader.prompts(examples, reserved)
    if prompts.fits.all():
        return list(examples), np.arange(len(examples)), prompts
    parts = [
        [example] if fits else _windows(reader, example, reserved)
        for example, fits in zip(examples, prompts.fits, strict=True)
    ]
    owners = np.repeat(np.arange(len(examples)), [len(part) for part in parts])
    readings = list(itertools.chain.from_iterable(parts))
    prompts = reader.prompts(readings, reserved, [prompts.shown[owner] for owner in owners])
    prompts.require_fit(readings, reader.context)
    return readings, owners, prompts


def _windows(reader: Reader, example: Example, reserved: int) -> list[Example]:
    """Overlapping cuts of the passage. If the rest of the prompt leaves no room for one, the example as it is."""
    frame = reader.template.prompt(example.with_fields(context=""))
    size = int(reader.room(reserved)) - int(reader.engine.tokens.count([frame])[0]) - JOIN_SLACK
    if size < 2:
        return [example]
    overlap = min(OVERLAP, size // 2) if reader.settings.stride is None else reader.settings.stride
    if overlap >= size:
        raise KshotError(
            f"--stride is {overlap} tokens, but question {example.id} leaves windows of only {size}; lower --stride"
        )
    passage = example.fields["context"]
    offsets = reader.engine.tokens.offsets(passage)
    starts = range(0, max(1, len(offsets) - overlap), size - overlap)
    cuts = [(offsets[start, 0], offsets[min(start + size, len(offsets)) - 1, 1]) for start in starts]
    return [example.with_fields(context=passage[begin:end]) for begin, end in cuts]
