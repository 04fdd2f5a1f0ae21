"""The training loop: validation, early stopping, the best checkpoint, and resuming."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from kshot.engine.packing import Item
from kshot.engine.training.learner import Learner
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.resume import load_state, remove_partial_files, save_state
from kshot.engine.training.trainer import Trainer

BEST = "best"
STATE = "state.safetensors"
SAVE_EVERY = 300  # seconds; the state is saved at validations too
SAVING_SHARE = 0.1  # unless saving would then take more of the time than this


@dataclass
class History:
    curve: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of the steps since the curve's last point
    best_step: int = 0
    stale: int = 0  # validations since the best
    items: int = 0  # learnt from, repeats included
    seconds: float = 0.0

    def record(self, step: int, validation: tuple[float, float] | None, by_score: bool) -> bool:
        """Adds a point, and says whether it is the best: by score if `by_score`, then by loss, then the latest."""

        def rank(point: dict[str, Any]) -> tuple[float, float]:
            return point["validation_score"] if by_score else 0.0, -point["validation_loss"]

        loss, score = validation or (None, None)
        train_loss = sum(self.losses) / len(self.losses)
        self.curve.append({"step": step, "train_loss": train_loss, "validation_loss": loss, "validation_score": score})
        self.losses = []
        best = validation is None or rank(self.curve[-1]) == max(map(rank, self.curve))
        self.best_step, self.stale = (step, 0) if best else (self.best_step, self.stale + 1)
        return best


def fit(
    learner: Learner,
    items: Sequence[Item],
    held_out: Sequence[Item],
    recipe: Recipe,
    folder: Path,
    status: Callable[[str], object] = lambda text: None,
) -> dict[str, Any]:
    """Trains, and leaves in `folder / BEST` the checkpoint that does best on `held_out` (with none, the last).

    It resumes from `folder / STATE`, which the caller deletes once it has stored the record that this returns.
    """
    trainer = Trainer(learner, recipe, recipe.steps(len(items)))
    if trainer.rank == 0:
        remove_partial_files(folder)
    history = History(**load_state(folder / STATE, trainer)) if (folder / STATE).exists() else History()
    if resumed := trainer.done:
        logging.getLogger(__name__).info("resuming from step %d of %d", resumed, trainer.steps)
    validations = recipe.validation_steps(trainer.steps)
    # A span model that has learnt only to abstain gets more windows wholly right than one that is learning to answer.
    by_score = not any(len(item.target) > 1 for item in held_out)
    saved, saving = time.perf_counter(), 0.0
    origin = saved - history.seconds
    with trainer.running():
        for batch in recipe.batches(len(items), trainer.done):
            if history.stale >= recipe.patience and trainer.done >= recipe.min_steps and not history.losses:
                break
            history.losses.append(trainer.step([items[i] for i in batch]))
            history.items += len(batch)
            status(f"step {trainer.done} of {trainer.steps}, loss {sum(history.losses) / len(history.losses):.3f}")
            validating = trainer.done in validations
            validation = trainer.validate(held_out) if validating and held_out else None
            best = validating and history.record(trainer.done, validation, by_score)
            if best and trainer.rank == 0:
                learner.save(folder / BEST)  # first: a run killed before the state is saved comes here again
            now = time.perf_counter()
            history.seconds = now - origin
            due = now - saved > (saving / SAVING_SHARE if validating else SAVE_EVERY)
            if due and trainer.rank == 0 and trainer.done < trainer.steps:
                save_state(folder / STATE, trainer, asdict(history))
                saved, saving = time.perf_counter(), time.perf_counter() - now
    if trainer.ranks > 1:
        dist.barrier()
    return {
        "seconds": history.seconds,
        "curve": history.curve,
        "steps": trainer.done,
        "planned_steps": trainer.steps,
        "best_step": history.best_step,
        "resumed_from_step": resumed or None,
        "sequences_per_second": history.items / history.seconds,
        "precision": trainer.arithmetic.name,
        "processes": trainer.ranks,
        "recipe": asdict(recipe) | {"token_budget": trainer.token_budget},
    }
