import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from kshot.errors import KshotError
from kshot.eval import api
from kshot.eval.analysis.calibration import Calibrator
from kshot.eval.store import Run

NEW = [f"invoice refund case {index}" for index in range(9)] + ["parcel late again"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, write_tickets):
    """The study of a table, which is then deleted."""
    folder = tmp_path_factory.mktemp("tickets")
    table, models = (
        write_tickets(folder / "tickets.csv", 40),
        {"decoder": tiny_model("gpt2"), "encoder": tiny_model("bert")},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kshot.eval.report.build.build_report", lambda run: None)
        api.study(table, preset="quick", epochs=1, min_steps=0, latency_calls=0, out=folder / "run", **models)
    table.unlink()
    return folder / "run"


@pytest.fixture
def label(run, tmp_path, write_table):
    def label(texts, **options):
        return api.predict(run, write_table(tmp_path / "new.csv", ["text"], [[text] for text in texts]), **options)

    return label


def test_every_method_is_scored_on_one_stored_split(run):
    (file,) = (run / "splits").iterdir()
    stored, opened = pd.read_csv(file, dtype=str), Run(run)
    assert stored["id"].is_unique and set(stored.groupby(["split", "label"]).size()) == {8, 24}
    for cell in opened.cells:
        assert set(opened.rows(cell)["id"]) == set(stored["id"][stored["split"] == cell["split"]])
    used = {
        (cell["method"], cell["shots"]): cell["labelled_rows"] for cell in opened.cells if "+" not in cell["method"]
    }
    assert used == {
        **{("prompt", 0): 0, ("prompt", 4): 4, ("prompt", 8): 72, ("mask", 0): 0},
        **{(method, None): 72 for method in ("ngram", "lstm", "finetune")},
    }


@pytest.mark.parametrize("method", ["prompt+contextual", "mask", "ngram", "lstm", "finetune"])
def test_a_row_gets_the_same_answer_alone_or_in_any_file(method, label):
    mixed = label(NEW, method=method)
    for part in (slice(9, None), slice(0, 9)):
        pd.testing.assert_frame_equal(label(NEW[part], method=method), mixed[part].reset_index(drop=True), atol=1e-5)


@pytest.mark.parametrize("shots", [4, 8])
def test_the_frozen_method_is_the_one_that_the_run_scored(shots, run, label, monkeypatch):
    opened = Run(run)
    cell = next(
        c for c in opened.cells if (c["method"], c["shots"], c["split"]) == ("prompt+contextual", shots, "calibration")
    )
    monkeypatch.setattr("kshot.eval.api.choose", lambda *given: cell)
    rows = opened.rows(cell)
    labelled = label(rows["text"], precision="auto")
    assert list(labelled["label"]) == [cell["labels"][index] for index in rows["prediction"]]
    np.testing.assert_allclose(
        labelled["confidence"], Calibrator.fit("classification", rows).confidence(rows), atol=1e-3
    )


def test_the_best_method_abstains_to_meet_a_target(label):
    labelled = label(["password locked number 3", "nothing in common"], target_accuracy=0.8)
    assert labelled["label"][0] == "login_problem" and list(labelled["abstained"]) == [False, True]
    with pytest.raises(KshotError, match="cannot be met with these 24 rows"):
        label(NEW, target_accuracy=0.99)


def test_the_users_columns_come_back_as_text(run, tmp_path, write_table, command):
    rows = [["007", "=cmd() parcel late", "NA"], ["008", "", "x"]]
    table = write_table(tmp_path / "new.csv", ["code", "Message", "Label"], rows)
    line = ["predict", run, table, "--text", "message"]
    status, out, _ = command(*line)
    written = pd.read_csv(run / "predictions/new.csv", dtype=str, keep_default_na=False)
    assert status == 0 and out.startswith("2 rows, 1 abstained")
    assert list(written) == ["code", "Message", "Label", "predicted_label", "confidence", "abstained"]
    assert written.iloc[:, :4].to_numpy().tolist() == [
        ["007", "'=cmd() parcel late", "NA", "shipping"],
        ["008", "", "x", ""],
    ]
    command(*line, "--out", tmp_path / "out.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=cmd() parcel late", "s")
    for name, read in (("out.parquet", pd.read_parquet), ("out.json", pd.read_json)):
        command(*line, "--out", tmp_path / name)
        assert read(tmp_path / name)["Message"][0] == "=cmd() parcel late"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "prompt+batch"}, "never deployed"),
        ({"method": "magic"}, "has no method 'magic'"),
        ({"task": "other"}, "name one with --task"),
        ({"text": "body"}, "has no column 'body'"),
        ({"out": "new.csv"}, "would be overwritten"),
        ({"out": "new.doc"}, "cannot write a table"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, label, no_loading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KshotError, match=message):
        label(NEW, **options)


def test_a_run_without_held_out_cells_answers_questions_until_its_model_changes(model, tmp_path, write_table):
    folder = shutil.copytree(model, tmp_path / "model")
    api.prompt("demo_questions", model=folder, limit=6, max_new_tokens=3, latency_calls=0, out=tmp_path / "run")
    table = write_table(tmp_path / "new.csv", ["question", "context"], [["Who?", "a warm film"]])
    assert list(api.predict(tmp_path / "run", table))[2:] == ["answer", "confidence", "abstained"]
    config = Path(folder, "config.json")
    config.write_text(config.read_text().replace("gelu_new", "relu"))
    with pytest.raises(KshotError, match="has changed since the run"):
        api.predict(tmp_path / "run", table)
