"""A wheel, an sdist and a git URL each install and run. It takes minutes and a package index: `make test-install`."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
WHERE = """
import kshot.engine, kshot.kernels.native, importlib.metadata as m
names = m.entry_points(group="lm_eval.models").names
print(kshot.engine.__file__, bool(kshot.kernels.native.instruction_sets()), *names)
"""


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KSHOT_DATA")}
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The scripts of an environment with only torch in it."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    run(folder / "bin" / "pip", "install", "torch==2.16.0")
    return folder / "bin"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """All three are made from the last commit, so that nothing that git lacks can help."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, clone)
    run(sys.executable, "-m", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs_beside_a_users_own_modules(scripts, sources, source, tiny_model, tmp_path):
    from kshot.kernels.native import instruction_sets

    for name in ("eval", "engine", "bench"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py was imported')\n")
    run(scripts / "pip", "uninstall", "--yes", "kshot")
    run(scripts / "pip", "install", sources[source])
    path, native, entry_point = run(scripts / "python", "-c", WHERE, cwd=tmp_path).rsplit(maxsplit=2)
    assert Path(path).is_relative_to(scripts.parent)
    assert (native, entry_point) == (str(bool(instruction_sets())), "kshot")
    # The wheel runs the real demo. The others differ only in how they were built, so tiny models serve.
    models = (
        [] if source == "wheel" else ["--decoder", tiny_model(num_hidden_layers=6), "--encoder", tiny_model("bert")]
    )
    run(scripts / "kshot", "eval", "demo", "--out", "demo", *models, cwd=tmp_path)
    assert json.loads((tmp_path / "demo" / "results.json").read_text())["cells"]
    assert (tmp_path / "demo" / "report.html").is_file()
    run(scripts / "python", "-m", "kshot", "bench", "kernels", "--tiny", cwd=tmp_path)
