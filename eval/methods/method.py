"""What a method is given, and what it must do. Metering, latency, metrics and storage are the runner's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from kshot.engine.heap import trim_heap
from kshot.eval.cells import Cell
from kshot.eval.tasks.task import Example, Task

Progress = Callable[[int], object]


@dataclass
class Runtime:
    """Where models run. It holds the model last loaded, so that one load serves all of that model's cells."""

    device: str = "auto"
    trust_remote_code: bool = False
    _held: dict[Hashable, Any] = field(default_factory=dict)

    def load[T](self, key: Hashable, loader: Callable[[], T]) -> T:
        """What `loader` gave last time if the key is the same; otherwise free that and call it."""
        if key not in self._held:
            self.release()
            self._held[key] = loader()
        return self._held[key]

    def release(self) -> None:
        self._held.clear()
        trim_heap()


def scaled(progress: Progress, examples: int, prompts: int) -> Progress:
    """Counts finished prompts as examples, where an example has several."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        progress((done + count) * examples // prompts - done * examples // prompts)
        done += count

    return advance


@dataclass(frozen=True)
class Job:
    """A method's inputs. One job serves every split, so a method never reads `cell.split` or `settings.limit`."""

    cell: Cell
    task: Task
    train: Sequence[Example]
    """If the cell trains, its labelled rows: no calibration row, and already cut to `train_limit`."""
    folder: Path
    """For checkpoints; may not exist yet. Its name is a hash of all that decides them, so what is there is valid."""
    runtime: Runtime
    status: Callable[[str], object] = lambda text: None
    """Shows a few words, such as the training step, beside the progress bar."""


@dataclass(frozen=True)
class Predictions:
    """One pass over some examples."""

    rows: dict[str, pd.DataFrame]
    """A row for each example, in order, under `cell.method` and under each variant's name. Each becomes a cell."""
    prompts: pd.DataFrame | None = None
    """Columns `id`, `prefix` and `query`; the prompt is their concatenation."""


class Method(ABC):
    """The runner calls `prepare` once; then for each split `reset`, `predict` under a meter, and `describe`.

    `predict` is also called on single examples, for latency, and on unlabelled ones, to label a user's file. An
    example's row must not depend on the others. Constructing a method is cheap and loads nothing.
    """

    kinds: ClassVar[tuple[str, ...]]
    """The kinds of task that it applies to."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The names in `Settings` that it reads, besides `limit`. Any other is refused."""
    default_model: ClassVar[str]
    pretrained: ClassVar[bool] = True
    """Whether `cell.model` names a checkpoint. If not, it is always `default_model`."""
    prompted: ClassVar[bool] = False
    """Whether its cells have a template and shots."""

    architecture = "other"
    """Or "encoder" or "decoder". Read after `prepare`, like `device` and `labelled_rows`."""
    device: Any = "cpu"
    labelled_rows = 0

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cell = job.cell
        self.task = job.task

    @classmethod
    def trains(cls, cell: Cell) -> bool:
        """Whether the cell learns from `job.train`. Under torchrun every rank then enters `prepare` together."""
        return not cls.prompted and cell.settings.epochs != 0

    @classmethod
    def seeded(cls, cell: Cell) -> bool:
        """Whether the seed matters. If not, the cell is computed once and its seed is None."""
        return (bool(cell.shots) and cell.settings.sampling != "retrieved") or cls.trains(cell)

    @classmethod  # noqa: B027
    def check(cls, cell: Cell, task: Task) -> None:
        """Raise KshotError for settings that cannot apply. Called while planning, before any model loads."""

    @abstractmethod
    def prepare(self) -> dict[str, Any] | None:
        """Load, or train. Return the cell's `training` record, or None if nothing is ever trained.

        A method that trains resumes from `job.folder`. If training has finished there, it loads the result and
        returns the stored record without reading `job.train`, which is empty when labelling a user's file.
        """

    def reset(self) -> None:  # noqa: B027
        """Forget whatever would make this split's cost depend on earlier work."""

    @abstractmethod
    def predict(self, examples: Sequence[Example], progress: Progress) -> Predictions:
        """Call `progress(n)` whenever n more examples are finished."""

    def describe(self) -> dict[str, Any]:
        """JSON-able facts about the last pass (precision used, label order, …), stored as the cell's `details`."""
        return {}

    def finish(self, rows: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        """Add the variants that look at the whole split. Called on all its rows, and never for a user's file."""
        return rows
