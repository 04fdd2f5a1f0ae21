"""The error taxonomy, its verdict sheet, prompt sensitivity and cost."""

import csv
import math

import numpy as np
import pandas as pd
import pytest

from kshot.eval.analysis.cost import Cost, break_even, pareto, per_device_hour
from kshot.eval.analysis.sensitivity import sensitivities
from kshot.eval.analysis.systems import Dataset, results
from kshot.eval.analysis.taxonomy import confused_pairs, cue_links, error_kinds, find_errors
from kshot.eval.report.verdicts import sync_verdicts
from tests.eval.synthetic import POLARITY, Maker


def kinds_of(kind, labels, rows):
    found = error_kinds(Dataset("task", "test", kind, len(rows), None, labels, None, False), rows)
    return {name: np.flatnonzero(flags).tolist() for name, flags in found.items()}


def systems_of(maker):
    [found] = results(maker.finish()).values()
    return found


def test_kinds_of_wrong_answer():
    rows = pd.DataFrame(
        [
            (["red fox"], "a dragon", False, 0.0, False, 0.95),
            (["red fox"], "a dragon", False, 0.0, False, 0.1),
            ([], "fox", True, 0.0, False, 0.6),
            (["red fox"], "", True, 0.0, False, 0.6),
            (["red fox"], "fox", True, 0.67, False, 0.6),
            (["red fox"], "river", True, 0.0, False, 0.6),
            (["red fox"], "Red Fox", False, 1.0, True, 0.99),
        ],
        columns=["answers", "prediction", "supported", "f1", "correct", "confidence"],
    )
    assert kinds_of("question", (), rows) == {
        "hallucination": [0],
        "unsupported answer": [0, 1],
        "abstention failure": [2],
        "needless abstention": [3],
        "span boundary": [4],
        "wrong span": [5],
        "overconfidence": [0],
    }


def test_polarity_flips_and_their_link_to_cues():
    texts = ["it is n't good", "Never dull", "very nice", "a notable knot", "some everyday fare"]
    rows = pd.DataFrame({"text": texts, "correct": [False, False, False, True, True]})
    expected = {"polarity flip": [0, 1, 2], "flip with negation": [0, 1], "flip with intensifier": [2]}
    assert kinds_of("classification", POLARITY, rows) == expected
    assert kinds_of("classification", ("spam", "ham"), rows) == {"label confusion": [0, 1, 2]}
    negation = cue_links(rows)[0]
    assert (negation.rows, negation.with_cue, negation.without_cue, negation.p) == pytest.approx((2, 1, 1 / 3, 0.4))


def test_confused_pairs_leave_out_what_is_right_or_never_happens():
    assert confused_pairs(np.array([[9, 1, 0], [0, 9, 0], [4, 0, 9]]), 5) == [(2, 0), (0, 1)]


def test_the_most_confident_errors_are_listed(tmp_path):
    maker = Maker(tmp_path)
    rows, reworded = maker.add(), maker.add(template="other")
    [system] = systems_of(maker)
    errors, wrong = find_errors(maker.run, system, system.cells[1:]), rows[~rows["correct"]]
    listed = [example["example"] for example in errors.examples if example["kind"] == "polarity flip"]
    assert listed == wrong.nlargest(10, "confidence")["id"].tolist()
    assert errors.counts["depends on wording"] == (~rows["correct"] & reworded["correct"]).sum()


def test_each_sweep_varies_one_thing_on_the_same_seeds(tmp_path):
    maker = Maker(tmp_path, shots=4, seed=42)
    base, reworded = maker.add(), maker.add(template="other")
    orders = [maker.add(settings={"order": order}) for order in (1, 2)]
    persona = maker.add(settings={"persona": "Be brief."})
    maker.add(seed=43, skill=3)
    maker.add(settings={"layers": 2})
    found = {sweep.factor: sweep for sweep in sensitivities(maker.run, systems_of(maker))}
    for factor, others in {"template": [reworded], "order": orders, "persona": [persona]}.items():
        assert list(found[factor].scores.values()) == pytest.approx([r["correct"].mean() for r in [base, *others]])
        assert found[factor].changed == np.any([r["prediction"] != base["prediction"] for r in others], axis=0).mean()


def test_the_pareto_frontier_with_ties():
    assert pareto([3, 1, 2, 2, 4, 1, 3], [0.9, 0.5, 0.4, 0.7, 0.9, 0.3, 0.9]) == [1, 3, 0, 6]


def test_break_even_and_score_per_hour(tmp_path):
    maker = Maker(tmp_path, n=100)
    rows = maker.add_trained(seconds=1799, pace=0.01)
    maker.add(pace=0.03)
    maker.add(shots=1, pace=0.01)
    maker.add(shots=2, pace=0.03, hardware={"name": "a card"})
    found = systems_of(maker)
    trained, slow, fast, elsewhere = map(Cost.of, found)
    assert break_even(trained, slow) == pytest.approx((1799 / 0.06, 1799 / 0.02))
    assert break_even(trained, fast) == (math.inf, math.inf)
    assert break_even(trained, elsewhere) == (None, None)
    assert per_device_hour(found[0]) == pytest.approx(2 * rows["correct"].mean())


def test_times_from_different_hardware_are_not_averaged(tmp_path):
    maker = Maker(tmp_path, shots=4)
    maker.add(seed=42)
    maker.add(seed=43, hardware={"name": "a card"})
    assert Cost.of(systems_of(maker)[0]).bulk is None


def errors(*keys):
    return [{"key": key, "kind": "span boundary", "text": f"=é,\n{key}", "confidence": None} for key in keys]


@pytest.mark.parametrize("separator", [",", ";"])
def test_verdicts_are_read_back_and_never_lost(tmp_path, separator):
    sheet = tmp_path / "verdicts.csv"
    assert sync_verdicts(sheet, errors("k1", "k2")).marks == {}
    table = pd.read_csv(sheet).assign(verdict=["Yes ", "no"], note=["- a, b", ""], mine="kept").iloc[::-1, ::-1]
    sheet.write_bytes(table.to_csv(sep=separator, index=False).rstrip().encode())
    saved = sheet.read_bytes()

    verdicts = sync_verdicts(sheet, errors("k1", "k3"))
    assert verdicts.marks == {"k1": {"verdict": "yes", "note": "- a, b"}}
    assert verdicts.tally == {("span boundary", "yes"): 1}
    assert sheet.read_bytes().startswith(saved)
    with sheet.open(encoding="utf-8", newline="") as file:
        rows = [(row["key"], row["text"]) for row in csv.DictReader(file, delimiter=separator)]
    assert rows == [(key, f"'=é,\n{key}") for key in ("k2", "k1", "k3")]
    assert sync_verdicts(sheet, errors("k2")).marks["k2"]["verdict"] == "no"


@pytest.mark.parametrize("content", [b"key,verdict\nk1,tr\xe8s", b'key,verdict\nk1,"yes', b"my,own\nnotes,here", b""])
def test_a_sheet_that_cannot_be_read_is_left_alone(tmp_path, content):
    sheet = tmp_path / "verdicts.csv"
    sheet.write_bytes(content)
    assert "left as it is" in sync_verdicts(sheet, errors("k9")).problem
    assert sheet.read_bytes() == content
