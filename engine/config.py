"""The settings by which model families differ, read from a transformers config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kshot.errors import KshotError
from kshot.kernels.layers import Activation

ENCODERS = ("bert", "distilbert", "roberta")
GATED = ("llama", "mistral", "qwen2", "qwen3")
DECODERS = ("gpt2", "gpt_neox", *GATED)
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Settings that change what a model computes, with the one value of each that the stack implements.
FIXED = {
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "position_embedding_type": "absolute",
    "quantization_config": None,
    "auto_map": None,
}
LARGEST_HEAD = 256


class UnsupportedModel(KshotError):
    """The stack does not implement this family or setting."""


@dataclass(frozen=True)
class Config:
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    activation: Activation
    eps: float
    scale: float  # of attention's logits
    causal: bool = True
    post_norm: bool = False
    rms: bool = False
    gated: bool = False
    parallel: bool = False  # attention and the MLP read the same stream
    position_offset: int = 0
    frequencies: tuple[float, ...] = ()  # of rotary positions
    rotary_scale: float = 1.0


def kept_layers(source: Any, layers: int | None) -> int:
    """How many layers a request for the first `layers` keeps."""
    if layers is not None and not 1 <= layers <= source.num_hidden_layers:
        raise KshotError(f"layers is {layers}, but this model has {source.num_hidden_layers}: choose from 1 to that")
    return layers or source.num_hidden_layers


def read_config(source: Any, layers: int | None = None) -> Config:
    """The stack's settings for a transformers config, or `UnsupportedModel`."""
    family = source.model_type
    if family not in (*ENCODERS, *DECODERS):
        raise UnsupportedModel(f"kshot's kernels do not implement the {family} family")
    encoder = family in ENCODERS
    for name, value in (FIXED | ({"is_decoder": False} if encoder else {})).items():
        if getattr(source, name, value) != value:
            raise UnsupportedModel(f"kshot's kernels do not implement this model's {name}")
    activation = _first(source, "hidden_act", "activation_function", "activation")
    heads = source.num_attention_heads
    head_dim = _first(source, "head_dim") or source.hidden_size // heads
    offset = source.pad_token_id + 1 if family == "roberta" else 0
    context = source.max_position_embeddings - offset
    if activation not in ACTIVATIONS:
        raise UnsupportedModel(f"kshot's kernels do not implement the activation {activation}")
    if head_dim > LARGEST_HEAD:
        raise UnsupportedModel(f"kshot's kernels do not implement heads wider than {LARGEST_HEAD}")
    if (_first(source, "sliding_window") or context) < context:
        raise UnsupportedModel("kshot's kernels do not implement sliding-window attention")
    frequencies, rotary_scale = _rotary(source, head_dim) if family in ("gpt_neox", *GATED) else ((), 1.0)
    return Config(
        family=family,
        layers=kept_layers(source, layers),
        width=source.hidden_size,
        heads=heads,
        kv_heads=source.num_key_value_heads if family in GATED else heads,
        head_dim=head_dim,
        context=context,
        activation=ACTIVATIONS[activation],
        eps=_first(source, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon") or 1e-12,  # DistilBERT's is fixed
        scale=head_dim**-0.5 if getattr(source, "scale_attn_weights", True) else 1.0,
        causal=not encoder,
        post_norm=encoder,
        rms=family in GATED,
        gated=family in GATED,
        parallel=family == "gpt_neox" and source.use_parallel_residual,
        position_offset=offset,
        frequencies=frequencies,
        rotary_scale=rotary_scale,
    )


def _first(source: Any, *names: str) -> Any:
    return next((getattr(source, name) for name in names if hasattr(source, name)), None)


def _rotary(source: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    """The frequencies of rotary positions, and the factor on their sines and cosines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = source.rope_parameters
    if rope["rope_type"] == "default":
        dims = int(head_dim * rope.get("partial_rotary_factor", 1.0)) if source.model_type == "gpt_neox" else head_dim
        frequencies, factor = 1.0 / rope["rope_theta"] ** (torch.arange(0, dims, 2).float() / dims), 1.0
    elif rope["rope_type"] in ("linear", "llama3", "yarn"):
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](source)
    else:  # the others depend on the sequence's length, so a prefix's keys could not be shared
        raise UnsupportedModel(f"kshot's kernels do not implement {rope['rope_type']} rotary scaling")
    return tuple(frequencies.tolist()), float(factor)
