"""CTranslate2 on a CPU, in fp32: its int8 changes the answers. It is given token ids, in batches of like length."""

from __future__ import annotations

from pathlib import Path

import ctranslate2
import numpy as np
import torch
import transformers

from kshot.bench.contenders import Contender
from kshot.bench.contenders.tuned import ending_tokens, output_text
from kshot.bench.jobs import Answer, Batch, Prompts, Sequences, answers
from kshot.engine.files import locate


def convert(model: str, folder: Path) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return ctranslate2.converters.TransformersConverter(model).convert(str(folder))


class Prompting(Contender):
    """Labels must be of one token. The static prompt stays cached from run to run, so it is never charged for."""

    def __init__(self, job: Prompts, converted: str) -> None:
        self.job, self.tokenizer = job, transformers.AutoTokenizer.from_pretrained(job.model)
        self.model = ctranslate2.Generator(converted, compute_type="float32", intra_threads=torch.get_num_threads())
        self.tokens = [self.tokenizer.convert_ids_to_tokens(ids) for ids in job.ids]
        self.ends = ending_tokens(self.tokenizer, job.stop)

    def answer(self, batch: Batch) -> list[Answer]:
        job, rows = self.job, [self.tokens[i] for i in batch]
        if not job.choices and not job.new_tokens:
            return answers([np.mean(found.log_probs) for found in self.model.score_batch(rows, max_input_length=0)])
        results = self.model.generate_batch(
            [row[job.shared :] for row in rows],
            static_prompt=rows[0][: job.shared] or None,
            include_prompt_in_result=False,
            max_length=job.new_tokens or 1,
            end_token=self.ends,
            return_end_token=True,
            return_logits_vocab=not job.new_tokens,
        )
        if job.new_tokens:
            texts = [output_text(self.tokenizer, result.sequences_ids[0], job.stop) for result in results]
            return answers(np.empty((len(rows), 0)), texts)
        logits = torch.from_numpy(np.stack([np.asarray(result.logits[0][-1]).ravel() for result in results]))
        return answers(logits.log_softmax(1)[:, [token for (token,) in job.choice_ids]].numpy())


class Encoding(Contender):
    """BERT up to its pooler, and then the classifier in torch."""

    def __init__(self, job: Sequences, converted: str) -> None:
        self.job, tensors = job, locate(job.model).tensors()
        self.model = ctranslate2.Encoder(converted, compute_type="float32", intra_threads=torch.get_num_threads())
        self.head = tensors["classifier.weight"].clone(), tensors["classifier.bias"].clone()

    def answer(self, batch: Batch) -> list[Answer]:
        items = [self.job.items[i] for i in batch]
        segments = [[int(0 < item.second <= i) for i in range(len(item.tokens))] for item in items]
        output = self.model.forward_batch([item.tokens.tolist() for item in items], token_type_ids=segments)
        logits = torch.nn.functional.linear(torch.from_numpy(np.array(output.pooler_output)), *self.head)
        return answers(logits.log_softmax(1).numpy())
