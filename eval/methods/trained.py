"""What the methods that use the training loop share: the recipe, the held-out rows and the stored record."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

from kshot.atomic import replacing
from kshot.engine.meters import Meter
from kshot.engine.packing import Item
from kshot.engine.training.learner import Learner
from kshot.engine.training.loop import STATE, fit
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.trainer import rank_and_size
from kshot.errors import KshotError
from kshot.eval.cells import Cell
from kshot.eval.methods.method import Method
from kshot.eval.tasks.partition import hold_out
from kshot.eval.tasks.phrases import hold_out_sentences
from kshot.eval.tasks.task import Example, Task

RECORD = "training.json"
HELD_OUT_ROWS = 500  # or a tenth of the rows, if that is fewer


class Trained(Method):
    settings: ClassVar[tuple[str, ...]] = ("epochs", "min_steps", "train_limit", "learning_rate", "batch_size")
    defaults: ClassVar[Recipe] = Recipe()

    @classmethod
    def check(cls, cell: Cell, task: Task) -> None:
        if len(task.inputs) > 2:
            raise KshotError(
                f"{cell.method} reads one text or a pair, and {task.name} has {len(task.inputs)}: join some"
            )
        if cls.trains(cell):
            cls.recipe(cell)

    @classmethod
    def recipe(cls, cell: Cell) -> Recipe:
        given: dict[str, Any] = cell.settings.given() | {"seed": cell.seed or 0}
        return replace(
            cls.defaults, **{field.name: given[field.name] for field in fields(Recipe) if field.name in given}
        )

    @abstractmethod
    def learner(self, examples: Sequence[Example]) -> Learner:
        """The model before training on these examples."""

    @abstractmethod
    def items(self, learner: Any, examples: Sequence[Example]) -> list[Item]:
        """The examples as the learner reads them, with their targets."""

    def origin(self) -> dict[str, Any]:
        """What the record should say of the model that training began from."""
        return {}

    def texts(self, examples: Sequence[Example]) -> list[tuple[str, ...]]:
        return [tuple(example.fields[name].strip() for name in self.task.inputs) for example in examples]

    def train(self) -> dict[str, Any]:
        """Trains, unless that has finished in this folder, and gives the record."""
        path = self.job.folder / RECORD
        if path.exists():
            try:
                record = dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError) as error:
                raise KshotError(f"{path} is damaged: delete its folder to train again") from error
        else:
            record = self._fit() | self.origin()
            if rank_and_size()[0] == 0:
                with replacing(path) as partial:
                    partial.write_text(json.dumps(record, indent=1))
                (self.job.folder / STATE).unlink(missing_ok=True)
        self.labelled_rows = record["rows"] + record["held_out_rows"]
        return record

    def _fit(self) -> dict[str, Any]:
        job = self.job
        if not job.train:
            raise KshotError(f"{job.folder} holds no finished checkpoint: run the training command again")
        choose = hold_out_sentences if self.task.nested else hold_out
        kept, held = choose(job.train, min(HELD_OUT_ROWS, len(job.train) // 10), "early stopping")
        job.runtime.release()
        learner = self.learner(kept)
        if not (items := self.items(learner, kept)):
            raise KshotError(f"no training row of {self.task.name} has an answer that is a span of its passage")
        with Meter(learner.device) as meter:
            record = fit(learner, items, self.items(learner, held), self.recipe(self.cell), job.folder, job.status)
        return meter.cost() | record | {"rows": len(kept), "held_out_rows": len(held), "sequences": len(items)}
