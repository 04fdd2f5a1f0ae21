"""Runs a plan's unfinished cells and stores each as it ends. A cell that fails is noted, and the rest go on."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from kshot.atomic import WriteError
from kshot.engine.meters import hardware
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.frozen import freeze
from kshot.eval.methods.method import Job, Method, Runtime
from kshot.eval.running.keys import KeyedStep, keyed
from kshot.eval.running.measure import Measured, measure, single_calls
from kshot.eval.running.progress import Display
from kshot.eval.running.ranks import RankLost, Ranks, assign, one_line
from kshot.eval.running.records import environment, store_rows
from kshot.eval.store import Record, Run
from kshot.eval.studies.estimate import estimate
from kshot.eval.studies.plan import Plan, loaded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pending:
    """A step with cells left to compute."""

    keyed: KeyedStep
    cells: Sequence[Cell]
    seconds: float  # estimated


class Runner:
    """Under torchrun, every rank makes one and calls its methods in the same order."""

    def __init__(self, plan: Plan, run: Run, ranks: Ranks, runtime: Runtime, latency_calls: int | None = None) -> None:
        self._run, self._ranks, self._runtime, self._latency_calls = run, ranks, runtime, latency_calls
        self._device = torch.device(runtime.device)
        self.failed: dict[Cell, str] = {}
        self._steps = self._find_models(plan)
        self.pending = [
            Pending(step, cells, estimate(step.step, cells, self._device, step.model))
            for step, cells in zip(self._steps, self._unfinished(self._steps, ranks), strict=True)
            if cells
        ]

    def execute(self, show_progress: bool) -> list[Record]:
        """The records of the plan's cells, whether computed now or before."""
        ranks = self._ranks
        ranks.require_shared(self._run)
        work = self._own_work()
        with Display(sum(len(step.cells) for step, _ in work), show_progress and ranks.leads) as self._display:
            for _, served in itertools.groupby(work, lambda item: loaded(item[0].cells[0])):
                try:
                    for step, team in served:
                        self._compute(step, team)
                finally:
                    self._runtime.release()
        self.failed = {cell: error for failed in ranks.gather(self.failed) for cell, error in failed.items()}
        self._run.refresh()
        keys = [step.pass_key(cell) for step in self._steps for cell in step.step.cells]
        records = [record for key in keys for record in self._run.finished(key)]
        current = {record["id"] for record in self._run.cells}
        if ranks.leads and (returned := [record for record in records if record["id"] not in current]):
            self._run.add(returned)
        return records

    def _find_models(self, plan: Plan) -> list[KeyedStep]:
        steps, missing = [], {}
        for step in plan.steps:
            model = step.cell.model
            if model not in missing:
                try:
                    steps.append(keyed(step, self._device))
                except KshotError as error:
                    missing[model] = str(error)
        missing = {model: error for found in self._ranks.gather(missing) for model, error in found.items()}
        self.failed |= {
            cell: missing[cell.model] for step in plan.steps for cell in step.cells if cell.model in missing
        }
        return [step for step in steps if step.step.cell.model not in missing]

    def _unfinished(self, steps: Sequence[KeyedStep], team: Ranks) -> list[list[Cell]]:
        """Each step's cells that the run folder lacks, as the team's first rank sees it."""
        self._run.refresh()
        cells = [[cell for cell in step.step.cells if not self._run.finished(step.pass_key(cell))] for step in steps]
        return team.gather(cells)[0]

    def _own_work(self) -> list[tuple[Pending, Ranks]]:
        """This rank's steps, each with the ranks that share it. For each model, shared steps come first."""
        ranks, pending = self._ranks, self.pending
        owners = assign([step.seconds for step in pending], [step.keyed.step.trains for step in pending], ranks.size)
        owned = zip(pending, ranks.gather(owners)[0], strict=True)
        work = [(step, ranks if owner is None else Ranks()) for step, owner in owned if owner in (None, ranks.rank)]
        models = list(dict.fromkeys(loaded(step.cells[0]) for step in pending))
        return sorted(work, key=lambda item: (models.index(loaded(item[0].cells[0])), -item[1].size))

    def _compute(self, pending: Pending, team: Ranks) -> None:
        step = pending.keyed
        self._display.status("waiting for another command on this run folder")
        with self._run.lock(step.key) if team.leads else nullcontext():
            (cells,) = self._unfinished([step], team)
            for cell in set(pending.cells) - set(cells):
                self._display.finished(cell, "done by another command")
            if not cells:
                return
            with self._noting_failure(cells):
                method, training = self._prepare(step, team)
                for cell in cells:
                    with self._noting_failure([cell]):
                        examples = step.step.scored(cell).examples
                        progress = self._display.counting(cell, len(team.share(examples)))
                        measured = measure(method, examples, team, progress)
                        if team.leads:
                            self._store(step, cell, method, training, measured)
                        self._display.finished(cell, f"{len(examples):,} examples in {measured.cost['seconds']:.1f} s")

    def _prepare(self, keyed_step: KeyedStep, team: Ranks) -> tuple[Method, dict[str, Any] | None]:
        step, status = keyed_step.step, self._display.status
        name = " ".join(filter(None, [step.cell.task, step.cell.method, step.cell.model]))
        status(f"{name}: {'training' if step.trains else 'loading'}")
        train, folder = step.train().examples if step.trains else (), self._run.file("checkpoints", keyed_step.key)
        method = step.method(Job(step.cell, step.task, train, folder, self._runtime, lambda x: status(f"{name}: {x}")))
        if not step.trains or team.size == 1:
            return method, team.each(method.prepare)[0]
        try:
            return method, method.prepare()
        except KshotError:
            raise
        except Exception as error:  # the other ranks are inside the training loop's collectives, and cannot be told
            raise RankLost(error) from error

    def _store(
        self, keyed_step: KeyedStep, cell: Cell, method: Method, training: dict[str, Any] | None, measured: Measured
    ) -> None:
        run, step, model, key = self._run, keyed_step.step, keyed_step.model, keyed_step.pass_key(cell)
        scored, prompts = step.scored(cell), measured.predictions.prompts
        latency = single_calls(method, scored.examples, measured.cost["seconds"], self._latency_calls)
        if prompts is not None:
            run.write_table("prompts", key, prompts)
        facts = {
            "cost": measured.cost | {"latency": latency},
            "architecture": method.architecture,
            "labelled_rows": method.labelled_rows,
            "training": training,
            "train_size": len(step.train().examples) if step.trains else None,
            "official_train_size": step.train().official_size if step.trains else None,
            "revision": model and model.revision,
            "model_folder": str(model.folder.resolve()) if model and not model.revision else None,
            "checkpoint": keyed_step.key if step.trains else None,
            "prompts": None if prompts is None else key,
            "frozen_task": freeze(run, step.task, with_demonstrations=bool(cell.shots)),
            "hardware": hardware(method.device),
            "details": measured.details,
        }
        records = store_rows(run, key, cell, step.task, scored, measured.predictions.rows)
        records = [record | facts | {"inputs": record["inputs"] | keyed_step.inputs} for record in records]
        run.add(records, environment() | {"hardware": hardware(self._device)})

    @contextmanager
    def _noting_failure(self, cells: Sequence[Cell]) -> Iterator[None]:
        try:
            yield
        except (WriteError, RankLost):
            raise
        except Exception as error:
            log.debug("%s failed", cells[0], exc_info=True)
            for cell in cells:
                self.failed[cell] = one_line(error)
                self._display.finished(cell, None)
