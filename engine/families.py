"""Where each family's checkpoints keep each of the stack's layers.

A layer named here has a `.weight` and may have a `.bias`. `{}` stands for a block's number. Several sources are
joined along their outputs. Heads: `vocabulary` (after `mask_dense` and `mask_norm` in encoders), `classifier`
(after `pooler` in encoders) and `span`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    base: str  # the prefix of the body's tensors; a checkpoint saved without a head lacks it
    body: dict[str, str | tuple[str, ...]]
    heads: dict[str, str]
    vocabulary_bias: str | None = None
    transposed: bool = False  # the blocks' matrices are [in, out]
    interleaved: bool = False  # q, k and v alternate head by head


def _bert_body(block: str) -> dict[str, str | tuple[str, ...]]:
    return {
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "entry_norm": "embeddings.LayerNorm",
        "{}.qkv": tuple(f"{block}.attention.self.{name}" for name in ("query", "key", "value")),
        "{}.out": f"{block}.attention.output.dense",
        "{}.middle_norm": f"{block}.attention.output.LayerNorm",
        "{}.up": f"{block}.intermediate.dense",
        "{}.down": f"{block}.output.dense",
        "{}.end_norm": f"{block}.output.LayerNorm",
    }


_LLAMA = Family(
    "model",
    {
        "tokens": "embed_tokens",
        "{}.start_norm": "layers.{}.input_layernorm",
        "{}.qkv": tuple(f"layers.{{}}.self_attn.{name}_proj" for name in "qkv"),
        "{}.out": "layers.{}.self_attn.o_proj",
        "{}.middle_norm": "layers.{}.post_attention_layernorm",
        "{}.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "{}.down": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
    },
    {"vocabulary": "lm_head", "classifier": "score"},
)

FAMILIES = {
    "gpt2": Family(
        "transformer",
        {
            "tokens": "wte",
            "positions": "wpe",
            "{}.start_norm": "h.{}.ln_1",
            "{}.qkv": "h.{}.attn.c_attn",
            "{}.out": "h.{}.attn.c_proj",
            "{}.middle_norm": "h.{}.ln_2",
            "{}.up": "h.{}.mlp.c_fc",
            "{}.down": "h.{}.mlp.c_proj",
            "final_norm": "ln_f",
        },
        {"vocabulary": "lm_head", "classifier": "score"},
        transposed=True,
    ),
    "gpt_neox": Family(
        "gpt_neox",
        {
            "tokens": "embed_in",
            "{}.start_norm": "layers.{}.input_layernorm",
            "{}.qkv": "layers.{}.attention.query_key_value",
            "{}.out": "layers.{}.attention.dense",
            "{}.middle_norm": "layers.{}.post_attention_layernorm",
            "{}.up": "layers.{}.mlp.dense_h_to_4h",
            "{}.down": "layers.{}.mlp.dense_4h_to_h",
            "final_norm": "final_layer_norm",
        },
        {"vocabulary": "embed_out", "classifier": "score"},
        interleaved=True,
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": Family(
        "model",
        _LLAMA.body | {"{}.q_norm": "layers.{}.self_attn.q_norm", "{}.k_norm": "layers.{}.self_attn.k_norm"},
        _LLAMA.heads,
    ),
    "bert": Family(
        "bert",
        _bert_body("encoder.layer.{}"),
        {
            "pooler": "bert.pooler.dense",
            "classifier": "classifier",
            "span": "qa_outputs",
            "mask_dense": "cls.predictions.transform.dense",
            "mask_norm": "cls.predictions.transform.LayerNorm",
            "vocabulary": "cls.predictions.decoder",
        },
        vocabulary_bias="cls.predictions.bias",
    ),
    "roberta": Family(
        "roberta",
        _bert_body("encoder.layer.{}"),
        {
            "pooler": "classifier.dense",
            "classifier": "classifier.out_proj",
            "span": "qa_outputs",
            "mask_dense": "lm_head.dense",
            "mask_norm": "lm_head.layer_norm",
            "vocabulary": "lm_head.decoder",
        },
        vocabulary_bias="lm_head.bias",
    ),
    "distilbert": Family(
        "distilbert",
        {
            "tokens": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "entry_norm": "embeddings.LayerNorm",
            "{}.qkv": tuple(f"transformer.layer.{{}}.attention.{name}_lin" for name in "qkv"),
            "{}.out": "transformer.layer.{}.attention.out_lin",
            "{}.middle_norm": "transformer.layer.{}.sa_layer_norm",
            "{}.up": "transformer.layer.{}.ffn.lin1",
            "{}.down": "transformer.layer.{}.ffn.lin2",
            "{}.end_norm": "transformer.layer.{}.output_layer_norm",
        },
        {
            "pooler": "pre_classifier",
            "classifier": "classifier",
            "span": "qa_outputs",
            "mask_dense": "vocab_transform",
            "mask_norm": "vocab_layer_norm",
            "vocabulary": "vocab_projector",
        },
    ),
}
