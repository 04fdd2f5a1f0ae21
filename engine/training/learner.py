"""What the training loop needs of a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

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


def judge(logits: Tensor, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
    """The cross-entropy of logits [items, classes, targets of an item], and whether all of an item's are right."""
    (targets,) = upload([[target for item in items for target in item.target]], logits.device)  # type: ignore[list-item]
    targets = targets.long().view(len(items), -1)
    return F.cross_entropy(logits, targets, reduction="none").mean(1), (logits.argmax(1) == targets).all(1)


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """Writes a safetensors file that is whole or absent."""
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {"format": "pt", **metadata})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
