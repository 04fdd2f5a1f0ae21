"""The processes that torchrun started. A lone process is the same case, with one rank."""

import atexit
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from kshot.atomic import replacing
from kshot.errors import KshotError
from kshot.eval.analysis.systems import grouped
from kshot.eval.store import Run
from kshot.eval.tasks.task import Example
from kshot.kernels.backends import choose_device

PATIENCE = timedelta(days=1)  # a rank may wait for another's long step; one that dies is noticed at once


class RankLost(KshotError):
    """The ranks can no longer work together."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"a rank failed ({one_line(cause)}); finished cells are kept, so run the same command again")


@dataclass(frozen=True)
class Ranks:
    """Every method but `share` is collective: all ranks call it, in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise RankLost(error) from error
        return values

    def each[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on one it fails on all, so they stay in step."""
        if self.size == 1:
            return [work()]
        outcome: tuple[Any, str | None]
        try:
            outcome = work(), None
        except Exception as error:
            outcome = None, one_line(error)
        results, errors = zip(*self.gather(outcome), strict=True)
        if any(errors):
            raise KshotError(next(filter(None, errors)))
        return list(results)

    def share(self, examples: Sequence[Example]) -> list[int]:
        """This rank's examples: whole groups, a contiguous run of them in the order of their text.

        Prompts that share a prefix are then on one rank, which computes it once.
        """
        if self.size == 1:
            return list(range(len(examples)))
        texts = [tuple(example.fields.values()) for example in examples]
        groups = list(grouped(sorted(range(len(texts)), key=texts.__getitem__), lambda i: examples[i].group).values())
        weights = np.array([sum(map(len, {text for i in group for text in texts[i]})) + 1 for group in groups])
        owners = (weights.cumsum() - weights / 2) * self.size // weights.sum()
        return [index for group, owner in zip(groups, owners, strict=True) if owner == self.rank for index in group]

    def require_shared(self, run: Run) -> None:
        """Each rank stores its own cells, so all must see one run folder."""
        if self.size == 1:
            return
        mark = run.file(".locks", self.gather(uuid.uuid4().hex)[0])
        if self.leads:
            with replacing(mark) as partial:
                partial.touch()
        self.gather(None)
        seen = self.gather(mark.exists())
        if self.leads:
            mark.unlink()
        if not all(seen):
            raise KshotError(f"rank {seen.index(False)} does not see {run.path}; give an --out that all machines share")


def join(device_name: str) -> tuple[Ranks, torch.device]:
    """Join the other ranks, if there are any. Unless told otherwise, each takes the GPU of its local rank."""
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Ranks(), device
    if device.type == "cuda":
        if ":" not in str(device_name):
            device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # it stays up, as a script may run a second study
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    return Ranks(dist.get_rank(), dist.get_world_size()), device


def assign(seconds: Sequence[float], together: Sequence[bool], size: int) -> list[int | None]:
    """The rank of each step, or None for all ranks: steps that must go together, and any too long for one rank."""
    alone = [index for index, joint in enumerate(together) if not joint]
    fair = sum(seconds[index] for index in alone) / size
    owners: list[int | None] = [None] * len(seconds)
    loads = [0.0] * size
    for index in sorted(alone, key=lambda index: -seconds[index]):
        if seconds[index] <= fair / 2:
            owners[index] = rank = loads.index(min(loads))
            loads[rank] += seconds[index]
    return owners


def one_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, KshotError) else f"{type(error).__name__}: {text}"
