"""Items of random tokens, the padded batch that transformers takes for them, and a stand-in for flash-attn."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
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


def fake_flash(calls):
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        """flash-attn 2's signature and demands. Its causal mask is aligned to the bottom right."""
        calls.append(dropout_p)
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
        assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
        rows = []
        for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - b + a if causal else d)
            heads = [x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d])]
            mixed = F.scaled_dot_product_attention(*heads, mask, dropout_p, scale=softmax_scale, enable_gqa=True)
            rows.append(mixed[0].transpose(0, 1))
        return torch.cat(rows)

    return flash_attn_varlen_func


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
