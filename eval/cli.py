"""The command line: each command calls `kshot.eval.api` and prints what comes back."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kshot.errors import KshotError
from kshot.eval.arguments import UsageError, parse

if TYPE_CHECKING:
    import pandas as pd

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


class Notices(logging.Handler):
    """Writes to whatever standard error is at the time, so that a notice goes above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{'warning: ' * (record.levelno >= logging.WARNING)}{self.format(record)}", file=sys.stderr)


def main(argv: Sequence[str], prog: str = "kshot eval") -> int:
    """Run a command, and return its exit status."""
    log, notices = logging.getLogger("kshot"), Notices()
    level = log.level
    log.addHandler(notices)
    try:
        options = parse(argv, prog)
        log.setLevel(logging.DEBUG if options.pop("verbose", False) else logging.INFO)
        _run(options.pop("command"), options)
    except (KshotError, OSError) as error:
        log.debug("traceback", exc_info=not isinstance(error, UsageError))
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        print("interrupted: finished cells are kept, and the same command resumes", file=sys.stderr)
        return INTERRUPTED
    finally:
        log.removeHandler(notices)
        log.setLevel(level)
    return 0


def _run(command: str, options: dict[str, Any]) -> None:
    from kshot.eval import api, export, terminal

    if int(os.environ.get("RANK", 0)) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # Under torchrun, the first rank speaks for all, and the others only compute cells.
        logging.getLogger("kshot").setLevel(logging.ERROR)
        if command in ("study", "demo", "prompt", "finetune"):
            getattr(api, command)(**options)
    elif command == "report":
        print(f"Report: {api.report(**options).attrs['report']}")
    elif command == "compare":
        write = export.writer(Path(options.pop("out"))) if "out" in options else None
        pairs = api.compare(**options)
        print(terminal.comparison_text(pairs))
        if write:
            write(pairs)
    elif command == "predict":
        out = options.setdefault("out", Path(options["run"], "predictions", f"{Path(options['rows']).stem}.csv"))
        rows = api.predict(**options)
        print(f"{len(rows):,} rows, {rows.iloc[:, -1].sum():,} abstained: {out}")
    else:
        try:
            cells = getattr(api, command)(**options)
        except api.CellsFailed as error:
            _show(command, error.finished)
            raise
        if not options.get("dry_run"):
            _show(command, cells)


def _show(command: str, cells: "pd.DataFrame") -> None:
    from kshot.eval import terminal
    from kshot.eval.store import Run

    if cells.empty:
        return
    whole, keys = Run(cells.attrs["run"]), set(cells["id"])
    run = whole.only([cell for cell in whole.cells if cell["id"] in keys])
    if command in ("study", "demo"):
        print(terminal.study_tables(run), f"Report: {run.path / 'report.html'}", sep="\n\n")
    else:
        print(terminal.cell_tables(run), f"Run folder: {run.path}", sep="\n\n")
