import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from kshot.eval import api
from kshot.eval.running.ranks import Ranks, assign
from kshot.eval.store import Run
from kshot.eval.tasks.loading import load_task

ROOT = Path(__file__).parents[3]
SEEDS = list(range(12))


@pytest.mark.parametrize("size", [2, 3, 50])
def test_shares_cover_the_examples_and_keep_passages_whole(size):
    examples = load_task("demo_questions").split("validation").examples
    shares = [Ranks(rank, size).share(examples) for rank in range(size)]
    order = [index for share in shares for index in share]
    assert sorted(order) == list(range(len(examples)))
    passages = [examples[index].fields["context"] for index in order]
    assert passages == sorted(passages)
    assert sum(len({examples[index].group for index in share}) for share in shares) == len(set(passages))


def test_small_steps_are_dealt_out_and_long_or_trained_ones_shared():
    assert assign([100, 4, 3, 2, 1, 1], [False] * 5 + [True], 2) == [None, 0, 1, 1, 0, None]


def test_two_ranks_survive_a_kill_and_equal_one_process(model, tmp_path, monkeypatch):
    (study := tmp_path / "study.yaml").write_text(f"""
decoder: {model}
experiments:
  - {{task: demo_sentiment, shots: 2, seeds: {SEEDS}, limit: 4, precision: fp32}}
  - {{task: demo_sentiment, method: lstm, epochs: 1, seeds: 1}}
  - {{task: demo_inference, shots: 8, sampling: random, seeds: 1, precision: fp32}}
""")
    # The report is another test's matter. With one cell estimated at an hour, the ranks split it.
    (script := tmp_path / "main.py").write_text("""
import sys
from kshot.eval.cli import main
from kshot.eval.running import runner, session
session._conclude = lambda *given: None
runner.estimate = lambda step, *given: 3600 if step.cell.settings.sampling else 1
sys.exit(main(sys.argv[1:]))
""")
    out = tmp_path / "two"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    line = [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script, "study", study, "--out", out]
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}}
    line += ["--device", "cpu", "--latency-calls", "0"]

    with subprocess.Popen(line, **options) as torchrun:
        while not (out / "results.json").exists():
            assert torchrun.poll() is None
            time.sleep(0.005)
        psutil.Process(torchrun.pid).children()[-1].kill()
        assert torchrun.wait(120) != 0
    kept = Run(out).cells
    assert all(len(Run(out).rows(cell)) == cell["n"] for cell in kept)

    subprocess.run(line, check=True, timeout=300, **options)
    monkeypatch.setattr("kshot.eval.report.build.build_report", lambda run: None)
    api.study(study, out=tmp_path / "one", device="cpu", latency_calls=0)
    two, one = Run(out), Run(tmp_path / "one")
    assert two.cells[: len(kept)] == kept and len(kept) < len(two.cells)
    assert sorted(cell["id"] for cell in two.cells) == sorted(cell["id"] for cell in one.cells)
    for cell in two.cells:
        shared, alone = two.rows(cell), one.rows(cell)
        assert shared[["id", "prediction", "shots"]].equals(alone[["id", "prediction", "shots"]])
        np.testing.assert_allclose(np.stack(shared["logprobs"]), np.stack(alone["logprobs"]), atol=1e-4)
        assert cell["cost"].get("ranks") == (None if cell["shots"] == 2 else 2)
