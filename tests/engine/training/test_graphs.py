"""Steps on filled batches: as real graphs on a GPU, and as plain calls elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kshot.engine.packing import Item, lengths_of
from kshot.engine.training import loop
from kshot.engine.training.graphs import filled
from kshot.engine.training.ops import Rates
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.trainer import Trainer
from kshot.engine.training.transformer import Pretrained
from kshot.errors import KshotError
from tests.engine.training.samples import LABELS, fake_flash, gradients, labelled_items, weights
from tests.gpu import DEVICE, needs_gpu

RECIPE = Recipe(epochs=2, batch_size=8, learning_rate=2e-3, validations=2, precision="bf16")


@pytest.fixture
def graphed(tiny_model, captures):
    def build(family="bert", labels=LABELS, **options):
        model = Pretrained(tiny_model(family, num_attention_heads=2), labels, DEVICE, **options)
        model.flash = model.flash if DEVICE.type == "cuda" else fake_flash([])
        return model

    return build


def latest_gradients(trainer):
    """A tensor that each step overwrites, in a graph too."""
    kept = torch.zeros_like(weights(trainer.learner))

    def keep(*arguments):
        kept.copy_(gradients(trainer.learner))

    trainer.optimiser.register_step_pre_hook(keep)
    return kept


@pytest.mark.parametrize("context", [2, 40, 512])
def test_fillers_fit_the_context_and_make_few_sizes(context):
    sizes = set()
    for count in range(1, 400):
        items = [Item(np.ones(1 + i * 7 % min(context, 200)), target=(1, 2)) for i in range(count)]
        batch, longest = filled(items, context)
        lengths, tokens = lengths_of(batch), lengths_of(items).sum()
        assert batch[:count] == items and lengths.min() >= 1 and lengths.max() <= longest <= context
        assert lengths.sum() <= 1.15 * tokens + 260
        sizes.add((lengths.sum(), len(batch) - count, longest))
    assert len(sizes) < 60


@pytest.mark.parametrize(
    ("family", "labels", "options"), [("bert", LABELS, {}), ("bert", (), {}), ("gpt2", LABELS, {"lm_weight": 0.5})]
)
def test_each_step_has_the_plain_steps_loss_and_gradient(graphed, captures, family, labels, options):
    models = [graphed(family, labels, **options) for _ in range(2)]
    fast, plain = (Trainer(model, replace(RECIPE, learning_rate=1e-9), steps=10) for model in models)
    plain._graphs, found = None, [latest_gradients(trainer) for trainer in (fast, plain)]
    for model in models:
        model.rates = Rates()
    for seed in range(4):
        items = labelled_items(6, seed)
        items = items if labels else [replace(item, target=(0, len(item.tokens) - 1)) for item in items]
        assert fast.step(items) == pytest.approx(plain.step(items), abs=2e-3)
        assert (found[0] - found[1]).norm() < 4 * torch.finfo(torch.bfloat16).eps * found[1].norm()
    assert len(captures) == 1


def test_a_gradient_that_is_not_finite_leaves_the_weights(graphed):
    trainer = Trainer(model := graphed(), RECIPE, steps=10)
    for seed in range(3):
        trainer.step(labelled_items(6, seed))
    model.stack.parameters["0.up.weight"].data[0, 0] = torch.nan
    before = weights(model)
    with pytest.raises(KshotError, match="not finite at step 4"):
        trainer.step(labelled_items(6))
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0, equal_nan=True)


def test_without_room_for_a_graph_the_step_runs_plainly(graphed, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("kshot.engine.replay.Replays.run", full)
    trainer = Trainer(model := graphed(), replace(RECIPE, warmup=0.0), steps=10)
    before = weights(model)
    assert np.isfinite(trainer.step(labelled_items(6))) and not torch.equal(weights(model), before)


@needs_gpu
def test_learns_with_dropout_and_resumes_to_the_same_weights(graphed, captures, tmp_path, monkeypatch):
    def kill(text):
        if text.startswith("step 13 "):
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    items, held_out, models = labelled_items(65), labelled_items(24, seed=1), [graphed() for _ in range(3)]
    whole = loop.fit(models[0], items, held_out, RECIPE, tmp_path / "whole")
    assert captures and whole["curve"][-1]["validation_score"] > 0.9
    with pytest.raises(KeyboardInterrupt):
        loop.fit(models[1], items, held_out, RECIPE, tmp_path / "killed", kill)
    assert loop.fit(models[2], items, held_out, RECIPE, tmp_path / "killed")["resumed_from_step"] == 12
    assert torch.equal(weights(models[0]), weights(models[2]))
