import json
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from kshot.engine.training import loop
from kshot.engine.training.learner import WEIGHTS
from kshot.engine.training.loop import BEST, STATE, fit
from kshot.engine.training.lstm import BiLstm
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.trainer import Trainer
from kshot.engine.training.transformer import Pretrained
from kshot.errors import KshotError
from kshot.kernels.native import instruction_sets
from tests.engine.training.samples import LABELS, gradients, labelled_items, weights

ITEMS, HELD_OUT = labelled_items(65), labelled_items(24, seed=1)  # an epoch's last batch has one item
RECIPE = Recipe(epochs=2, batch_size=8, learning_rate=2e-3, validations=2, precision="fp32")
INT16 = pytest.param("int16", marks=pytest.mark.skipif(not instruction_sets(), reason="needs the C++ kernels"))


def kill_at(step):
    def status(text):
        if text.startswith(f"step {step} "):
            raise KeyboardInterrupt

    return status


def losses(record):
    return [point[name] for point in record["curve"] for name in ("train_loss", "validation_loss")]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", INT16, "lstm"])
def test_learns_and_resumes_to_the_same_weights(learner, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)  # so that it resumes between two validations
    recipe = RECIPE if precision == "lstm" else replace(RECIPE, precision=precision)
    models = [BiLstm([str(i) for i in range(50)], 2, False) if precision == "lstm" else learner() for _ in range(3)]
    state = torch.get_rng_state()
    whole = fit(models[0], ITEMS, HELD_OUT, recipe, tmp_path / "whole")
    assert whole["curve"][-1]["validation_score"] > 0.9
    with pytest.raises(KeyboardInterrupt):
        fit(models[1], ITEMS, HELD_OUT, recipe, tmp_path / "killed", kill_at(13))
    (partial := tmp_path / "killed" / ".0.partial.safetensors").touch()
    resumed = fit(models[2], ITEMS, HELD_OUT, recipe, tmp_path / "killed")
    assert (resumed["resumed_from_step"], resumed["curve"]) == (12, whole["curve"])
    assert torch.equal(weights(models[0]), weights(models[2]))
    best = [load_file(tmp_path / name / BEST / WEIGHTS) for name in ("whole", "killed")]
    torch.testing.assert_close(*best, rtol=0, atol=0)
    assert not partial.exists()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("precision", [INT16])
def test_int16_holds_the_curve(learner, precision, tmp_path):
    exact, fast = (
        fit(learner(), ITEMS, HELD_OUT, replace(RECIPE, precision=name), tmp_path / name)
        for name in ("fp32", precision)
    )
    assert losses(fast) != losses(exact)
    assert losses(fast) == pytest.approx(losses(exact), abs=1e-3)


def test_fp16_skips_an_overflow_and_remembers_its_scale(learner, tmp_path):
    def planted():
        model = learner()
        overflows = iter([False, True])
        model.weights[-1].register_hook(lambda gradient: gradient * torch.inf if next(overflows, False) else gradient)
        return model

    recipe = replace(RECIPE, precision="fp16")
    trainer = Trainer(model := planted(), recipe, steps=10)
    trainer.step(ITEMS[:8])
    before, scale = weights(model), trainer.scaler.get_scale()
    trainer.step(ITEMS[8:16])
    assert torch.equal(weights(model), before)
    assert trainer.scaler.get_scale() == scale / 2
    loop.save_state(tmp_path / STATE, trainer, {})
    resumed = Trainer(learner(), recipe, steps=10)
    loop.load_state(tmp_path / STATE, resumed)
    assert resumed.scaler.get_scale() == scale / 2
    assert trainer.step(ITEMS[16:24]) == resumed.step(ITEMS[16:24])
    assert torch.equal(weights(model), weights(resumed.learner))
    assert not torch.equal(weights(model), before)


@pytest.mark.parametrize("precision", ["fp32", "fp16", INT16])
def test_a_loss_that_is_not_finite_stops_the_run(learner, precision, tmp_path):
    model = learner()
    model.stack.parameters["0.up.weight"].data[0, 0] = torch.nan
    with pytest.raises(KshotError, match="loss is not finite at step 1"):
        fit(model, ITEMS, HELD_OUT, replace(RECIPE, precision=precision), tmp_path)
    assert not any(tmp_path.iterdir())


def test_early_stopping_keeps_the_best_checkpoint(learner, tiny_model, tmp_path):
    contrary = [replace(item, target=(1 - item.target[0],)) for item in HELD_OUT]
    recipe = replace(RECIPE, epochs=4, validations=4, patience=2)
    record = fit(learner(), ITEMS, contrary, recipe, tmp_path / "short")
    best = record["curve"][-3]
    assert record["best_step"] == best["step"] < record["steps"] < record["planned_steps"]
    kept = Trainer(Pretrained(tmp_path / "short" / BEST, LABELS, "cpu"), recipe, 1).validate(contrary)
    assert kept == pytest.approx((best["validation_loss"], best["validation_score"]))
    assert fit(learner(), ITEMS[:8], contrary, replace(recipe, min_steps=20), tmp_path / "long")["steps"] == 20


@pytest.mark.parametrize(("labels", "target", "best_step"), [(LABELS, (0,), 1), ((), (0, 0), 2)])
def test_labels_are_chosen_by_accuracy_and_spans_by_loss(learner, labels, target, best_step, tmp_path, monkeypatch):
    validations = iter([(3.0, 0.30), (2.0, 0.28)])  # as a span model that first learns to abstain, then to answer
    monkeypatch.setattr(Trainer, "validate", lambda *_: next(validations))
    items = [replace(item, target=target) for item in ITEMS[:8]]
    assert fit(learner(labels=labels), items, items, RECIPE, tmp_path)["best_step"] == best_step


def test_without_held_out_rows_the_last_checkpoint_is_kept(learner, tmp_path):
    assert fit(learner(), ITEMS[:8], [], RECIPE, tmp_path)["best_step"] == 2


def test_a_damaged_state_names_the_fix(learner, tmp_path):
    (tmp_path / STATE).write_bytes(b"half a file")
    with pytest.raises(KshotError, match=r"damaged.*delete it"):
        fit(learner(), ITEMS, HELD_OUT, RECIPE, tmp_path)


def test_each_epoch_is_a_new_shuffle_of_everything():
    batches = list(RECIPE.batches(20))
    assert [len(batch) for batch in batches] == [8, 8, 4] * 2
    first, second = np.concatenate(batches).reshape(2, 20).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert np.concatenate(list(replace(RECIPE, seed=43).batches(20)))[:20].tolist() != first


@pytest.mark.parametrize("setting", [{"batch_size": 0}, {"learning_rate": float("nan")}, {"seed": -1}])
def test_impossible_recipes_are_refused(setting):
    with pytest.raises(KshotError):
        Recipe(**setting)


def test_passes_shrink_until_they_fit_and_the_gradient_stays(learner):
    def cramped(module, arguments):
        if sum(len(item.tokens) for item in arguments[0]) > 30:
            raise torch.OutOfMemoryError

    roomy, small, found = learner(), learner(), []
    small.register_forward_pre_hook(cramped)
    for model in (roomy, small):
        trainer = Trainer(model, RECIPE, steps=2)
        trainer.optimiser.register_step_pre_hook(lambda *_, model=model: found.append(gradients(model)))
        trainer.step(ITEMS[:16])
    torch.testing.assert_close(*found)  # with dropout on
    with pytest.raises(KshotError, match="out of memory"):
        trainer.step([replace(ITEMS[0], tokens=np.full(31, 10))])


def train_as_rank(rank, model, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    record = fit(Pretrained(model, LABELS, "cpu"), ITEMS, HELD_OUT, replace(RECIPE, token_budget=30), folder)
    (folder / f"{rank}.json").write_text(json.dumps(record))
    dist.destroy_process_group()


def test_two_ranks_equal_one_process(learner, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=train_as_rank, args=(i, tiny_model("bert"), tmp_path), daemon=True) for i in (0, 1)]
    for rank in ranks:
        rank.start()
    alone = fit(learner(), ITEMS, HELD_OUT, RECIPE, tmp_path / "alone")
    for i, rank in enumerate(ranks):
        rank.join(120)
        assert rank.exitcode == 0
        record = json.loads((tmp_path / f"{i}.json").read_text())
        assert (record["processes"], record["best_step"]) == (2, alone["best_step"])
        assert losses(record) == pytest.approx(losses(alone), abs=1e-5)
    assert (tmp_path / BEST / WEIGHTS).exists()
