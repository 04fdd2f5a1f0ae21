"""Content keys. A result is stored under a hash of all that decides it, so a stale one is never found."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from kshot import __version__
from kshot.engine.files import ModelFiles, locate
from kshot.eval.cells import Cell, content_key
from kshot.eval.studies.plan import Step
from kshot.eval.tasks.task import Split, Task

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class KeyedStep:
    step: Step
    model: ModelFiles | None
    inputs: dict[str, str]
    """A digest of each named thing that the method is made from."""
    key: str
    """Of the prepared method; it names the folder of its checkpoints."""

    def pass_key(self, cell: Cell) -> str:
        """Of the one pass that gives this cell and its variants."""
        return content_key(__version__, self.key, cell.record(), self.step.scored(cell).digest)


def keyed(step: Step, device: "torch.device") -> KeyedStep:
    """Finds the model's files, fetching them if need be, and hashes the step's inputs."""
    cell, task = step.cell, step.task
    model = locate(cell.model) if step.method.pretrained else None
    inputs = {f"task:{task.name}": task_key(task)}
    if model:
        inputs[f"model:{cell.model}"] = model.fingerprint()
    if cell.template:
        inputs[f"template:{task.name}/{cell.template}"] = content_key(asdict(task.template(cell.template)))
    if step.trains or cell.shots:
        inputs |= split_input(task, task.split("train" if "train" in task.splits else task.evaluation_splits[0]))
    return KeyedStep(step, model, inputs, content_key(cell.record(), inputs, device.type))


def task_key(task: Task) -> str:
    return content_key(task.kind, task.inputs, task.labels, task.nested)


def split_input(task: Task, split: Split) -> dict[str, str]:
    return {f"data:{task.name}/{split.name}": split.digest}
