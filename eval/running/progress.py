"""Shows how far a run has come, on standard error: a bar in a terminal, and a line for each cell in a log."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from kshot.eval.cells import Cell


class Display:
    def __init__(self, cells: int, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible)
        description = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=3))
        self._bar = Progress(
            description,
            BarColumn(None, table_column=Column(ratio=1)),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            disable=not (visible and (self._console.is_terminal or self._console.is_jupyter)),
            redirect_stdout=False,
            refresh_per_second=2,
            transient=True,
            expand=True,
        )
        self._cells, self._done = cells, 0
        self._line = self._bar.add_task("", total=None)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def status(self, text: str) -> None:
        """Work of unknown length, such as loading or training."""
        self._show(text, None)

    def counting(self, cell: Cell, examples: int) -> Callable[[int], None]:
        self._show(str(cell), examples)
        return lambda count: self._bar.advance(self._line, count)

    def finished(self, cell: Cell, outcome: str | None) -> None:
        """`outcome` is None for a failure, which is reported at the end."""
        self._done += 1
        if outcome and self._bar.disable:
            self._console.out(f"[{self._done}/{self._cells}] {cell}: {outcome}", highlight=False)

    def _show(self, text: str, total: int | None) -> None:
        self._bar.remove_task(self._line)
        self._line = self._bar.add_task(f"[{self._done + 1}/{self._cells}] {text}", total=total)
