import pytest

from kshot.engine import Engine
from kshot.errors import KshotError
from kshot.eval import api
from kshot.eval.methods import METHODS
from kshot.eval.methods.method import Method, Predictions
from kshot.eval.methods.rows import label_rows
from kshot.eval.store import Run
from kshot.eval.studies.experiment import TaskSource
from kshot.eval.studies.plan import make_plan
from kshot.eval.studies.study import find_study


class Majority(Method):
    """The example in docs/methods.md."""

    kinds = ("classification",)
    default_model = "majority"
    pretrained = False

    def prepare(self):
        labels = [example.label for example in self.job.train]
        self.counts = [labels.count(label) for label in range(len(self.task.labels))]
        self.labelled_rows = len(labels)

    def predict(self, examples, progress):
        return Predictions({self.cell.method: label_rows(examples, [self.counts] * len(examples))})


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("kshot.eval.report.build.build_report", lambda run: None)


def test_the_demo_runs_every_method_and_ends_with_the_report(model, tiny_model, tmp_path, command):
    small = ["--seeds", 42, "--limit", 8, "--epochs", 1, "--min-steps", 0, "--latency-calls", 1]
    decoder = tiny_model("gpt2", num_hidden_layers=7)
    status, out, err = command("demo", "--decoder", decoder, "--encoder", tiny_model("bert"), *small, "--out", tmp_path)
    run = Run(tmp_path)
    assert status == 0 and err.index("Estimated time") < err.index("[1/")
    assert {cell["method"].partition("+")[0] for cell in run.cells} == set(METHODS)
    assert f"Report: {tmp_path / 'report.html'}" in out and (tmp_path / "report.html").exists()
    assert run.study["name"] == "demo" and run.study["left_out"] and not run.study["failed"]
    trained = [cell for cell in run.cells if cell["method"] == "finetune"]
    assert len(trained) == 2 and len({cell["checkpoint"] for cell in trained}) == 1


def test_a_study_file_loads_each_model_once_and_outlives_a_missing_one(model, tmp_path, monkeypatch, no_report):
    (tmp_path / "study.yaml").write_text(f"""
decoder: {model}
seeds: 7
experiments:
  - {{task: demo_sentiment, shots: [0, 2], limit: 4}}
  - {{task: demo_sentiment, model: no/such/folder, limit: 4}}
  - {{task: demo_sentiment, method: ngram, limit: 4}}
  - {{task: demo_inference, shots: 2, order: [default, 1], persona: "Think, then answer.", limit: 4}}
""")
    loads, load = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda *given, **options: loads.append(given) or load(*given, **options))
    with pytest.raises(api.CellsFailed, match="1 cell failed") as failure:
        api.study(tmp_path / "study.yaml", out=tmp_path / "run")
    assert len(loads) == 1 and list(failure.value.finished["method"]).count("prompt") == 4
    run = Run(tmp_path / "run")
    assert "no/such/folder" in run.study["failed"][0]["error"]
    assert run.cells[-2]["settings"] == {"limit": 4, "order": 1, "persona": "Think, then answer."}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("experiments: []", "expected a list"),
        ("experiments: [{shots: 4}]", "experiment 1, task: missing"),
        ("experiments: [{task: sst2, shot: 4}]", "did you mean 'shots'"),
        ("experiments: [{task: sst2}, {task: sst2, epochs: 1}]", "experiment 2: --epochs does not apply"),
        ("experiments: [{task: sst2, shots: [[1]]}]", "a flat list"),
        ("experiments: [{task: sst2, method: magic}]", "unknown method"),
        (
            f"experiments: [{{task: demo_sentiment, seeds: &n {list(range(1, 99))}, limit: *n, layers: *n}}]",
            "past the limit",
        ),
    ],
)
def test_a_fault_in_a_study_file_is_named(text, message, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(KshotError, match=message):
        api.study(tmp_path / "study.yaml", dry_run=True)


def test_a_dry_run_shows_the_plan_and_templates_and_writes_nothing(command, no_loading, tmp_path):
    status, out, _ = command("demo", "--dry-run", "--out", tmp_path / "run")
    assert status == 0 and "Estimated time" in out and "Left out:" in out and not (tmp_path / "run").exists()
    assert "template it_was" in out and "scores ' terrible', ' great'" in out


def test_a_preset_leaves_out_what_cannot_apply_to_a_task():
    plan = make_plan(find_study(TaskSource("demo_questions"), "paper", {}), None)
    assert {step.cell.method for step in plan.steps} == {"prompt", "finetune"}
    assert any("lstm does not apply" in sentence for sentence in plan.study.left_out)


def test_the_presets_are_valid_and_follow_the_protocol(data_dir, monkeypatch):
    tasks, load = {}, TaskSource.load
    monkeypatch.setattr(
        TaskSource, "load", lambda self, data: tasks.get(self) or tasks.setdefault(self, load(self, data))
    )
    plans = {name: make_plan(find_study(None, name, {}), data_dir) for name in ("paper", "quick")}
    for name, tuned in (("paper", {"sst2", "mnli", "squad_v2"}), ("quick", {"sst2"})):
        cells = [step.cell for step in plans[name].steps]
        assert {cell.task for cell in cells if cell.method == "finetune"} == tuned
        assert {cell.seed for cell in cells} == {None, 42, 43, 44} and {cell.method for cell in cells} == set(METHODS)
        assert set(plans[name].study.table_shots.items()) <= {(cell.task, cell.shots) for cell in cells}


def test_a_new_method_is_a_class_and_a_line(monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "majority", f"{__name__}.Majority")
    (cell,) = api.finetune("demo_sentiment", method="majority", out=tmp_path).iloc
    assert cell["accuracy"] == cell["baseline"] == 0.5 and cell["seconds"] > 0
