"""SQuAD v2.0 scoring against worked values and the official script's output."""

import json

import pytest

from kshot.errors import KshotError
from kshot.eval.analysis.squad import exact_match, f1, read_no_answer, read_predictions, squad_scores
from kshot.eval.tasks.loading import load_task


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "overlap"),
    [
        ("The  U.S. Army!", ["navy", "us army"], 1, 1),
        ("red red fox", ["red dog"], 0, 0.4),
        ("", [], 1, 1),
        ("fox", [], 0, 0),
        ("", ["fox"], 0, 0),
        ("", ["the", "fox"], 0, 0),
    ],
)
def test_one_answer(prediction, answers, exact, overlap):
    assert (exact_match(prediction, answers), f1(prediction, answers)) == (exact, pytest.approx(overlap))


def test_threshold_and_best_threshold():
    figures = squad_scores([["a cat"], ["dog"], [], []], ["cat", "dog", "fox", ""], [0.1, 0.7, 0.9, 0.2], 0.5)
    assert (figures["exact"], figures["HasAns_exact"], figures["NoAns_exact"]) == (0.75, 0.5, 1)
    assert (figures["best_exact"], figures["best_exact_thresh"]) == (1, 0.7)


def test_keys_do_not_depend_on_the_subset():
    answerable = squad_scores([["cat"]], ["cat"])
    assert answerable.keys() == squad_scores([["cat"], []], ["cat", ""]).keys()
    assert (answerable["NoAns_f1"], answerable["NoAns_total"]) == (None, 0)


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_predictions, '{"a": "x"}', r"lacks 1 of 2 questions \('b'\)"),
        (read_predictions, '{"a": "x", "b": null}', "id 'b': expected text"),
        (read_predictions, '["x", "y"]', "expected one JSON object"),
        (read_no_answer, '{"a": 0.5, "b": NaN}', "id 'b': expected a finite number"),
    ],
)
def test_bad_prediction_files(tmp_path, read, content, message):
    (tmp_path / "file.json").write_text(content)
    with pytest.raises(KshotError, match=message):
        read(tmp_path / "file.json", ["a", "b"])


@pytest.mark.parametrize(("model", "odds"), [("bert", None), ("xlnet", "xlnet.null_odds.json")])
def test_real_predictions_get_the_official_figures(data_dir, model, odds):
    folder = data_dir / "squad_v2/predictions"
    examples = load_task("squad_v2", data_dir).split("validation").examples
    ids = [example.id for example in examples]
    no_answer = read_no_answer(folder / odds, ids) if odds else None
    figures = squad_scores([e.answers for e in examples], read_predictions(folder / f"{model}.json", ids), no_answer)
    as_official = {key: value * (100 if key.endswith(("exact", "f1")) else 1) for key, value in figures.items()}
    assert as_official == pytest.approx(json.loads((folder / f"{model}.scores.json").read_text()), rel=0, abs=1e-9)
