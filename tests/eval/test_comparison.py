"""Paired tests, and which cells are averaged, paired and recommended."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kshot.errors import KshotError
from kshot.eval.analysis import significance
from kshot.eval.analysis.comparison import UNCLEAR, compare
from kshot.eval.analysis.recommendation import contenders, recommend
from kshot.eval.analysis.systems import results, summary
from tests.eval.synthetic import Maker


def bootstrap(a, b, groups=None, same_seeds=True):
    a, b = np.atleast_2d(a).astype(float), np.atleast_2d(b).astype(float)
    groups = np.arange(a.shape[1]) if groups is None else groups
    return significance.difference(*significance.resample([a, b], groups, np.ones(len(groups))), same_seeds)


def test_seed_test_on_a_worked_value():
    test = significance.seed_test(np.array([0.01, 0.02, 0.03]))
    t = 2 * math.sqrt(3)
    assert (test.t, test.cohen_d, test.p) == pytest.approx((t, 2, 1 - t / math.sqrt(2 + t * t)))


@pytest.mark.parametrize(
    ("differences", "p", "note"),
    [([0.1], None, "fewer than two"), ([0, 0, 0], 1, "equal"), ([0.3 - 0.2, 0.2 - 0.1], None, "same difference")],
)
def test_seed_test_states_its_degenerate_cases(differences, p, note):
    test = significance.seed_test(np.array(differences))
    assert test.p == p and note in test.note


def test_mcnemar_holm_and_bland_altman_on_worked_values():
    a, b = np.array([1] * 8 + [0] * 2 + [1] * 5, bool), np.array([0] * 8 + [1] * 2 + [1] * 5, bool)
    assert significance.mcnemar(a, b) == (8, 2, pytest.approx(2 * (1 + 10 + 45) / 1024))
    assert significance.mcnemar(a, a) == (0, 0, 1)
    assert significance.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    agreement = significance.bland_altman(np.array([0.6, 0.7, 0.8]), np.full(3, 0.5))
    assert (agreement.bias, agreement.low, agreement.high) == pytest.approx((0.2, 0.004, 0.396))
    assert significance.bland_altman(np.ones(1), np.zeros(1)) == significance.Agreement(1, 1, 1)


def test_the_bootstrap_agrees_with_scipy():
    rng = np.random.default_rng(0)
    b = rng.random(500)
    a = b + rng.normal(0.01, 0.1, 500)
    reference = stats.bootstrap((a - b,), np.mean, method="percentile", random_state=rng)
    found = bootstrap(a, b)
    assert (found.low, found.high) == pytest.approx(reference.confidence_interval, abs=0.2 * reference.standard_error)
    # A standard error from 2,000 resamples is itself uncertain by 1.6%.
    assert stats.norm.isf(found.p / 2) == pytest.approx(abs(stats.ttest_rel(a, b).statistic), rel=0.05)


def test_copies_within_a_group_add_no_evidence():
    a, b = np.random.default_rng(0).random((2, 40))
    alone, copied = bootstrap(a, b), bootstrap(a.repeat(10), b.repeat(10), np.arange(40).repeat(10))
    assert (copied.low, copied.high, copied.p) == pytest.approx((alone.low, alone.high, alone.p))


def test_seeds_that_disagree_widen_the_interval():
    a = np.array([[0.9], [0.9], [0.3]]).repeat(1000, axis=1)
    found = bootstrap(a, np.full(1000, 0.6), same_seeds=False)
    assert found.value == pytest.approx(0.1) and found.low < 0 < found.high


def test_few_groups_cannot_be_significant():
    assert bootstrap(np.ones(4), np.zeros(4)).p == 2 / 2**4
    assert bootstrap(np.ones(50), np.zeros(50), np.zeros(50, int)).p == 1
    assert bootstrap(np.ones(50), np.ones(50)) == significance.Difference(0, 0, 0, 1)


def test_only_seeds_are_averaged(tmp_path):
    maker = Maker(tmp_path, shots=4, seed=42)
    scores = [maker.add(seed=seed)["correct"].mean() for seed in (42, 43, 44)]
    maker.add(n=30, settings={"limit": 30})
    maker.add(seed=45, text="other data ")
    maker.add(settings={"layers": 2})
    maker.add(settings={"precision": "fp32"})
    maker.add(model="someone/gpt2")
    maker.add(template="other")
    maker.add(split="calibration")
    run = maker.finish()
    table = summary(run)
    assert sorted(table["seeds"]) == [1] * 6 + [3]
    assert table.loc[0, ["accuracy", "accuracy_sd"]].tolist() == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)]
    )
    names = [system.name for system in next(iter(results(run).values()))]
    assert len(names) == len(set(names)) == 4


def test_a_seed_that_lacks_a_template_is_left_out_of_the_spread(tmp_path):
    maker = Maker(tmp_path, shots=4)
    weak, strong = (maker.add(seed=42, template=name, skill=skill) for name, skill in (("a", 0), ("b", 3)))
    again = maker.add(seed=43, template="a", skill=0)
    [[system]] = results(maker.finish()).values()
    estimate = system.estimate("accuracy")
    assert estimate.sd is None
    assert estimate.mean == pytest.approx((pd.concat([weak, again])["correct"].mean() + strong["correct"].mean()) / 2)


def test_the_recommendation_is_chosen_on_held_out_rows_and_never_transductive(tmp_path):
    maker = Maker(tmp_path, n=300, shots=4)
    skills = {("prompt", "a"): (0.1, 3), ("prompt+contextual", "b"): (1.5, 1), ("prompt+batch", "b"): (4, 4)}
    for (method, template), pair in skills.items():
        for split, skill in zip(("calibration", "validation"), pair, strict=True):
            for seed in (42, 43):
                maker.add(method=method, template=template, split=split, skill=skill, seed=seed)
    run = maker.finish()
    [choice] = recommend(run)
    assert [choice.cell[key] for key in ("split", "method", "template")] == ["calibration", "prompt+contextual", "b"]
    assert [(cell["split"], cell["seed"]) for cell in choice.cells] == [("validation", 42), ("validation", 43)]
    [found] = results(run).values()
    assert [system.label for system in contenders(found, [choice])] == ["gpt2 prompt+contextual, 4-shot (recommended)"]
    assert [system.label for system in contenders(found, [])] == ["gpt2 prompt, 4-shot (oracle)"]


def test_compare_pairs_rows_by_id_and_seeds_by_number(tmp_path):
    one, other = Maker(tmp_path / "a", n=300), Maker(tmp_path / "b", n=300, edit=lambda rows: rows[::-1])
    a = [one.add_trained(seed=seed)["correct"] for seed in (42, 43, 44)]
    b = [other.add(seed=seed, shots=4, skill=0.5)["correct"].sort_index() for seed in (44, 43, 42)][::-1]
    [row] = compare(one.finish(), other.finish()).to_dict("records")
    means = [[rows.mean() for rows in side] for side in (a, b)]
    assert row["difference"] == pytest.approx(np.mean(means[0]) - np.mean(means[1]))
    assert row["t_p"] == pytest.approx(stats.ttest_rel(*means).pvalue)
    assert (row["only_a"], row["only_b"]) == ((a[0] & ~b[0]).sum(), (b[0] & ~a[0]).sum())
    assert (row["verdict"], row["groups"], row["agreement_on"]) == ("a is better", 100, "gold label's probability")


@pytest.mark.parametrize("kind", ["classification", "question", "last_word", "perplexity"])
def test_a_run_does_not_differ_from_itself(tmp_path, kind):
    maker = Maker(tmp_path, kind=kind)
    maker.add()
    [row] = compare(*[maker.finish()] * 2).to_dict("records")
    assert (row["difference"], row["p_holm"], row["verdict"], row["t_p"]) == (0, 1, UNCLEAR, None)
    assert "fewer than two seeds" in row["note"]


def test_compare_uses_shared_examples_and_refuses_other_data(tmp_path):
    runs = []
    for name, given in {"all": {}, "some": {"n": 30, "settings": {"limit": 30}}, "other": {"text": "other "}}.items():
        maker = Maker(tmp_path / name)
        maker.add(**given)
        runs.append(maker.finish())
    [row] = compare(runs[0], runs[1]).to_dict("records")
    assert row["n"] == 30 and "shared by 90 and 30" in row["note"]
    assert row["score_a"] == pytest.approx(runs[0].rows(runs[0].cells[0])["correct"][:30].mean())
    with pytest.raises(KshotError, match="share no examples"):
        compare(runs[0], runs[2])
