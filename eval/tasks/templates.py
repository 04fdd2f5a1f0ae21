"""Builds a task's templates from its file, or supplies plain ones."""

import logging
from collections.abc import Mapping, Sequence

from kshot.errors import KshotError
from kshot.eval.tasks.labels import check_labels, label_key
from kshot.eval.tasks.placeholders import fields_used
from kshot.eval.tasks.schema import Section
from kshot.eval.tasks.table import listed
from kshot.eval.tasks.task import Template
from kshot.eval.tasks.taskfile import TaskFile

log = logging.getLogger(__name__)

_LAYOUT = ("prompt", "instruction", "separator")
_KEYS = {
    "classification": (*_LAYOUT, "label_text", "terminator", "after_mask"),
    "choice": (*_LAYOUT, "terminator"),
    "question": (*_LAYOUT, "abstention", "stop"),
    "last_word": _LAYOUT,
    "perplexity": ("prompt",),
}


def build_templates(spec: TaskFile, labels: Sequence[str], label_text: Mapping[str, str]) -> dict[str, Template]:
    """A label's text comes from `label_text`, or else its template, its task file, or its own name."""
    given = spec.document.section("templates")
    section = given if given.values else Section(_defaults(spec), given.where)
    # Labels found in the data are lowered, so that the letter case of a file does not change its prompts.
    names = tuple(" ".join((label if spec.labels else label.lower()).replace("_", " ").split()) for label in labels)
    shared = _reworded(names, labels, spec.document)
    caller = Section({"label_text": dict(label_text)}, spec.name)
    templates = {}
    for name, value in section.values.items():
        if name == "all":
            raise section.error(name, "this name stands for every template; choose another")
        values = {"prompt": value} if isinstance(value, str) else value
        entry = Section.of(values, f"{section.where}, {name}", _KEYS[spec.kind])
        templates[name] = _template(name, entry, spec, _reworded(_reworded(shared, labels, entry), labels, caller))
    if labels and all(word.lstrip("-").isdigit() for template in templates.values() for word in template.verbalisers):
        log.warning("%s: the labels are numbers, which tell a prompted model little; set their label text", spec.name)
    return templates


def _template(name: str, entry: Section, spec: TaskFile, verbalisers: tuple[str, ...]) -> Template:
    template = Template(
        name=name,
        pattern=entry.text("prompt"),
        instruction=entry.text("instruction", ""),
        separator=entry.text("separator", Template.separator),
        verbalisers=verbalisers,
        abstention=entry.text("abstention", "unanswerable").strip() if spec.kind == "question" else "",
        stop=entry.texts("stop") or Template.stop,
        terminator=entry.text("terminator", Template.terminator),
        after_mask=entry.text("after_mask", Template.after_mask),
    )
    try:
        used = fields_used(template.pattern, spec.fields)
        fields_used(template.after_mask, spec.fields)
    except KshotError as error:
        raise KshotError(f"{entry.where}: {error}") from None
    if not used:
        raise entry.error("prompt", f"it shows nothing of an example; add {{{spec.inputs[0]}}}")
    if spec.kind == "question" and not template.abstention:
        raise entry.error("abstention", "it is blank; give the words that say there is no answer")
    if verbalisers:
        check_labels(verbalisers, f"{entry.where}, label_text")
    return template


def _reworded(words: tuple[str, ...], labels: Sequence[str], section: Section) -> tuple[str, ...]:
    """Apply a section's `label_text`: a list in the labels' order, or a mapping from some of them."""
    if not isinstance(section.values.get("label_text", {}), dict):
        texts = section.texts("label_text")
        if len(texts) != len(labels):
            raise section.error("label_text", f"give {len(labels)} texts, for {listed(labels)}")
        return tuple(text.strip() for text in texts)
    mapping = section.section("label_text")
    by_key = dict(zip(map(label_key, labels), words, strict=True))
    for label in mapping.values:
        if label_key(label) not in by_key:
            raise section.error("label_text", f"{label!r} is not a label; the labels are {listed(labels)}")
        by_key[label_key(label)] = mapping.text(label).strip()
    return tuple(by_key.values())


def _defaults(spec: TaskFile) -> dict[str, str]:
    fields = [f"{{{name}}}" for name in spec.inputs]
    lines = "\n".join(fields)
    if spec.kind == "classification":
        return {
            "label": "".join(f"Text: {field}\n" for field in fields) + "Label:",
            "category": f"{lines}\nCategory:",
            "question": f"{lines}\nQuestion: Which label fits this text best?\nAnswer:",
        }
    return {
        "choice": {"answer": f"Question: {lines}\nAnswer:"},
        "question": {"passage": "Passage: {context}\nQuestion: {question}\nAnswer:"},
    }.get(spec.kind, {"raw": "{text|raw}"})
