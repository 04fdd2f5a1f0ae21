import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from kshot.errors import KshotError
from kshot.eval import api
from kshot.eval.analysis.metrics import cell_metrics, headline
from kshot.eval.analysis.systems import summary
from kshot.eval.methods.prompt import Prompt
from kshot.eval.store import Run

FORMAT_1 = Path(__file__).parent / "format1"
SMALL = {"limit": 4, "latency_calls": 0}


@pytest.fixture
def passes(monkeypatch):
    """The seed of each pass that is computed. Append to `faults` a (seed, error) for a pass to raise."""

    class Passes(list):
        faults = ()

    computed, predict = Passes(), Prompt.predict

    def spy(self, examples, progress):
        if error := dict(computed.faults).get(self.cell.seed):
            raise error
        computed.append(self.cell.seed)
        return predict(self, examples, progress)

    monkeypatch.setattr(Prompt, "predict", spy)
    return computed


@pytest.fixture
def line(model, tmp_path):
    return f"prompt demo_sentiment --model {model} --shots 2 --limit 4 --latency-calls 0 --out {tmp_path}".split()


def seeds(path):
    return sorted({cell["seed"] for cell in Run(path).cells})


def test_the_same_command_loads_and_computes_nothing(line, command, request):
    first = command(*line)
    request.getfixturevalue("no_loading")
    assert command(*line)[:2] == first[:2]


def test_changed_data_is_recomputed_and_the_old_cells_are_kept(model, tmp_path, write_tickets, passes):
    table, out = write_tickets(tmp_path / "tickets.csv"), tmp_path / "run"
    original = table.read_text()
    first = api.prompt(table, model=model, shots=[0, 2], seeds=1, out=out, **SMALL)
    table.write_text(original.replace("number", "no."))
    second = api.prompt(table, model=model, out=out, **SMALL)
    run = Run(out)
    assert [cell["id"] for cell in run.cells] == list(second["id"])
    assert {cell["id"] for cell in run.superseded} == set(first["id"])
    table.write_text(original)
    assert api.prompt(table, model=model, shots=[0, 2], seeds=1, out=out, **SMALL).equals(first)
    assert passes == [None, 1, None] and {cell["id"] for cell in Run(out).cells} == set(first["id"])


def test_changed_weights_or_wording_are_recomputed(model, tiny_model, tmp_path, passes):
    folder, options = shutil.copytree(model, tmp_path / "model"), SMALL | {"out": tmp_path / "run"}
    first = api.prompt("demo_sentiment", model=folder, **options)
    shutil.copy(Path(tiny_model("gpt2", initializer_range=0.2), "model.safetensors"), folder)
    assert api.prompt("demo_sentiment", model=folder, **options)["nll"][0] != first["nll"][0]
    last = api.prompt("demo_sentiment", model=folder, label_text={"positive": "good"}, **options)
    assert len(passes) == 3 and len(Run(tmp_path / "run").cells) == len(last)


def test_a_failing_cell_does_not_end_the_run(line, command, passes, tmp_path):
    passes.faults = [(43, RuntimeError("out of luck"))]
    status, out, err = command(*line)
    assert status == 1 and "±" in out and seeds(tmp_path) == [42, 44]
    assert "1 cell failed" in err and "seed=43" in err and err.endswith("RuntimeError: out of luck\n")
    passes.faults = []
    assert command(*line)[0] == 0 and passes == [42, 44, 43]


def test_ctrl_c_keeps_what_is_finished(line, command, passes, tmp_path):
    passes.faults = [(43, KeyboardInterrupt())]
    status, _, err = command(*line)
    assert status == 130 and "interrupted" in err and seeds(tmp_path) == [42]


@pytest.mark.parametrize(("writer", "name"), [(pd.DataFrame, "to_parquet"), (Path, "write_bytes")])
def test_a_full_disk_stops_the_run_and_loses_nothing(writer, name, line, command, tmp_path, monkeypatch, passes):
    def half_written(target, destination, **options):
        (target if writer is Path else destination).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    command(*line, "--seeds", 42)
    with monkeypatch.context() as patch:
        patch.setattr(writer, name, half_written)
        status, _, err = command(*line)
    assert status == 1 and err.count("\n") == 1 and "No space left on device" in err
    assert seeds(tmp_path) == [42] and passes == [42, 43] and not list(tmp_path.rglob("*partial*"))
    assert command(*line)[0] == 0 and seeds(tmp_path) == [42, 43, 44]


def test_two_commands_on_one_folder_share_the_work(model, tmp_path, passes):
    def run(seeds):
        return api.prompt("demo_sentiment", model=model, shots=2, seeds=seeds, out=tmp_path, quiet=True, **SMALL)

    with ThreadPoolExecutor(2) as pool:
        frames = list(pool.map(run, [[1, 2, 3], [1, 4, 3]]))
    assert sorted(passes) == seeds(tmp_path) == [1, 2, 3, 4] and [len(frame) for frame in frames] == [9, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "environment": {}, "cel', "damaged"),
        ("[]", "damaged"),
        ('{"format": 1, "environment": {}, "cells": [{"task": "x"}]}', "damaged"),
        ('{"format": 2}', "upgrade kshot"),
    ],
)
def test_an_unreadable_results_file_is_named_and_left_alone(text, message, line, command, tmp_path):
    (tmp_path / "results.json").write_text(text)
    for arguments in (line, ["report", tmp_path]):
        status, _, err = command(*arguments)
        assert status == 1 and message in err and err.count("\n") == 1
    assert (tmp_path / "results.json").read_text() == text


def test_damaged_rows_are_named_and_deleting_them_recomputes(line, command, tmp_path, passes):
    command(*line)
    run = Run(tmp_path)
    file = run.file("cells", run.cells[0]["id"], ".parquet")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(KshotError, match="delete it and run"):
        run.rows(run.cells[0])
    file.unlink()
    assert command(*line)[0] == 0 and passes == [42, 43, 44, 42] and len(run.rows(run.cells[0])) == 4


def test_a_key_cannot_lead_out_of_the_folder():
    with pytest.raises(KshotError, match="is not a key"):
        Run(FORMAT_1).rows({"id": "../../secret"})


def test_a_run_of_format_1_still_opens(tmp_path, write_table):
    """Never regenerate this folder: it stands for the runs that users already have."""
    run = Run(FORMAT_1)
    assert json.loads((FORMAT_1 / "results.json").read_text())["format"] == 1
    for cell in run.cells:
        metrics = cell_metrics(cell["kind"], run.rows(cell), cell["labels"])
        for name in (headline(cell["kind"]), "ece"):
            assert metrics[name] == pytest.approx(cell["metrics"][name])
    assert {"prompt", "prompt+batch", "ngram"} <= set(summary(run)["method"])
    assert run.prompts(run.cells[0])["prompt"][0].endswith("\nSentiment:")
    table = write_table(tmp_path / "new.csv", ["sentence"], [["dull and boring"]])
    assert api.predict(FORMAT_1, table, task="demo_sentiment", method="ngram")["label"][0] == "negative"
