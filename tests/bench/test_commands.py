"""Each command runs on tiny models. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kshot.bench import cases, ceilings, commands, gpu, peers
from kshot.bench.cli import main
from kshot.bench.kernels import ERRORS, error_of
from kshot.eval.cli import main as eval_main
from kshot.kernels.twins import TorchOps

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(ceilings, "PRODUCTS", {"cpu": [(8, 64, 64)]})
    monkeypatch.setattr(ceilings, "STREAM_BYTES", 4096)
    monkeypatch.setattr(ceilings, "TRIALS", 2)

    def run(*arguments, out="out.json"):
        assert main([*map(str, arguments), "--device", "cpu", "--out", str(tmp_path / out)]) == 0
        return json.loads((tmp_path / out).read_text()) if (tmp_path / out).exists() else None

    return run


def test_peers(bench, tiny_model, data_dir):
    names = ["sst2-0", "banking77-16", "squad", "decode-sentences", "perplexity", "harness-new", "encode-mnli"]
    models = "--model", tiny_model(), "--encoder", tiny_model("bert")
    rows = bench("peers", "--only", ",".join(names), *models, "--size", 0.01, "--repeats", 1, "--one-process")[
        "contests"
    ]
    assert list(dict.fromkeys(row["workload"] for row in rows)) == [name for name in peers.WORKLOADS if name in names]
    assert {"kshot", "transformers", "lm-eval"} <= {row["contender"] for row in rows}
    assert all(row["agrees"] and row["lead"] > 0 for row in rows if row["contender"] != "kshot")


def test_sweep(bench, tiny_model, data_dir):
    names = ["one-prompt", "five-tokens", "full-context", "own-shots", "one-thread", "bert"]
    models, threads = ("--model", tiny_model(), "--encoder", tiny_model("bert")), torch.get_num_threads()
    results = bench("sweep", "--only", ",".join(names), *models, "--size", 0.05, "--repeats", 1, "--one-process")
    rows = {row["workload"]: row for row in results["contests"] if row["contender"] == "transformers"}
    assert list(rows) == names and all(row["agrees"] for row in rows.values())
    assert rows["one-thread"]["threads"] == 1 and torch.get_num_threads() == threads
    assert rows["one-prompt"]["median_ms"] > 0


def test_the_sweeps_commands_succeed(bench, tiny_model, data_dir, monkeypatch):
    monkeypatch.setattr(commands, "process_seconds", lambda *arguments: 1.0 + eval_main(arguments[3:]))
    rows = bench("sweep", "--only", "commands", "--model", tiny_model(), "--size", 0.05, "--repeats", 1)["commands"]
    assert [row["seconds"] for row in rows] == [1.0] * 8


def test_techniques(bench, tiny_model, data_dir):
    rows = bench("techniques", "--model", tiny_model(), "--size", 0.01, "--repeats", 1)["contests"]
    assert {"tree, auto (checked)", "tree, fp32", "no reuse, fp32"} <= {row["contender"] for row in rows}
    assert all(row["same_answers"] == 1 for row in rows[1:])


def test_goals(bench, tiny_model, data_dir):
    rows = bench("goals", "--model", tiny_model(), "--size", 0.02, "--repeats", 1)["goals"]
    assert [row["unit"] for row in rows] == ["x", "MB", "ms", "ms", "x", "s", "s"]
    assert rows[0]["goal"].startswith("80 examples against 8")


def test_a_wrong_kernel_fails_and_is_not_timed(tmp_path, monkeypatch, capsys):
    class Wrong(TorchOps):
        def rotate(self, x, cos, sin):
            return super().rotate(x, cos, -sin)

    monkeypatch.setattr("kshot.bench.kernels.choose_ops", lambda device, precision: Wrong(device))
    assert main(["kernels", "--tiny", "--device", "cpu", "--out", str(tmp_path / "out.json")]) == 1
    assert "rotate prefill differs from its twin" in capsys.readouterr().err
    rows = json.loads((tmp_path / "out.json").read_text())["kernels"]
    assert [row["case"] for row in rows if "milliseconds" not in row] == ["rotate prefill", "rotate decode"]


def test_gpu_runs_without_a_network_or_the_evaluation_packages(tmp_path):
    absent = ["datasets", "lm_eval", "ctranslate2", "pandas", "matplotlib", "statsmodels", "sklearn", "scipy"]
    absent += ["pyarrow", "accelerate", "flash_attn", "kshot.kernels._native"]
    code = f"import os, sys; sys.modules |= dict.fromkeys({absent}); os.environ['HF_HUB_OFFLINE'] = '1'; "
    code += "from kshot.bench.cli import main; sys.exit(main(sys.argv[1:]))"
    arguments = ["gpu", "--tiny", "--device", "cpu", "--repeats", "1", "--out", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=ROOT)
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["case"] for row in results["kernels"]] == list(cases.cases(cases.SHAPES["tiny"]))
    assert {row["workload"] for row in results["contests"]} == set(gpu.WORKLOADS)
    assert all(row["items_per_second"] > 0 for row in results["contests"])


@pytest.mark.parametrize("name", cases.cases(cases.SHAPES["tiny"]))
def test_the_cases_run_on_triton(triton_ops, name):
    ops, shapes = triton_ops(torch.float16), cases.SHAPES["tiny"]
    case = cases.cases(shapes)[name]
    with torch.no_grad():
        assert error_of(case(cases.Inputs(ops, shapes)), case, shapes, ops.device) < ERRORS["fp16"]


def test_scaling_draws_only_runs_that_match(bench, tiny_model, tmp_path, capsys):
    models = (
        "--model",
        tiny_model(max_position_embeddings=160),
        "--encoder",
        tiny_model("bert", max_position_embeddings=96),
    )
    scaling = "scaling", *models, "--size", 0.02, "--one-process"
    results = bench(*scaling, out="a.json")
    points = [point for point in results["points"] if point["series"] == "decoder, reuse"]
    assert [point["shots"] for point in points][:3] == [0, 1, 2]
    assert 160 - 2 * 48 < points[-1]["prefix_tokens"] <= 160 - 48
    assert (tmp_path / "a.png").exists()
    bench("scaling", "--draw", tmp_path / "a.json", tmp_path / "a.json", out="both.json")
    assert (tmp_path / "both.pdf").exists()
    assert bench(*scaling, "--token-budget", 64, out="b.json")["settings"]["hash"] != results["settings"]["hash"]
    assert main(["scaling", "--draw", str(tmp_path / "a.json"), str(tmp_path / "b.json")]) == 1
    assert "differ in token budget" in capsys.readouterr().err
    bench(*scaling, "--trace", tmp_path / "trace.json")
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"kshot.attend", "kshot.score", "kshot.add_norm"} < names
    assert any(name.endswith("shots: warm") for name in names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["peers", "--only", "sst3"], "no workload is named sst3"),
        (["peers", "--against", "vllm"], "no peer is named vllm"),
        (["peers", "--repeats", "0"], "invalid positive value"),
        (["gpu", "--device", "cpu"], "needs a GPU"),
        (["kernels", "--tiny", "--out", "."], "is a folder"),
        (["scaling", "--draw", __file__], "is not a result of"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    assert main(arguments) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
