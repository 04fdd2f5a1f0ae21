"""The state of an unfinished run, in one safetensors file: whole or absent, and never executed."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kshot.engine.training.learner import save_tensors
from kshot.engine.training.trainer import Trainer
from kshot.errors import KshotError


def remove_partial_files(folder: Path) -> None:
    """What a run that was killed while saving left behind, under the names that `replacing` and safetensors use."""
    for path in [*folder.rglob(".*.partial.*"), *folder.rglob(".tmp??????")]:
        path.unlink(missing_ok=True)


def save_state(path: Path, trainer: Trainer, history: dict[str, Any]) -> None:
    tensors = {f"{i}.value": parameter.detach() for i, parameter in enumerate(trainer.parameters)}
    for i, parameter in enumerate(trainer.parameters):
        tensors |= {f"{i}.{name}": value for name, value in trainer.optimiser.state[parameter].items()}
    state = {"done": trainer.done, "scaler": trainer.scaler.state_dict(), "history": history}
    # Copies on the CPU share no storage, as a GPU's LSTM weights do.
    save_tensors({name: tensor.cpu() for name, tensor in tensors.items()}, path, state=json.dumps(state))


def load_state(path: Path, trainer: Trainer) -> dict[str, Any]:
    """Puts the trainer where it was, and gives the history that was saved with it."""
    try:
        with safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["state"])
            tensors: dict[int, dict[str, Any]] = defaultdict(dict)
            for key in file.keys():  # noqa: SIM118
                index, _, name = key.partition(".")
                tensors[int(index)][name] = file.get_tensor(key).to(trainer.device, copy=True)
        for i, parameter in enumerate(trainer.parameters):
            parameter.detach().copy_(tensors[i].pop("value"))
            trainer.optimiser.state[parameter] = tensors[i]
        if state["scaler"]:
            trainer.scaler.load_state_dict(state["scaler"])
        trainer.done = state["done"]
        return state["history"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise KshotError(f"the checkpoint {path} is damaged ({error}): delete it to train from the start") from error
