"""A table of finished text, and its Markdown, CSV and LaTeX forms. In each of them, text stays text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kshot.atomic import replacing
from kshot.eval.report.formats import MISSING
from kshot.eval.report.spreadsheet import write_csv

Row = Mapping[str, str]

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "−": "$-$", "–": "--", "…": r"\ldots{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, either would be an argument of the line break before it
)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    note: str
    frame: pd.DataFrame
    folded: bool = False  # on the page, closed until asked for

    @classmethod
    def of(cls, name: str, title: str, note: str, rows: Iterable[Row], folded: bool = False) -> "Table":
        """A column with nothing in it is left out."""
        frame = pd.DataFrame(list(rows), dtype=object).fillna(MISSING)
        return cls(name, title, note, frame.loc[:, (frame != MISSING).any()], folded)

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so are set to the right."""
        return [all(re.match(r"[\d−–<\[]|never|not ", text) for text in self.frame[name]) for name in self.frame]

    def markdown(self) -> str:
        lines = [f"| {' | '.join(map(markdown_text, line))} |" for line in self._lines()]
        lines.insert(1, f"|{'|'.join('--:' if right else '---' for right in self.numeric)}|")
        return "\n".join([f"**{markdown_text(self.title)}**", "", *lines, "", markdown_text(self.note), ""])

    def latex(self) -> str:
        """Needs the booktabs and graphicx packages. A table wider than the text is scaled to fit."""
        header, *body = (" & ".join(map(latex_text, line)) + r" \\" for line in self._lines())
        columns = "".join("r" if right else "l" for right in self.numeric)
        caption = rf"\caption{{{latex_text(f'{self.title}. {self.note}')}}}"
        tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        fitted = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", *tabular, r"\end{tabular}}"]
        return "\n".join([r"\begin{table}", r"\centering", caption, *fitted, r"\end{table}", ""])

    def write(self, folder: Path) -> None:
        write_csv(self.frame, folder / f"{self.name}.csv")
        write_text(self.markdown(), folder / f"{self.name}.md")
        write_text(self.latex(), folder / f"{self.name}.tex")

    def _lines(self) -> list[list[str]]:
        return [list(self.frame.columns), *self.frame.to_numpy().tolist()]


def one_line(text: str) -> str:
    """White space and control characters become single spaces."""
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    return one_line(text).translate(LATEX)


def write_text(text: str, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
