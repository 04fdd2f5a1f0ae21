"""What transformers gives in fp32, one whole sequence at a time."""

import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Reference:
    def __init__(self, name, **config):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **config).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids

    @torch.no_grad()
    def token_logprobs(self, ids, scored):
        logits = self.model(torch.tensor([ids[:-1]]), logits_to_keep=scored).logits[0, -scored:]
        return logits.log_softmax(1)[range(scored), ids[-scored:]].numpy()

    def logprob(self, context, continuation):
        own, whole = self.ids(context.rstrip()), self.ids(context + continuation)
        kept = next((i for i, (a, b) in enumerate(zip(own, whole, strict=False)) if a != b), len(own))
        ids = whole if kept else [self.tokenizer.bos_token_id, *whole]
        return self.token_logprobs(ids, len(whole) - kept).sum()

    def scores(self, prompts, choices):
        return np.array([[self.logprob(prompt, choice) for choice in choices] for prompt in prompts])

    def greedy(self, prompt, tokens):
        ids = torch.tensor([self.ids(prompt)])
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        return output[0, ids.shape[1] :].tolist()


reference = functools.lru_cache(maxsize=1)(Reference)
