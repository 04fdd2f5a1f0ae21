"""Metrics, calibration and selective prediction, against scikit-learn, statsmodels and worked values."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax, logit
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from statsmodels.stats.proportion import proportion_confint

from kshot.errors import KshotError
from kshot.eval.analysis.calibration import Calibrator, cross_fit, fit_logistic, fit_temperature, grouped_folds
from kshot.eval.analysis.metrics import cell_metrics
from kshot.eval.analysis.reliability import ece, reliability_bins
from kshot.eval.analysis.selective import coverage_curve, curve_area, fit_threshold
from kshot.eval.methods.rows import label_columns


def rows_of(scores, gold, groups=None):
    gold = np.asarray(gold)
    return pd.DataFrame({"id": range(len(gold)), "group": groups, "label": gold, **label_columns(scores, gold)})


def planted(n, classes=3, temperature=1.0, seed=0):
    """Rows whose scores are calibrated once divided by `temperature`."""
    rng = np.random.default_rng(seed)
    scores = 2 * rng.normal(size=(n, classes))
    return rows_of(scores * temperature, (scores + rng.gumbel(size=scores.shape)).argmax(1))


@pytest.mark.parametrize("classes", [2, 5])
def test_classification_metrics_equal_scikit_learn(classes):
    rows = planted(400, classes, temperature=2)
    gold, predicted, probabilities = rows["label"], rows["prediction"], np.exp(np.stack(rows["logprobs"]))
    expected = {
        "accuracy": sk.accuracy_score(gold, predicted),
        "precision": sk.precision_score(gold, predicted, average="macro"),
        "recall": sk.recall_score(gold, predicted, average="macro"),
        "macro_f1": sk.f1_score(gold, predicted, average="macro"),
        "balanced_accuracy": sk.balanced_accuracy_score(gold, predicted),
        "nll": sk.log_loss(gold, probabilities),
        "brier": sk.brier_score_loss(gold, probabilities, scale_by_half=True),
        "baseline": gold.value_counts(normalize=True).max(),
    }
    found = cell_metrics("classification", rows, list("abcde")[:classes])
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_one_class_and_a_zero_probability_give_finite_figures():
    found = cell_metrics("classification", rows_of([[0, 1, 0], [0, -np.inf, -1]], [1, 1]), "abc")
    assert (found["accuracy"], found["balanced_accuracy"], found["baseline"]) == (0.5, 0.5, 1)
    assert found["macro_f1"] == pytest.approx((0 + 2 / 3) / 2)  # the third class never occurs
    json.dumps(found, allow_nan=False)


def test_predictions_without_probabilities_have_the_same_keys():
    rows = planted(20)
    full, bare = (
        cell_metrics("classification", r, "abc") for r in (rows, rows.assign(logprobs=None, confidence=np.nan))
    )
    assert bare.keys() == full.keys()
    assert (bare["accuracy"], bare["ece"], bare["nll"]) == (full["accuracy"], None, None)


def test_choices_may_differ_in_number():
    logprobs = [np.log([0.8, 0.2]), np.log([0.5, 0.25, 0.25])]
    rows = pd.DataFrame({"label": [0, 2], "logprobs": logprobs, "confidence": [0.8, 0.5], "correct": [True, False]})
    assert cell_metrics("choice", rows)["nll"] == pytest.approx(-math.log(0.8 * 0.25) / 2)


def test_question_metrics_keep_their_keys_without_unanswerable_questions():
    rows = pd.DataFrame(
        {"answers": [["red fox"], ["Paris"], []], "prediction": ["fox", "paris", ""], "correct": [False, True, True]}
    ).assign(confidence=[0.5, 0.9, 0.6], no_answer=[0.2, 0.1, 0.6])
    whole, answerable = cell_metrics("question", rows), cell_metrics("question", rows[:2])
    assert [whole[key] for key in ("exact", "f1", "baseline")] == pytest.approx([2 / 3, (2 / 3 + 2) / 3, 1 / 3])
    assert whole["brier"] == pytest.approx((0.25 + 0.01 + 0.16) / 3)
    assert answerable.keys() == whole.keys()
    assert (whole["NoAns_exact"], answerable["NoAns_exact"]) == (1, None)


def test_perplexities_pool_the_texts():
    rows = pd.DataFrame({"logprob": np.log([2.0**-8, 2.0**-16]), "tokens": [3, 5], "words": [2, 4], "bytes": [9, 15]})
    expected = {"token_perplexity": 8, "word_perplexity": 16, "byte_perplexity": 2, "bits_per_byte": 1}
    assert cell_metrics("perplexity", rows) == pytest.approx(expected)
    assert cell_metrics("perplexity", rows.assign(logprob=-9000.0))["word_perplexity"] is None


@pytest.mark.parametrize(("equal_mass", "strategy"), [(False, "uniform"), (True, "quantile")])
def test_reliability_bins_equal_scikit_learn(equal_mass, strategy):
    rng = np.random.default_rng(0)
    confidence, correct = rng.random(600), rng.random(600) < 0.6
    accuracy, mean = calibration_curve(correct, confidence, n_bins=15, strategy=strategy)
    bins = reliability_bins(confidence, correct, equal_mass=equal_mass)
    np.testing.assert_allclose(bins[["accuracy", "confidence"]].T, [accuracy, mean])


def test_ece_at_zero_one_and_a_bin_edge():
    confidence, correct = np.array([0, 0.2, 0.21, 0.9, 1]), np.array([1, 0, 1, 1, 0], bool)
    assert reliability_bins(confidence, correct, bins=5)["count"].tolist() == [2, 1, 2]
    assert ece(confidence, correct, bins=5) == pytest.approx((2 * 0.4 + 0.79 + 2 * 0.45) / 5)


@pytest.mark.parametrize("equal_mass", [False, True])
def test_ece_of_equal_confidences_is_their_gap(equal_mass):
    correct = np.arange(30) < 15
    assert ece(np.full(30, 0.9), correct, equal_mass=equal_mass) == pytest.approx(0.4)
    assert ece(np.full(30, 0.5), correct, equal_mass=equal_mass) == 0


def test_ece_of_two_classes_uses_the_top_label():
    # By the positive class's probability, the two rows would fall in different bins and give 0.5.
    rows = rows_of(np.log([[0.9, 0.1], [0.1, 0.9]]), [0, 0])
    assert cell_metrics("classification", rows, "ab")["ece"] == pytest.approx(0.4)


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_a_planted_temperature_is_recovered(temperature):
    rows = planted(20_000, temperature=temperature)
    assert Calibrator.fit("classification", rows).temperature == pytest.approx(temperature, rel=0.03)
    assert ece(cross_fit("classification", rows, 0.9).confidence, rows["correct"].to_numpy()) < 0.015


def test_degenerate_rows_give_a_stated_temperature():
    sure = log_softmax([[2.0, 0], [0, 2]], axis=1)
    assert fit_temperature(np.log(np.full((4, 2), 0.5)), np.array([0, 1, 1, 1])) == 1
    assert fit_temperature(np.array([[0, -np.inf], [0, -np.inf]]), np.array([0, 1])) == 1
    assert fit_temperature(sure, np.array([1, 0])) == pytest.approx(100, rel=1e-3)
    assert 0.01 <= fit_temperature(sure, np.array([0, 1])) < 0.1


def test_the_logistic_map_equals_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.01, 0.99, 20_000)
    correct = rng.random(20_000) < expit(0.5 * logit(confidence) - 1)
    reference = LogisticRegression(alpha=1e-9).fit(logit(confidence)[:, None], correct)
    assert fit_logistic(confidence, correct) == pytest.approx(
        (reference.coef_[0, 0], reference.intercept_[0]), abs=2e-3
    )


def test_the_logistic_map_with_no_right_answer():
    rows = pd.DataFrame({"confidence": [0, 0.3, 0.6, 1] * 2, "correct": False})
    assert Calibrator.fit("question", rows).confidence(rows) == pytest.approx([1 / 10] * 8, abs=0.05)


def test_a_row_is_never_scored_by_what_its_group_fitted():
    groups = np.arange(300) // 10
    rows = planted(300).assign(group=groups)
    assert (pd.Series(grouped_folds(groups)).groupby(groups).nunique() == 1).all()
    relabelled = rows_of(
        np.stack(rows["logprobs"]), np.where(groups == 0, (rows["label"] + 1) % 3, rows["label"]), groups
    )
    before, after = (cross_fit("classification", one, 0.8) for one in (rows, relabelled))
    np.testing.assert_array_equal(before.confidence[:10], after.confidence[:10])
    np.testing.assert_array_equal(before.accepted[:10], after.accepted[:10])
    assert not np.allclose(before.confidence, after.confidence)
    assert cross_fit("classification", rows.assign(group="one"), 0.8) is None


def test_tied_rows_enter_the_curve_together():
    confidence, correct = np.array([0.5, 0.9, 0.5, 0.1]), np.array([1, 1, 0, 0], bool)
    curve = coverage_curve(confidence, correct)
    np.testing.assert_allclose(curve[["coverage", "accuracy"]], [[0.25, 1], [0.75, 2 / 3], [1, 0.5]])
    assert curve_area(confidence, correct) == pytest.approx(0.25 + 0.5 * 2 / 3 + 0.25 * 0.5)
    assert curve_area(np.full(4, 0.7), correct) == 0.5


def test_the_threshold_rests_on_the_clopper_pearson_bound():
    rows = planted(2000)
    confidence, correct = rows["confidence"].to_numpy(), rows["correct"].to_numpy()
    threshold = fit_threshold(confidence, correct, 0.85)
    kept = correct[threshold.accepts(confidence)]
    assert threshold.lower_bound == pytest.approx(proportion_confint(kept.sum(), len(kept), 0.1, "beta")[0])
    assert 0.85 <= threshold.lower_bound < threshold.accuracy == kept.mean()


def test_the_threshold_seldom_misses_its_target():
    # Calibrated and uniform on [0.5, 1], the rows above t have an accuracy of (1 + t) / 2.
    rng, draws = np.random.default_rng(0), 400
    confidences = rng.uniform(0.5, 1, (draws, 1000))
    thresholds = [fit_threshold(one, rng.random(1000) < one, 0.9).value for one in confidences]
    assert np.mean([value is not None and value < 0.8 for value in thresholds]) < 0.08  # 5%, and three standard errors
    assert np.mean([value is not None for value in thresholds]) > 0.9


def test_a_target_out_of_reach_is_said_to_be():
    confidence, correct = np.linspace(0.9, 1, 20), np.ones(20, bool)
    threshold = fit_threshold(confidence, correct, 0.95)
    assert threshold.value is None and not threshold.accepts(confidence).any()
    assert threshold.lower_bound == pytest.approx(0.05 ** (1 / 20))
    assert "cannot be met with these 20 rows" in str(threshold)
    with pytest.raises(KshotError, match="between 0 and 1"):
        fit_threshold(confidence, correct, 95)
