"""Translates between transformers' checkpoints and the stack's parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from kshot.engine.config import Config
from kshot.engine.families import FAMILIES
from kshot.engine.files import ModelFiles
from kshot.errors import KshotError


def load_parameters(
    files: ModelFiles, config: Config, heads: Collection[str], device: torch.device
) -> dict[str, Tensor]:
    """The body's fp32 parameters, and those of the named head layers that the checkpoint has.

    A tied `vocabulary.weight` is the same tensor as `tokens.weight`.
    """
    family = FAMILIES[config.family]
    stored = {_usual_name(name, family.base): tensor for name, tensor in files.tensors().items()}
    tied = files.config.get("tie_word_embeddings", config.family in ("gpt2", "bert", "distilbert", "roberta"))
    parameters: dict[str, Tensor] = {}
    for name, sources in _tensor_names(config, heads):
        found = [stored.pop(_usual_name(source, family.base), None) for source in sources]
        parts = [part for part in found if part is not None]
        if name == "vocabulary.weight" and tied and not parts:
            parameters[name] = parameters["tokens.weight"]
        elif len(parts) == len(sources):
            tensor = on_device(torch.cat(parts) if len(parts) > 1 else parts[0], device, files.name)
            parameters[name] = _reordered(name, tensor, config, loading=True)
        elif name.endswith(".weight") and name.removesuffix(".weight") not in family.heads:
            raise KshotError(f"{files.name} lacks the tensor {sources[0]}: its weights do not match its config.json")
    if (width := parameters["tokens.weight"].shape[1]) != config.width:
        raise KshotError(f"{files.name} has weights {width} wide, but its config.json says {config.width}: mend that")
    return parameters


def on_device(weights: Any, device: torch.device, model: str) -> Any:
    """A tensor or a module, there and in fp32."""
    try:
        return weights.to(device, torch.float32)
    except torch.OutOfMemoryError as error:
        raise KshotError(f"{model} does not fit in {device}'s memory: choose a smaller model, or the cpu") from error


def checkpoint_tensors(config: Config, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU copies of the parameters under transformers' names, with a tied vocabulary left out."""
    tensors = {}
    for name, sources in _tensor_names(config, FAMILIES[config.family].heads):
        if name not in parameters or (name == "vocabulary.weight" and parameters[name] is parameters["tokens.weight"]):
            continue
        tensor = _reordered(name, parameters[name].detach().cpu(), config, loading=False)
        qkv = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
        parts = tensor.split(qkv) if len(sources) == len(qkv) else tensor.chunk(len(sources))
        for source, part in zip(sources, parts, strict=True):
            tensors[source] = part.clone(memory_format=torch.contiguous_format)
    return tensors


def _tensor_names(config: Config, heads: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Each parameter that the model may have, with the checkpoint's tensors that make it up."""
    family = FAMILIES[config.family]
    layers = {
        name.format(i): [f"{family.base}.{s.format(i)}" for s in ([source] if isinstance(source, str) else source)]
        for name, source in family.body.items()
        for i in range(config.layers if "{}" in name else 1)
    }
    layers |= {name: [source] for name, source in family.heads.items() if name in heads}
    for name, sources in layers.items():
        yield f"{name}.weight", [f"{source}.weight" for source in sources]
        if name == "vocabulary" and family.vocabulary_bias:
            yield f"{name}.bias", [family.vocabulary_bias]
        else:
            yield f"{name}.bias", [f"{source}.bias" for source in sources]


def _usual_name(name: str, base: str) -> str:
    """One spelling for checkpoints saved with and without a head, and for the original BERT's norms."""
    name = name.removeprefix(f"{base}.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _reordered(name: str, tensor: Tensor, config: Config, loading: bool) -> Tensor:
    family = FAMILIES[config.family]
    if family.transposed and name[0].isdigit() and tensor.dim() == 2:
        return tensor.T
    if family.interleaved and ".qkv." in name:
        axes = (config.heads, 3) if loading else (3, config.heads)
        return tensor.unflatten(0, (*axes, config.head_dim)).transpose(0, 1).flatten(0, 2)
    return tensor
