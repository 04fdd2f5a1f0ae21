"""Study files, and the presets that ship as such files (docs/studies.md)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kshot.errors import KshotError
from kshot.eval.options import AXES, SETTINGS, flag
from kshot.eval.studies.experiment import Experiment, TaskSource, parse_options
from kshot.eval.tasks.files import read_yaml
from kshot.eval.tasks.loading import builtin_tasks
from kshot.eval.tasks.schema import Section

PRESETS = ("paper", "quick", "demo")
ROLES = {"decoder": "openai-community/gpt2", "encoder": "google-bert/bert-base-uncased"}
_FOLDER = Path(__file__).parent / "presets"
_KEYS = ("name", *ROLES, "seeds", "table_shots", "left_out", "experiments")
_EXPERIMENT_KEYS = ("task", "text", "label", "label_text", "method", *AXES, *SETTINGS)


@dataclass(frozen=True)
class Study:
    name: str
    """Empty for a lone experiment, which goes by its task's name."""
    experiments: tuple[Experiment, ...]
    table_shots: Mapping[str, int] = field(default_factory=dict)
    """By task, the k that the report sets beside the paper's few-shot figures."""
    left_out: tuple[str, ...] = ()
    any_task: bool = False
    """Written for no task in particular, so an experiment that cannot apply is left out, not refused."""

    def overridden(self, options: Mapping[str, Any]) -> "Study":
        """With these options in place of the file's, in every experiment that reads them."""
        parsed = parse_options(options)
        for name in parsed:
            if not any(experiment.reads(name) for experiment in self.experiments):
                raise KshotError(f"{flag(name)} applies to no experiment of the study {self.name}; leave it out")
        note = [f"The study's own values of {', '.join(parsed)}, which the command replaced."] if parsed else []
        experiments = tuple(experiment.overridden(parsed) for experiment in self.experiments)
        return replace(self, experiments=experiments, left_out=(*self.left_out, *note))


def find_study(target: TaskSource | None, preset: str, models: Mapping[str, str]) -> Study:
    """A preset, whole or for one task, or else a study file. `models` replaces the study's decoder and encoder."""
    if preset not in PRESETS:
        raise KshotError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    if target is None:
        return _read(_FOLDER / f"{preset}.yaml", models)
    path = _FOLDER / f"{target.source}.yaml" if target.source in PRESETS else Path(target.source).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and "experiments" in Section.of(read_yaml(path), str(path)).values:
        if target != TaskSource(target.source):
            raise KshotError(f"{target.source} is a study, which names its own columns; leave out --text and --label")
        return _read(path, models)
    whole = _read(_FOLDER / f"{preset}.yaml", models)
    own = [replace(one, source=target) for one in whole.experiments if one.source.source == target.source]
    if own:
        return replace(whole, name=f"{preset}-{path.stem}", experiments=tuple(own))
    general = _read(_FOLDER / ("any-paper.yaml" if preset == "paper" else "any-quick.yaml"), models, target)
    return replace(general, name=f"{preset}-{path.stem}", any_task=True)


def _read(path: Path, models: Mapping[str, str], task: TaskSource | None = None) -> Study:
    """`task`, if given, is that of every experiment."""
    file = Section.of(read_yaml(path), str(path), _KEYS)
    roles = {role: _beside(path, file.text(role, default)) for role, default in ROLES.items()} | dict(models)
    entries = file.values["experiments"]
    if not isinstance(entries, list) or not entries:
        raise file.error("experiments", "expected a list, each item starting with `- task:`")
    experiments = []
    for number, entry in enumerate(entries, 1):
        section = Section.of(entry, f"{path}, experiment {number}", _EXPERIMENT_KEYS)
        method = section.text("method", "prompt")
        options = {"seeds": file.values.get("seeds")} | {k: x for k, x in entry.items() if k in AXES or k in SETTINGS}
        named = section.texts("model") or {"prompt": ["decoder"], "finetune": ["encoder"], "mask": ["encoder"]}.get(
            method
        )
        options["model"] = named and [roles.get(name) or _beside(path, name) for name in named]
        for source in [task] if task else _sources(section, path):
            try:
                experiments.append(Experiment.of(source, method, options))
            except KshotError as error:
                raise KshotError(f"{section.where}: {error}") from None
    shots = file.section("table_shots")
    table_shots = {name: shots.count(name) for name in shots.values}
    return Study(file.text("name", path.stem), tuple(experiments), table_shots, file.texts("left_out"))


def _sources(section: Section, path: Path) -> list[TaskSource]:
    if not section.texts("task"):
        raise section.error("task", "missing; name a built-in task, a task file or a table")
    words = section.section("label_text")
    table = section.texts("text"), section.text("label", "") or None, {name: words.text(name) for name in words.values}
    names = [name if name in builtin_tasks() else _beside(path, name) for name in section.texts("task")]
    return [TaskSource.of(name, *table) for name in names]


def _beside(study_file: Path, name: str) -> str:
    """A path in a study file starts from that file's folder."""
    local = study_file.parent / Path(name).expanduser()
    return str(local) if local.exists() else name
