"""Items of random tokens, and the padded batch that transformers takes for them."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kshot.engine.packing import Item

LABELS = ("no", "yes")


def labelled_items(count, seed=0, longest=20):
    """The label is whether the tokens come from the upper half of their range."""
    random = np.random.default_rng(seed)
    labels, lengths = random.integers(2, size=count).tolist(), random.integers(2, longest, size=count)
    return [Item(random.integers(10, 13, n) + 3 * y, target=(y,)) for y, n in zip(labels, lengths, strict=True)]


def padded(items, model):
    def pad(rows, value):
        return pad_sequence([torch.as_tensor(row).long() for row in rows], batch_first=True, padding_value=value)

    inputs = {
        "input_ids": pad([item.tokens for item in items], model.config.pad_token_id),
        "attention_mask": pad([np.ones(len(item.tokens)) for item in items], 0),
    }
    if model.config.model_type == "bert":
        types = [np.arange(len(item.tokens)) >= (item.second or len(item.tokens)) for item in items]
        inputs["token_type_ids"] = pad(types, 0)
    return inputs


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
