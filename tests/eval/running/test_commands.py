import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from kshot.errors import KshotError
from kshot.eval import api, arguments
from kshot.eval.cells import Settings
from kshot.eval.options import AXES, SETTINGS
from kshot.eval.store import Run
from kshot.eval.tasks.loading import load_task

ROOT = Path(__file__).parents[3]


def test_the_table_shows_mean_sd_and_baseline(model, tmp_path, command):
    line = f"prompt demo_sentiment --model {model} --shots 0,2 --seeds 1,2 --limit 10 --layers 1 --out {tmp_path}"
    status, out, err = command(*line.split(), "--latency-calls", 4)
    cells = Run(tmp_path).cells
    scores = [100 * cell["metrics"]["accuracy"] for cell in cells if cell["method"] == "prompt" and cell["shots"]]
    assert status == 0 and "[3/3]" in err
    assert f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}" in out
    assert "baseline, the majority label: accuracy 50.00" in out
    cost = cells[0]["cost"]
    assert cost["latency"]["calls"] == 4 and cost["examples_per_second"] == 10 / cost["seconds"]
    assert cells[0]["details"]["layers"] == 1 and cells[0]["settings"] == {"limit": 10, "layers": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prompt sst3", "unknown task"),
        ("prompt absent.csv", "absent.csv is not a file"),
        ("prompt demo_sentiment --bogus", "unrecognized arguments: --bogus"),
        ("frobnicate", "invalid choice"),
        ("prompt demo_sentiment --template nope", "has no template"),
        ("prompt demo_sentiment --split nope", "has no split"),
        ("prompt demo_sentiment --shots two", "--shots is 'two'"),
        ("prompt demo_sentiment --shots 1000", "lower --shots"),
        ("prompt demo_sentiment --shots 999999999", "out of range"),
        ("prompt demo_sentiment --limit 0", "--limit is '0'"),
        ("prompt demo_sentiment --precision int4", "--precision is 'int4'"),
        ("prompt demo_sentiment --device tpu", "unknown device"),
        ("prompt demo_sentiment --order 1", "--order needs demonstrations"),
        ("prompt demo_sentiment --answering span", "--answering does not apply"),
        ("prompt demo_questions --stride 64 --max-tokens 64", "--stride 64 is too long"),
        ("prompt demo_questions --method mask", "does not apply to demo_questions"),
        ("prompt demo_sentiment --method lstm", "use finetune"),
        ("prompt demo_sentiment --model no/such/folder", "no/such/folder"),
        ("finetune demo_sentiment --method ngram --epochs 2", "--epochs does not apply"),
        ("finetune demo_sentiment --split train", "cannot be scored on it"),
        ("finetune demo_sentiment --learning-rate nan", "--learning-rate is 'nan'"),
        ("study --preset slow", "unknown preset"),
        ("report nowhere", "has no results.json"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(line, message, command, no_loading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command(*line.split())
    assert status in (1, 2) and not out and err.count("\n") == 1 and message in err
    assert not list(tmp_path.iterdir())


def test_faults_that_need_the_model_get_one_line(model, tiny_model, command, tmp_path):
    for options, message in (
        (["--model", model, "--max-tokens", 8], "do not fit in 8 tokens"),
        (["--model", model, "--max-tokens", 2000], "reads 1024 tokens"),
        (["--model", model, "--chat"], "no chat template"),
        (["--model", tiny_model("bert")], "not a causal language model"),
    ):
        status, out, err = command("prompt", "demo_sentiment", "--shots", "0,2", *options, "--out", tmp_path)
        assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_python_refuses_an_unknown_keyword():
    with pytest.raises(KshotError, match="unknown option 'shot'"):
        api.prompt("demo_sentiment", shot=4)


def test_every_setting_is_an_option_of_some_command():
    assert list(SETTINGS) == [field.name for field in fields(Settings)]
    assert {*arguments.BOTH, *arguments.PROMPTING, *arguments.TRAINING} == {*AXES, *SETTINGS}


def test_heavy_libraries_are_imported_only_when_needed():
    script = """
import sys
from kshot.eval.cli import main
main(["prompt", "--bogus"])
assert not {"torch", "numpy", "pandas"} & set(sys.modules)
main(["prompt", "demo_sentiment", "--shots", "2", "--dry-run"])
assert "torch" in sys.modules and not {"matplotlib", "statsmodels", "datasets", "scipy", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)


class TestScore:
    EXAMPLES = load_task("demo_sentiment").split("validation").examples
    POSITIVE = np.array([0.8 if example.label else 0.3 for example in EXAMPLES[:45]] + [0.6] * 15)

    def test_probabilities_logits_and_labels_give_the_same_predictions(self, tmp_path, write_table):
        positive, ids = self.POSITIVE, [example.id for example in self.EXAMPLES]
        rows = list(zip(ids, positive, 1 - positive, strict=True))
        write_table(tmp_path / "shuffled.csv", ["ID", "Positive", "negative"], rows[::-1])
        lines = [json.dumps({"logits": [0, np.log(p / (1 - p))]}) for p in positive]
        (tmp_path / "logits.jsonl").write_text("\n".join(lines))
        write_table(tmp_path / "hard.csv", ["prediction"], [["positive" if p > 0.5 else "0"] for p in positive])
        files = ("shuffled.csv", "logits.jsonl", "hard.csv")
        first, second, hard = (
            api.score("demo_sentiment", tmp_path / name, out=tmp_path / "run").iloc[0] for name in files
        )
        expected = np.mean([(p > 0.5) == example.label for p, example in zip(positive, self.EXAMPLES, strict=True)])
        assert first["accuracy"] == second["accuracy"] == hard["accuracy"] == expected
        assert first["ece"] == pytest.approx(second["ece"]) and hard["ece"] is None

    @pytest.mark.parametrize(
        ("header", "rows", "message"),
        [
            (["negative", "positive"], [[0.5, 0.5]] * 59, "has 59 rows"),
            (["negative", "positive"], [[0.5, 0.9]] * 60, "sum to 1.4"),
            (["negative", "positive"], [[0.5, "nan"]] * 60, "row 2, column 'positive'"),
            (["negative", "positive"], [["-inf", "-inf"]] * 60, "no label has a finite score"),
            (["id", "prediction"], [[0, 1]] * 60, "given twice"),
            (["id", "prediction"], [[0, 1]], "lacks 59 ids"),
            (["label", "p"], [[1, 0.5]] * 60, "a column of probabilities for each"),
        ],
    )
    def test_a_file_that_does_not_fit_is_refused(self, header, rows, message, tmp_path, write_table):
        with pytest.raises(KshotError, match=message):
            api.score("demo_sentiment", write_table(tmp_path / "p.csv", header, rows), out=tmp_path / "run")

    def test_two_scored_files_can_be_compared(self, tmp_path, write_table, command):
        for name, labels in (("a", [example.label for example in self.EXAMPLES]), ("b", [1] * 60)):
            file = write_table(tmp_path / f"{name}.csv", ["prediction"], [[label] for label in labels])
            assert command("score", "demo_sentiment", file, "--out", tmp_path / name)[0] == 0
        status, out, _ = command("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "tests.csv")
        assert status == 0 and "a is better" in out and "a - b +50.00" in out and (tmp_path / "tests.csv").exists()

    def test_squad_figures_are_the_official_scripts(self, data_dir, tmp_path):
        folder = data_dir / "squad_v2/predictions"
        scores = folder / "xlnet.null_odds.json"
        (cell,) = api.score("squad_v2", folder / "xlnet.json", no_answer=scores, data=data_dir, out=tmp_path).iloc
        for name, value in json.loads((folder / "xlnet.scores.json").read_text()).items():
            assert cell[name] * (1 if name.endswith(("total", "thresh")) else 100) == pytest.approx(value, abs=1e-9)
