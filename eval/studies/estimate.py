"""A rough time for a step, from the length of its text. It guides the user, and the sharing of steps among ranks."""

import functools
from collections.abc import Sequence

import torch

from kshot.engine.files import ModelFiles
from kshot.eval.cells import Cell
from kshot.eval.studies.plan import Step
from kshot.eval.tasks.sampling import demonstration_pool
from kshot.eval.tasks.task import Example, Split

CHARACTERS_A_TOKEN = 4.3
REFERENCE_BYTES = 500e6  # the weights of GPT-2 or BERT-base, for which the rates below are assumed
CPU_THREAD_RATES = (1_750, 350)  # tokens a second: scored, trained on
GPU_RATES = (200_000, 50_000)
BASELINE_SPEEDUP = 15  # of a method that has no pretrained model
DECODING_TOKENS = 30  # what generating one answer costs, in scored tokens
STEP_SECONDS = 0.5
EPOCHS, BATCH_SIZE = 3, 32


def estimate(step: Step, cells: Sequence[Cell], device: torch.device, model: ModelFiles | None = None) -> float:
    """Seconds to prepare the step's method and compute these cells of it. Without `model`, it is of reference size."""
    threads = torch.get_num_threads()
    scoring, training = GPU_RATES if device.type == "cuda" else (rate * threads for rate in CPU_THREAD_RATES)
    seconds = sum(_scored_tokens(step, step.scored(cell)) for cell in cells) / scoring
    if step.trains:
        seconds += _trained_tokens(step) / training
    return STEP_SECONDS + seconds * (_size(step.cell, model) if step.method.pretrained else 1 / BASELINE_SPEEDUP)


def _size(cell: Cell, model: ModelFiles | None) -> float:
    """The work for each token, as a multiple of the reference model's."""
    weight_bytes = sum(path.stat().st_size for path in model.weights) if model else REFERENCE_BYTES
    config = model.config if model else {}
    layers = next((config[name] for name in ("num_hidden_layers", "n_layer", "n_layers") if name in config), 12)
    return weight_bytes / REFERENCE_BYTES * min(1, (cell.settings.layers or layers) / layers)


def _scored_tokens(step: Step, split: Split) -> float:
    cell, count = step.cell, len(split.examples)
    if not step.method.prompted:
        return _tokens(split)
    template, first = step.task.template(cell.template), split.examples[0]
    frame = len(template.query(first.content_free(""))) / CHARACTERS_A_TOKEN
    choices = sum(max(0.0, len(text) / CHARACTERS_A_TOKEN - 2) for text in template.choices(first))
    each = frame + (DECODING_TOKENS if step.task.kind == "question" else choices)
    shown = cell.shots * (frame + _mean_tokens(demonstration_pool(step.task))) if cell.shots else 0.0
    shown = min(shown, cell.settings.max_tokens or 1024)
    if cell.method == "mask":  # an encoder's tokens see those after them, so nothing is shared
        return _tokens(split) + count * (each + shown)
    return _shared_tokens(split) + count * each + shown * (count if cell.settings.sampling else 3)


def _trained_tokens(step: Step) -> float:
    settings, train = step.cell.settings, step.train()
    epochs = (settings.epochs or EPOCHS) if "epochs" in step.method.settings else 0.1
    rows = max(epochs * len(train.examples), (settings.min_steps or 0) * (settings.batch_size or BATCH_SIZE))
    return rows * (_mean_tokens(train.examples) + 2)


def _mean_tokens(examples: Sequence[Example]) -> float:
    some = examples[:: len(examples) // 500 + 1]
    return sum(len(text) for example in some for text in example.fields.values()) / len(some) / CHARACTERS_A_TOKEN


def _tokens(split: Split) -> float:
    return _mean_tokens(split.examples) * len(split.examples)


@functools.lru_cache(maxsize=32)
def _shared_tokens(split: Split) -> float:
    """With a passage or premise counted once."""
    return sum(map(len, {text for example in split.examples for text in example.fields.values()})) / CHARACTERS_A_TOKEN
