"""Causal language models as the engine runs them: on the stack, or through transformers."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kshot.engine.checkpoint import load_parameters, on_device
from kshot.engine.config import ENCODERS, UnsupportedModel, kept_layers, read_config
from kshot.engine.files import ModelFiles, reading
from kshot.engine.picking import Picker, Row
from kshot.engine.probe import probe
from kshot.engine.runner import Budget, Runner, TokenScores, TreeRunner, fetch_targets, read_targets
from kshot.engine.stack import Stack
from kshot.engine.tokens import ID_BYTES, Request, unpack_ids
from kshot.errors import KshotError
from kshot.kernels.layers import Vocabulary
from kshot.kernels.plan import upload
from kshot.kernels.twins import TorchOps

PROBE_TOKENS = 12


class StackModel:
    def __init__(self, stack: Stack) -> None:
        self.stack, self.context, self.layers = stack, stack.config.context, stack.config.layers
        self.size = len(stack.parameters["vocabulary.weight"])
        self._vocabularies: dict[TorchOps, Vocabulary] = {}

    def runner(self, ops: TorchOps, budget: Budget) -> Runner:
        if ops not in self._vocabularies:
            parameters = self.stack.parameters
            weight, bias = parameters["vocabulary.weight"], parameters.get("vocabulary.bias")
            self._vocabularies[ops] = Vocabulary(weight, bias, self._centre(ops))
        return TreeRunner(self.stack, self._vocabularies[ops], ops, budget)

    def _centre(self, ops: TorchOps) -> Tensor:
        """A typical hidden state. It comes from fixed tokens, so that no score depends on earlier calls."""
        if not ops.rounds:
            return torch.zeros(self.stack.config.width, device=ops.device)
        return probe(self.stack, ops, (PROBE_TOKENS,)).mean(0)


class GivenLogits(TorchOps):
    """For a model that computes its own logits, which take the place of hidden states."""

    name = "transformers"

    def logits(self, hidden: Tensor, vocabulary: Vocabulary, start: int = 0, stop: int | None = None) -> Tensor:
        return hidden[:, start:stop].float()


def cache_name(model: Any) -> str:
    """What a transformers model calls its KV cache, in arguments and outputs. That depends on the release."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class TransformersModel:
    """The slow path, and its own `Runner`: one sequence at a time, in fp32."""

    def __init__(self, model: Any) -> None:
        self.model, self.ops = model, GivenLogits(model.device)
        config = model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or 2048
        self.layers, self.size = getattr(config, "num_hidden_layers", None), config.vocab_size
        self.vocabulary = Vocabulary(torch.empty(self.size, 0), None, torch.empty(0))
        self.computed = 0
        self._trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache_name = cache_name(model)

    def runner(self, ops: TorchOps, budget: Budget) -> Runner:
        return TransformersModel(self.model)

    def run(
        self, requests: Sequence[Request], rows: Sequence[Row], picker: Picker | None, report: Callable[[float], None]
    ) -> Callable[[], TokenScores]:
        parts, last = [], None
        for done, (context, continuation) in enumerate(requests, 1):
            ids, scored = context + continuation[:-ID_BYTES], len(continuation) // ID_BYTES
            if (ids, scored) != last:
                last = ids, scored
                logits, _ = self._forward(unpack_ids(ids).tolist(), scored)
            targets = upload([np.arange(scored), unpack_ids(continuation)], self.ops.device)
            parts.append(read_targets(self.ops.score(logits, self.vocabulary, *targets), *targets))
            report(done / (len(requests) + len(rows)))
        for done, row in enumerate(rows, len(requests) + 1):
            cache = None
            while picker and row.text is None:
                new = row.tokens[-1:] if cache is not None else unpack_ids(row.prompt).tolist() + row.tokens
                logits, cache = self._forward(new, 1, cache)
                picker.extend([row], self.ops, self.vocabulary, logits)
            report(done / (len(requests) + len(rows)))
        return fetch_targets(parts)

    def _forward(self, ids: list[int], read: int, cache: Any = None) -> tuple[Tensor, Any]:
        self.computed += len(ids)
        options = {"logits_to_keep": read} if self._trims else {}
        options |= {} if cache is None else {self._cache_name: cache}
        output = self.model(torch.tensor([ids], device=self.ops.device), use_cache=True, **options)
        return output.logits[0, -read:], output.get(self._cache_name)


def load_model(
    files: ModelFiles, device: torch.device, layers: int | None, trust_remote_code: bool
) -> StackModel | TransformersModel:
    source = files.transformers_config(trust_remote_code)
    wrong_kind = KshotError(f"{files.name} is not a causal language model: prompt one such as openai-community/gpt2")
    if source.is_encoder_decoder or (source.model_type in ENCODERS and not getattr(source, "is_decoder", False)):
        raise wrong_kind
    try:
        config = read_config(source, layers)
    except UnsupportedModel as reason:
        if not any(
            name.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
            for name in source.architectures or ["CausalLM"]
        ):
            raise wrong_kind from reason
        logging.getLogger(__name__).warning("%s, so %s runs through transformers: the slow path", reason, files.name)
        return TransformersModel(
            on_device(_through_transformers(files, source, layers, trust_remote_code), device, files.name)
        )
    parameters = load_parameters(files, config, ["vocabulary"], device)
    if "vocabulary.weight" not in parameters:
        raise wrong_kind
    return StackModel(Stack(config, parameters))


def _through_transformers(files: ModelFiles, source: Any, layers: int | None, trust_remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM

    if layers is not None:
        source.num_hidden_layers = kept_layers(source, layers)
    with reading(files.name, "weights"):
        model, loading = AutoModelForCausalLM.from_pretrained(
            files.folder,
            config=source,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if loading["missing_keys"]:
        raise KshotError(
            f"{files.name} lacks the tensor {min(loading['missing_keys'])}: it is not a whole causal model"
        )
    return model.eval()


def end_tokens(files: ModelFiles) -> list[int]:
    """The ids at which transformers' `generate` stops."""
    settings = files.config
    if (path := files.folder / "generation_config.json").is_file():
        with reading(files.name, path.name):
            settings = settings | json.loads(path.read_bytes())
    ends = settings.get("eos_token_id")
    return [ends] if isinstance(ends, int) else ends or []
