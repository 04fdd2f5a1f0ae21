"""A cell: one task, split, model, method, template, k, seed and settings. A run is a set of cells."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from kshot.errors import KshotError

if TYPE_CHECKING:
    import pandas as pd

CALIBRATION = "calibration"
"""The split of held-out training rows. Choices are made on its cells, which are never reported as results."""


@dataclass(frozen=True)
class Settings:
    """What else decides a cell's result. None is the method's default, and is left out of the record."""

    limit: int | None = None
    precision: str | None = None
    layers: int | None = None
    max_tokens: int | None = None
    stride: int | None = None
    # prompting
    sampling: str | None = None  # "random" or "retrieved", for each example; by default, fixed for the seed
    order: int | None = None  # seeds a shuffle of the demonstrations
    persona: str | None = None  # a line before the prompt
    chat: bool | None = None
    answering: str | None = None  # "span" restricts answers to the passage; by default they are free
    max_new_tokens: int | None = None
    # training
    epochs: int | None = None
    min_steps: int | None = None
    train_limit: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    lm_weight: float | None = None
    label_order: tuple[str, ...] | None = None

    def given(self) -> dict[str, Any]:
        """The settings that are not at their default, as JSON holds them."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Settings":
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in record.items()}
        return cls(**values)


@dataclass(frozen=True)
class Cell:
    """`template` and `shots` are None for a method that does not prompt, and `seed` where nothing is random."""

    task: str
    split: str
    model: str
    method: str
    template: str | None = None
    shots: int | None = None
    seed: int | None = None
    settings: Settings = Settings()

    def record(self) -> dict[str, Any]:
        """The cell's keys in results.json."""
        return asdict(self) | {"settings": self.settings.given()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Cell":
        values = {field.name: record[field.name] for field in fields(cls)}
        values["settings"] = Settings.from_record(record["settings"])
        return cls(**values)

    def __str__(self) -> str:
        parts = [f"{self.task}/{self.split}", self.model, self.method, self.template]
        named = {"k": self.shots, "seed": self.seed} | self.settings.given()
        return " ".join([*filter(None, parts), *(f"{name}={x}" for name, x in named.items() if x is not None)])


def content_key(*parts: Any) -> str:
    """A short hash of JSON-able values, fit for a file name."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


class CellsFailed(KshotError):
    """Some cells failed. The others are stored, and `finished` has them."""

    def __init__(self, failed: dict[Cell, str], finished: "pd.DataFrame") -> None:
        self.failed, self.finished = failed, finished
        cell, error = next(iter(failed.items()))
        count = "1 cell failed" if len(failed) == 1 else f"{len(failed)} cells failed, the first being"
        super().__init__(error if finished.empty and len(set(failed.values())) == 1 else f"{count} {cell}: {error}")
