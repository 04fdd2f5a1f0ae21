"""transformers, tuned by hand. It is given token ids, in batches of like length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from kshot.bench.contenders import Contender
from kshot.bench.jobs import Answer, Batch, Job, Prompts, Sequences, answers
from kshot.engine.models import cache_name
from kshot.engine.training.recipe import Recipe
from kshot.kernels.backends import DTYPES


def load(kind: Any, job: Job, dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return kind.from_pretrained(job.model, dtype=dtype, attn_implementation="sdpa").to(job.device)


def padded(rows: Sequence[Any], device: torch.device, left: bool = False) -> tuple[Tensor, Tensor]:
    """Token ids [row, longest], and where they are real."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


def ending_tokens(tokenizer: Any, stop: Sequence[str]) -> list[int]:
    """The end token, and every token that holds a stop string: far cheaper than looking for the strings."""
    texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))]) if stop else []
    return [tokenizer.eos_token_id, *(i for i, text in enumerate(texts) if any(each in text for each in stop))]


def output_text(tokenizer: Any, ids: Sequence[int], stop: Sequence[str]) -> str:
    text = tokenizer.decode(ids)
    for each in (tokenizer.eos_token, *stop):
        text = text.partition(each)[0]
    return text


class Prompting(Contender):
    """The shared prefix is cached once, and only the positions that are read meet the vocabulary.

    Labels of several tokens all follow the query in one row, kept apart by the mask, so no cache is copied for each.
    """

    def __init__(self, job: Prompts, cached: bool = True) -> None:
        self.job, self.shared = job, job.shared if cached else 0
        self.model = load(transformers.AutoModelForCausalLM, job, job.dtype)
        self._cache_name = cache_name(self.model.base_model)
        if job.new_tokens:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
            self.ends = ending_tokens(self.tokenizer, job.stop)
        labels = job.choice_ids
        tails = [(i, place, token) for i, ids in enumerate(labels) for place, token in enumerate(ids[:-1])]
        self.owners, self.places, self.tails = torch.tensor(tails, device=job.device).long().reshape(-1, 3).T
        # Position 0 of those that are read is the query's last token, and the tails follow it.
        targets = [(i, 0, ids[0]) for i, ids in enumerate(labels)]
        targets += [(i, read, labels[i][place + 1]) for read, (i, place, _) in enumerate(tails, 1)]
        self.targets = torch.tensor(targets, device=job.device).long().reshape(-1, 3).T

    @torch.inference_mode()
    def start(self) -> None:
        if self.shared:
            ids = torch.tensor([self.job.ids[0][: self.shared]], device=self.job.device)
            self.prefix = transformers.DynamicCache()
            self.model.base_model(ids, use_cache=True, **{self._cache_name: self.prefix})

    @torch.inference_mode()
    def answer(self, batch: Batch) -> list[Answer]:
        job, rows = self.job, [self.job.ids[i] for i in batch]
        if not job.choices and not job.new_tokens:
            return answers(self._perplexity(rows))
        logprobs = self._score(rows) if job.choices else np.empty((len(rows), 0))
        return answers(logprobs, self._generate(rows) if job.new_tokens else ())

    def _score(self, rows: list[list[int]]) -> np.ndarray:
        ids, real = padded([row[self.shared :] for row in rows], self.job.device)
        lengths, width = real.sum(1), ids.shape[1]
        options = self._masked(real) if len(self.tails) else {}
        ids = torch.cat([ids, self.tails.expand(len(rows), -1)], 1)
        options |= {self._cache_name: self._cache(len(rows))} if self.shared else {}
        hidden = self.model.base_model(ids, use_cache=bool(self.shared), **options)[0]
        last = hidden[torch.arange(len(rows), device=ids.device), lengths - 1]
        logits = self.model.get_output_embeddings()(torch.cat([last[:, None], hidden[:, width:]], 1))
        labels, reads, tokens = self.targets
        terms = logits.log_softmax(2, dtype=torch.float32)[:, reads, tokens]
        sums = terms.new_zeros(len(rows), len(self.job.choices)).index_add_(1, labels, terms)
        return sums.cpu().numpy() / [len(ids) for ids in self.job.choice_ids]

    def _masked(self, real: Tensor) -> dict[str, Tensor]:
        """Each label sees the prefix, its row's query and itself."""
        rows, width = real.shape
        query = torch.arange(width, device=real.device)
        owners = F.pad(self.owners, (width, 0), value=-1)
        mask = (F.pad(real, (0, len(self.tails)))[:, None] | (owners[:, None] == owners)).tril()
        positions = torch.cat([query.expand(rows, -1), real.sum(1, keepdim=True) + self.places], 1)
        mask = F.pad(mask, (self.shared, 0), value=True)
        return {"attention_mask": mask[:, None], "position_ids": self.shared + positions}

    def _cache(self, rows: int) -> Any:
        """Views of the prefix's cache: it is copied only when the new keys are joined to it."""
        cache = transformers.DynamicCache()
        for i, layer in enumerate(self.prefix.layers):
            keys, values = layer.keys.expand(rows, -1, -1, -1), layer.values.expand(rows, -1, -1, -1)
            cache.update(keys[:, :, :0], values[:, :, :0], i)
            cache.layers[i].keys, cache.layers[i].values = keys, values
        return cache

    def _generate(self, rows: list[list[int]]) -> list[str]:
        ids, real = padded(rows, self.job.device, left=True)
        settings = {"max_new_tokens": self.job.new_tokens, "eos_token_id": self.ends, "pad_token_id": self.ends[0]}
        outputs = self.model.generate(ids, attention_mask=real.long(), do_sample=False, **settings)[:, ids.shape[1] :]
        return [output_text(self.tokenizer, output, self.job.stop) for output in outputs.tolist()]

    def _perplexity(self, rows: list[list[int]]) -> np.ndarray:
        ids, real = padded(rows, self.job.device)
        logits = self.model(ids[:, :-1], use_cache=False).logits.flatten(0, 1).float()
        losses = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none").view(len(rows), -1)
        return (-(losses * real[:, 1:]).sum(1) / real[:, 1:].sum(1)).cpu().numpy()


class Encoding(Contender):
    def __init__(self, job: Sequences, dtype: torch.dtype | None = None) -> None:
        self.job, self.model = job, load(transformers.AutoModelForSequenceClassification, job, dtype or job.dtype)

    def logits(self, batch: Batch) -> Tensor:
        items = [self.job.items[i] for i in batch]
        ids, real = padded([item.tokens for item in items], self.job.device)
        inputs = {"attention_mask": real.long()}
        if any(item.second for item in items):
            segments = [np.arange(len(item.tokens)) >= item.second for item in items]
            inputs["token_type_ids"] = padded(segments, self.job.device)[0]
        return self.model(ids, **inputs).logits.float()

    @torch.inference_mode()
    def answer(self, batch: Batch) -> list[Answer]:
        return answers(self.logits(batch).log_softmax(1).cpu().numpy())


class Training(Encoding):
    """Dynamic padding, clipping and fused AdamW: in fp32 on a CPU, and under autocast on a GPU."""

    def __init__(self, job: Sequences) -> None:
        from kshot.engine.training.ops import training_precision

        super().__init__(job, torch.float32)
        self.recipe, on_gpu = Recipe(), job.device.type == "cuda"
        self.optimiser = torch.optim.AdamW(self.model.parameters(), self.recipe.learning_rate, fused=True)
        dtype = DTYPES[training_precision(job.device)] if on_gpu else None
        self.autocast = torch.autocast(job.device.type, dtype, enabled=on_gpu)
        self.scaler = torch.amp.GradScaler(job.device.type, enabled=dtype == torch.float16)

    def _losses(self, batch: Batch) -> Tensor:
        labels = torch.tensor([self.job.items[i].target[0] for i in batch], device=self.job.device)
        with self.autocast:
            return F.cross_entropy(self.logits(batch), labels, reduction="none")

    @torch.no_grad()
    def answer(self, batch: Batch) -> list[Answer]:
        return answers(-self._losses(batch).cpu().numpy())

    def warm_up(self, batch: Batch) -> None:
        self.model.train()
        self.work(batch[:2])  # makes the optimiser's state

    def work(self, batch: Batch) -> list[Answer]:
        self.scaler.scale(self._losses(batch).mean()).backward()
        self.scaler.unscale_(self.optimiser)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return []
