"""A task file: what it may say, checked before any data is read."""

import re
from dataclasses import dataclass
from pathlib import Path

from kshot.eval.tasks.labels import check_labels
from kshot.eval.tasks.schema import Section
from kshot.eval.tasks.table import name_key
from kshot.eval.tasks.task import KINDS

WHOLE = "all"  # the name of a single file that kshot splits itself
_KEYS = (
    "name", "description", "kind", "files", "folders", "hub", "layout", "columns", "labels", "label_text",
    "evaluate", "sizes", "calibration_rows", "nested_phrases", "templates",
)  # fmt: skip
_ROLES = ("label", "choices", "answers", "id", "group")  # any other key under `columns` is a text field
_REQUIRED = {
    "classification": ("label",),
    "choice": ("choices", "label"),
    "question": ("context", "question", "answers"),
    "last_word": ("text",),
    "perplexity": ("text",),
}
_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class TaskFile:
    name: str
    description: str
    kind: str
    folder: Path  # relative paths start here
    files: dict[str, tuple[str, ...]]  # for each split, names or patterns of which the first to exist is read
    folders: tuple[str, ...]  # where `files` lie under the data folder
    hub: tuple[str, ...]  # (owner/name,) or (owner/name, configuration)
    layout: str
    columns: dict[str, tuple[str, ...]]
    labels: tuple[str, ...]  # empty: those found in the data
    evaluate: tuple[str, ...]
    sizes: dict[str, int]
    calibration_rows: int
    nested_phrases: bool
    document: Section  # its templates are read once the labels are known

    @property
    def fields(self) -> dict[str, tuple[str, ...]]:
        """The columns that hold text, the inputs first."""
        texts = {name: names for name, names in self.columns.items() if name not in _ROLES}
        return {name: texts[name] for name in _REQUIRED[self.kind] if name in texts} | texts

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in _REQUIRED[self.kind] if name not in _ROLES) or tuple(self.fields)

    @property
    def wanted(self) -> list[tuple[str, ...]]:
        """The columns that a table must have. Under `choices` a list means all of them, not one of them."""
        others = [names for role, names in self.columns.items() if role != "choices"]
        return others + [(name,) for name in self.columns.get("choices", ())]


def parse_task_file(values: object, path: Path) -> TaskFile:
    """Check a document as `read_yaml` gives it. `path` names it in messages and gives the default name."""
    document = Section.of(values, str(path), _KEYS)
    kind = document.choice("kind", KINDS, "classification")
    hub = _hub(document)
    files = _files(document, on_hub=bool(hub))
    labels = tuple(label.strip() for label in document.texts("labels"))
    for key in ("labels", "label_text"):
        if kind != "classification" and key in document.values:
            raise document.error(key, f"a {kind} task has no fixed labels; remove the key")
    if labels:
        check_labels(labels, f"{path}, labels")
    sizes = document.section("sizes", files)
    return TaskFile(
        name=document.text("name", path.stem),
        description=document.text("description", ""),
        kind=kind,
        folder=path.parent,
        files=files,
        folders=document.texts("folders"),
        hub=hub,
        layout=document.choice("layout", ("copa", "wikitext"), ""),
        columns=_columns(document, kind),
        labels=labels,
        evaluate=_evaluate(document, files),
        sizes={split: sizes.count(split) for split in sizes.values},
        calibration_rows=document.count("calibration_rows", 1000),
        nested_phrases=document.choice("nested_phrases", ("true", "false"), "false") == "true",
        document=document,
    )


def _hub(document: Section) -> tuple[str, ...]:
    hub = document.texts("hub")
    # `datasets` takes a name without an owner for one of its loaders, and some of those unpickle files.
    if hub and (len(hub) > 2 or not re.fullmatch(f"{_NAME.pattern}/{_NAME.pattern}", hub[0])):
        raise document.error("hub", "expected owner/name, or [owner/name, configuration]")
    return hub


def _files(document: Section, on_hub: bool) -> dict[str, tuple[str, ...]]:
    if not document.values.get("files"):
        if not on_hub:
            raise document.error("files", "missing; name a table, or one for each split, or a set under `hub`")
        return dict.fromkeys(("train", *(document.texts("evaluate") or ["test"])), ())
    if not isinstance(document.values["files"], dict):
        return {WHOLE: document.texts("files")}
    section = document.section("files")
    for split in section.values:
        if not _NAME.fullmatch(split) or split != split.lower():
            raise section.error(split, "name a split with lower-case letters, digits and _")
    files = {split: section.texts(split) for split in section.values}
    if "train" in files and len(files) == 1:
        return {WHOLE: files["train"]}
    # A file that is both evaluated and trained on would leak; it can still lend demonstrations to its other rows.
    if files.get("train") and list(files.values()).count(files["train"]) > 1:
        del files["train"]
    return files


def _evaluate(document: Section, files: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    offered = ["test"] if WHOLE in files else [split for split in files if split not in ("train", "calibration")]
    chosen = document.texts("evaluate") or tuple(offered)
    if not chosen or not set(chosen) <= set(offered):
        raise document.error("evaluate", "name splits that `files` has, other than train and calibration")
    return chosen


def _columns(document: Section, kind: str) -> dict[str, tuple[str, ...]]:
    section = document.section("columns")
    columns = {name: section.texts(name) or (name,) for name in section.values}
    for name in columns:
        if name in _ROLES and name not in (*_REQUIRED[kind], "id", "group"):
            raise section.error(name, f"a {kind} task does not use it; remove it, or set `kind`")
    columns |= {name: (name,) for name in _REQUIRED[kind] if name not in columns}
    if not set(columns) - set(_ROLES):
        columns["text"] = ("text",)
    texts = [names for name, names in columns.items() if name not in _ROLES]
    if kind == "classification" and len(texts) > 2:
        raise document.error("columns", f"{len(texts)} text fields; classification takes one or two")
    gold = {name_key(name) for role in ("label", "answers") for name in columns.get(role, ())}
    if shown := [name for names in texts for name in names if name_key(name) in gold]:
        raise document.error("columns", f"{shown[0]!r} is both the text and its answer; name two columns")
    return columns
