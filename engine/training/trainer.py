"""One optimiser step at a time, in one process or in every process of torch.distributed."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kshot.engine.heap import Heap
from kshot.engine.packing import Item, lengths_of, under_budget
from kshot.engine.training.dropout import Dropout, Pool, PooledDropout
from kshot.engine.training.graphs import TrainingGraphs
from kshot.engine.training.learner import Learner
from kshot.engine.training.ops import Arithmetic
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.transformer import Inputs, Transformer
from kshot.errors import KshotError

TOKEN_BUDGETS = {"cpu": 1536, "cuda": 16384}


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Trainer:
    """Fused AdamW on a schedule of `steps`. Take the steps inside `with trainer.running():`.

    Under torch.distributed every rank is given the same batches, and computes its share of each.
    """

    def __init__(self, learner: Learner, recipe: Recipe, steps: int) -> None:
        self.learner, self.recipe, self.steps, self.device = learner, recipe, steps, learner.device
        self.done = 0  # steps
        self.arithmetic = Arithmetic(self.device, recipe.precision)
        self.token_budget = recipe.token_budget or TOKEN_BUDGETS[self.device.type]
        self.parameters = list(learner.parameters())
        groups = [
            {"params": [p for p in self.parameters if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in self.parameters if p.dim() == 1], "weight_decay": 0.0},
        ]
        on_gpu = self.device.type == "cuda"
        self._rate = torch.zeros((), dtype=torch.float32 if on_gpu else torch.float64, device=self.device)
        self.optimiser = torch.optim.AdamW(groups, self._rate, fused=True, capturable=on_gpu)
        self.optimiser._warned_capturable_if_run_uncaptured = True  # fused steps are as fast either way
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.arithmetic.name == "fp16")
        self.rank, self.ranks = rank_and_size()
        self._heap = Heap()
        self._parallel = DistributedDataParallel(learner) if self.ranks > 1 else None
        self._graphs: TrainingGraphs | None = None
        if isinstance(learner, Transformer) and learner.flash and self.arithmetic.name == "bf16" and self.ranks == 1:
            self._graphs = TrainingGraphs(learner, self)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps freed memory for the next step, and leaves the caller's random state as it was."""
        with ExitStack() as stack:
            on_gpu = self.device.type == "cuda"
            stack.enter_context(torch.random.fork_rng([self.device] if on_gpu else []))
            stack.enter_context(torch.cuda.device(self.device) if on_gpu else self._heap.keeping())
            yield

    def step(self, batch: Sequence[Item]) -> float:
        """Learns from one batch, and gives its mean loss."""
        self._rate.fill_(self.recipe.rate(self.done, self.steps))
        while (figures := self._attempt(batch)) is None:
            self.optimiser.zero_grad()
        mean, size = figures.tolist()
        if not math.isfinite(mean) or not (math.isfinite(size) or self.scaler.is_enabled()):
            raise KshotError(
                f"the {'gradient' if math.isfinite(mean) else 'loss'} is not finite at step {self.done + 1} "
                f"in {self.arithmetic.name}: lower the learning rate, or use the precision fp32"
            )
        self._heap.after_step()
        self.done += 1
        return mean

    @torch.no_grad()
    def validate(self, items: Sequence[Item]) -> tuple[float, float]:
        """The mean loss without dropout, and the share of items predicted rightly."""
        share = items[self.rank :: self.ranks]
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        with self.arithmetic.autocast():
            for part in under_budget(lengths_of(share), self.token_budget):
                totals += torch.stack(
                    [values.sum().double() for values in self.learner(share[part], self.arithmetic, None)]
                )
        loss, score = (self._summed(totals) / len(items)).tolist()
        if not math.isfinite(loss):
            raise KshotError(f"the validation loss is not finite after step {self.done}: lower the learning rate")
        return loss, score

    def _attempt(self, batch: Sequence[Item]) -> Tensor | None:
        """As `_update`, or None if the device ran out of memory and smaller passes may fit."""
        lengths = lengths_of(batch)
        pool = self._randomise(tokens := int(lengths.sum()))
        if self._graphs and tokens <= self.token_budget:
            with suppress(torch.OutOfMemoryError):
                return self._graphs.run(batch, self._whole_step)
            self._graphs = None  # they hold a second copy of the activations
            return None
        try:
            loss = self._accumulate(batch, pool)
        except torch.OutOfMemoryError as error:
            # Other ranks may already be waiting for this one's gradients.
            if self.ranks > 1 or min(self.token_budget, tokens) <= lengths.max():
                raise KshotError(
                    "training ran out of memory: lower max tokens, the batch size or the layers"
                ) from error
            self.token_budget = min(self.token_budget, tokens) // 2
            logging.getLogger(__name__).warning("out of memory: accumulating %d tokens at a time", self.token_budget)
            return None
        return self._update(loss)

    def _whole_step(self, inputs: Inputs, count: int) -> Tensor:
        with self.arithmetic.autocast():
            loss = cast(Transformer, self.learner).losses(inputs, self.arithmetic, Dropout())[0][:count].mean()
        loss.backward()
        return self._update(loss.detach())

    def _update(self, loss: Tensor) -> Tensor:
        """Applies the gradients, unless one is not finite. Gives the ranks' summed loss and the gradients' norm."""
        self.scaler.unscale_(self.optimiser)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        # The fused kernel reads these two with the gradients, so clipping takes no pass of its own.
        self.optimiser.grad_scale = (norm / self.recipe.clip).clamp(min=1.0)  # type: ignore[attr-defined]
        self.optimiser.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return torch.stack([self._summed(loss), norm])

    def _accumulate(self, batch: Sequence[Item], pool: Pool | None) -> Tensor:
        """This rank's part of the mean loss."""
        lengths = lengths_of(batch)
        first, stop = (len(batch) * rank // self.ranks for rank in (self.rank, self.rank + 1))
        weight = 1 / len(batch) if first < stop else 0.0  # a rank with no share still joins the reduction
        parts = [*under_budget(lengths[first : max(stop, first + 1)], self.token_budget)]
        total = torch.zeros((), device=self.device)
        for part in parts:
            rows = slice(first + part.start, first + part.stop)
            dropout = PooledDropout(pool, int(lengths[: rows.start].sum()), lengths[rows]) if pool else Dropout()
            with self._parallel.no_sync() if self._parallel and part is not parts[-1] else nullcontext():
                with self.arithmetic.autocast():
                    loss = (self._parallel or self.learner)(batch[rows], self.arithmetic, dropout)[0].sum() * weight
                self.scaler.scale(loss * self.ranks).backward()  # the ranks' gradients are averaged
            total += loss.detach()
        return total

    def _randomise(self, tokens: int) -> Pool | None:
        """A step's randomness follows from the seed and its number alone, so resuming needs no generator's state."""
        random = np.random.default_rng([self.recipe.seed, 1, self.done])
        if self.device.type == "cpu":
            return Pool.draw(random, tokens)
        torch.cuda.manual_seed(int(random.integers(1 << 62)) + self.rank)
        return None

    def _summed(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values
