"""What the training loop needs of a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from kshot.atomic import replacing
from kshot.engine.packing import Item
from kshot.engine.training.dropout import Dropout
from kshot.engine.training.ops import Arithmetic
from kshot.kernels.plan import upload

WEIGHTS = "model.safetensors"


class Learner(nn.Module):
    def forward(self, items: Sequence[Item], arithmetic: Arithmetic, dropout: Dropout | None) -> tuple[Tensor, Tensor]:
        """Each item's loss, and whether its prediction is right. `dropout` is None when validating."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Writes a checkpoint for inference."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def targets_of(items: Sequence[Item], device: torch.device) -> Tensor:
    """[items, targets of an item]"""
    (targets,) = upload([np.array([item.target for item in items]).ravel()], device)
    return targets.long().view(len(items), -1)


def judge(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy of logits [items, classes, targets of an item], and whether all of an item's are right."""
    return F.cross_entropy(logits, targets, reduction="none").mean(1), (logits.argmax(1) == targets).all(1)


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """Writes a safetensors file that is whole or absent."""
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone
        try:
            save_file(tensors, partial, {"format": "pt", **metadata})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        partial.chmod(mode)
