"""The methods paragraph: what was run and how it was judged, and where that departs from the paper."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kshot.eval.analysis.calibration import FOLDS
from kshot.eval.analysis.cost import device
from kshot.eval.analysis.reliability import BINS
from kshot.eval.analysis.significance import RESAMPLES
from kshot.eval.analysis.systems import SWEEPS, settings
from kshot.eval.report import paper
from kshot.eval.report.findings import Findings
from kshot.eval.report.table import latex_text, markdown_text
from kshot.eval.store import Record, Run

ANALYSIS = (
    "Scores are means over templates and seeds, ± the standard deviation over seeds. Differences have 95% intervals "
    f"from a paired bootstrap of {RESAMPLES:,} resamples over seeds and example groups, with Holm's correction. "
    f"ECE has {BINS} bins; temperatures and abstention thresholds are scored by {FOLDS}-fold cross-fitting, with a "
    "passage or premise in one fold."
)


@dataclass(frozen=True)
class Methods:
    paragraph: str
    departures: list[str]

    @property
    def lead_in(self) -> str:
        return f"Departures from the protocol of {paper.CITATION}:"

    def markdown(self) -> str:
        items = [f"- {markdown_text(text)}" for text in self.departures]
        return "\n".join([markdown_text(self.paragraph), "", markdown_text(self.lead_in), "", *items, ""])

    def latex(self) -> str:
        return latex_text(" ".join([self.paragraph, self.lead_in, *self.departures])) + "\n"


def describe_methods(run: Run, study: Sequence[Findings]) -> Methods:
    cells = [cell for found in study for system in found.systems for cell in system.cells]
    data = _listed(f"{found.dataset.task} {found.dataset.split} ({found.dataset.n:,} examples)" for found in study)
    methods = [(cell, cell["method"].partition("+")[0]) for cell in cells]
    used = _listed(f"{cell['model']} ({method})" if cell["model"] != method else method for cell, method in methods)
    sentences = [f"We evaluated {used} on {data}, with kshot."]
    if shots := _values(cells, "shots"):
        templates = _listed(_values(cells, "template"))
        sentences.append(
            f"Prompts had k = {_listed(shots)} demonstrations" + (templates and f"; templates: {templates}") + "."
        )
    if seeds := _values(cells, "seed"):
        sentences.append(f"Seeds: {_listed(seeds)}.")
    if devices := _listed(filter(None, map(device, cells))):
        sentences.append(f"Times were measured on {devices}.")
    departures = [
        *_by_design(cells),
        *_by_size(study, cells),
        *(f"Left out: {text}" for text in run.study.get("left_out", ())),
    ]
    return Methods(" ".join([*sentences, ANALYSIS]), list(dict.fromkeys(departures)))


def _by_design(cells: Sequence[Record]) -> Iterator[str]:
    if any((cell.get("training") or {}).get("curve") for cell in cells):
        yield "Checkpoints are chosen on held-out training rows, and not on the split that is reported."
    if _values(cells, "shots"):
        yield "The paper gives neither its prompts nor its k; the templates and k here are kshot's."
    if any("+" in cell["method"] for cell in cells):
        yield "Label-corrected scores stand beside the raw ones. Only the raw ones compare with the paper's."
    yield "A difference is called clear by the bootstrap, since a t-test over a few seeds has little power."
    yield "No temperature or threshold is scored on the rows that fitted it."


def _by_size(study: Sequence[Findings], cells: Sequence[Record]) -> Iterator[str]:
    for dataset in (found.dataset for found in study):
        if dataset.limited or dataset.n < (dataset.official_size or 0):
            whole = f" of the official {dataset.official_size:,}" if dataset.official_size else ""
            why = "a seeded sample" if dataset.limited else "the file is short"
            yield f"{dataset.task} {dataset.split} is scored on {dataset.n:,}{whole} examples: {why}."
    for cell in cells:
        rows, official = (cell.get("training") or {}).get("rows"), cell.get("official_train_size")
        if rows and official and rows < official:
            yield f"{cell['model']} is trained on {rows:,} of {cell['task']}'s official {official:,} training rows."
    if (seeds := _values(cells, "seed")) and seeds != paper.SEEDS:
        yield f"The seeds are {_listed(seeds)}; the paper's are {_listed(paper.SEEDS)}."
    if changed := _listed(f"{key}={value}" for cell in cells for key, value in settings(cell, SWEEPS).items()):
        yield f"Some cells have settings other than the defaults: {changed}."


def _values(cells: Sequence[Record], key: str) -> list[object]:
    return sorted({cell[key] for cell in cells} - {None})


def _listed(items: Iterable[object]) -> str:
    *first, last = [str(item) for item in dict.fromkeys(items)] or [""]
    return f"{', '.join(first)} and {last}" if first else last
