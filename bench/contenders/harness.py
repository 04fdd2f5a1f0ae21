"""lm-evaluation-harness: its `hf` model on given prompts, and whole tasks on either that model or kshot."""

from __future__ import annotations

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance

from kshot.bench.contenders import Contender
from kshot.bench.jobs import Answer, Batch, HarnessRows, Job, Prompts, answers


def hf_model(job: Job, batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with redirect_stderr(io.StringIO()):
        return HFLM(job.model, device=str(job.device), dtype=job.dtype, batch_size=batch_size)


class Prompting(Contender):
    def __init__(self, job: Prompts, batch_size: int) -> None:
        self.job, self.model = job, hf_model(job, batch_size)

    def answer(self, batch: Batch) -> list[Answer]:
        job, texts = self.job, [self.job.texts[i] for i in batch]
        if not job.choices and not job.new_tokens:
            sums = self._ask("loglikelihood_rolling", [(text,) for text in texts])
            return answers(np.divide(sums, [len(job.ids[i]) - 1 for i in batch]))
        scored = self._ask("loglikelihood", [(text, choice) for text in texts for choice in job.choices])
        logprobs = np.reshape([total for total, _ in scored], (len(texts), -1)) / [len(ids) for ids in job.choice_ids]
        settings = {"until": list(job.stop), "max_gen_toks": job.new_tokens}
        return answers(logprobs, self._ask("generate_until", [(text, settings) for text in texts if job.new_tokens]))

    def _ask(self, kind: str, requests: list[tuple[Any, ...]]) -> list[Any]:
        with redirect_stderr(io.StringIO()):  # its progress bars
            return getattr(self.model, kind)([Instance(kind, {}, each, 0) for each in requests]) if requests else []


class WholeTask(Contender):
    """The harness's SST-2 from building the prompts to the metrics. A batch is the task's first rows."""

    def __init__(self, job: HarnessRows, batch_size: int | None = None) -> None:
        """With a `batch_size` the model is `hf`, and otherwise kshot."""
        from kshot.bench.harness_tasks import local_task

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self.task, self.engine = local_task("glue/sst2/default.yaml", job.splits, **job.changes), None
        if batch_size:
            self.model = hf_model(job, batch_size)
        else:
            from kshot.eval.harness import KshotLM

            self.model = KshotLM(job.model, str(job.device), job.precision)
            self.engine = self.model.engine

    def start(self) -> None:
        if self.engine:
            self.engine.reset()

    def answer(self, batch: Batch) -> list[Answer]:
        from kshot.bench.harness_tasks import evaluated

        with redirect_stderr(io.StringIO()):
            _, samples = evaluated(self.model, self.task, limit=len(batch))
        return answers(np.array([sample["filtered_resps"] for sample in samples])[..., 0])

    def describe(self, batches: Sequence[Batch]) -> dict[str, Any]:
        return self.engine.describe() if self.engine else {}
