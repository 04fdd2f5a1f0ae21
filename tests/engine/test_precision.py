import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kshot.engine import Engine
from kshot.engine.precision import Precision
from kshot.errors import KshotError
from kshot.kernels.native import NativeOps, instruction_sets
from kshot.kernels.twins import TorchOps

CPU = torch.device("cpu")
PROMPTS = [f"Review: film {i} is good\nSentiment:" for i in range(40)]
CHOICES = [" negative", " positive"]


class Skewed(TorchOps):
    """Right but for an error that is added to the scores of odd tokens."""

    error = 0.0

    def score(self, hidden, vocabulary, rows, tokens):
        scored = super().score(hidden, vocabulary, rows, tokens)
        return scored._replace(
            targets=scored.targets + self.error * (tokens % 2), best_logprob=scored.best_logprob + self.error
        )


@pytest.fixture
def exact(tiny_model):
    return Engine.load(tiny_model("gpt2"), "cpu", "fp32")


def skewed(exact, error, requested="auto"):
    ops = Skewed(CPU)
    ops.error = error
    precision = Precision(CPU, requested, fast=ops)
    precision.name = "skewed"
    return Engine(exact.model, exact.tokens, precision)


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_a_wrong_kernel_is_caught_and_replaced(exact, error, caplog):
    engine, choices = skewed(exact, error), [[[1], [2]]] * len(PROMPTS)
    assert_allclose(engine.score(PROMPTS, choices).logprobs, exact.score(PROMPTS, choices).logprobs, atol=1e-5)
    assert [g.logprob for g in engine.generate(PROMPTS, 4)] == pytest.approx(
        [g.logprob for g in exact.generate(PROMPTS, 4)]
    )
    assert engine.describe()["precision"] == "fp32" and "using fp32" in caplog.text


@pytest.mark.skipif(not instruction_sets(), reason="needs the C++ kernels")
@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("op", ["attend", "score"])
def test_a_fault_that_both_formats_share_is_caught(exact, tiny_model, precision, op, monkeypatch, caplog):
    truth, right = exact.score(PROMPTS, CHOICES).logprobs, getattr(NativeOps, op)
    monkeypatch.setattr(NativeOps, op, lambda ops, x, *rest: right(ops, 30 * x, *rest))
    engine = Engine.load(tiny_model("gpt2"), "cpu", precision)
    assert_allclose(engine.score(PROMPTS, CHOICES).logprobs, truth, atol=1e-4)
    assert "using torch" in caplog.text


def test_a_kernel_that_goes_wrong_later_is_caught_on_sampled_rows(exact):
    engine, prompts = skewed(exact, 0.0), [[i // 100 + 1, i % 100 + 1] for i in range(3000)]
    engine.score(PROMPTS, CHOICES)
    engine.precision.fast.error = 0.1
    choices = [[[1]]] * len(prompts)
    assert_allclose(engine.score(prompts, choices).logprobs, exact.score(prompts, choices).logprobs, atol=1e-5)


def test_a_small_error_is_kept_and_reported(exact):
    engine = skewed(exact, 0.002)
    engine.score(PROMPTS, [[[1], [2]]] * len(PROMPTS))
    assert engine.describe()["precision"] == "skewed"
    assert engine.describe()["largest_error"] == pytest.approx(0.002, abs=1e-5)


def test_a_tie_under_a_correction_is_decided_in_fp32(exact):
    choices = [[[1], [2]]] * len(PROMPTS)
    truth = exact.score(PROMPTS, choices).logprobs
    correction = truth[7] - [0, 0.001]

    def corrected(scores):
        return scores.logprobs - correction

    assert corrected(skewed(exact, 0.002).score(PROMPTS, choices))[7].argmax() == 0
    found = skewed(exact, 0.002).score(PROMPTS, choices, rules=[corrected])
    assert_array_equal(corrected(found).argmax(1), (truth - correction).argmax(1))


def test_a_raw_tie_is_decided_in_fp32(exact):
    embeddings = exact.model.stack.parameters["vocabulary.weight"]
    embeddings[2] = embeddings[1] + 1e-4 * torch.randn(embeddings.shape[1], generator=torch.Generator().manual_seed(0))
    choices = [[[1], [2]]] * len(PROMPTS)
    truth = exact.score(PROMPTS, choices).logprobs.argmax(1)
    assert truth.any()
    assert_array_equal(skewed(exact, 0.002).score(PROMPTS, choices).logprobs.argmax(1), truth)


def test_exact_scores_skip_the_fast_ops(exact):
    found = skewed(exact, 0.002).score(PROMPTS, CHOICES, exact=True)
    assert_array_equal(found.logprobs, exact.score(PROMPTS, CHOICES).logprobs)


def test_a_chosen_precision_never_gives_nan(exact):
    with pytest.raises(KshotError, match="not finite"):
        skewed(exact, np.nan, "fp16").score(PROMPTS, CHOICES)
