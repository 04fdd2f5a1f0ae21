"""A pretrained stack with a head for labels or spans, as a model to train."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kshot.atomic import replacing
from kshot.engine.checkpoint import checkpoint_tensors, load_parameters
from kshot.engine.config import Config
from kshot.engine.files import locate
from kshot.engine.framing import Framer
from kshot.engine.heads import Head, head_layers, label_logits, span_logits, stack_config, summary_places
from kshot.engine.packing import Extents, Item, lengths_of, pack, rows_at
from kshot.engine.stack import Batch, Stack
from kshot.engine.training.attention import Attention, find_flash
from kshot.engine.training.dropout import Dropout
from kshot.engine.training.learner import WEIGHTS, Learner, judge, save_tensors, targets_of
from kshot.engine.training.ops import Arithmetic, Rates, TrainingOps
from kshot.errors import KshotError
from kshot.kernels.backends import choose_device
from kshot.kernels.twins import TorchOps

INITIAL_DEVIATION = 0.02


class Inputs(NamedTuple):
    """Items on the device."""

    batch: Batch
    extents: Extents
    targets: Tensor

    def tensors(self) -> list[Tensor]:
        batch, extents = self.batch, self.extents
        every = batch.tokens, batch.positions, batch.types, batch.rows, extents.bounds, extents.places, self.targets
        return [tensor for tensor in every if tensor is not None]


class Transformer(Learner):
    """Trains copies of `parameters`, which must include the head's.

    For a decoder, `lm_weight` adds that multiple of each sequence's mean language-model loss.
    """

    def __init__(
        self, config: Config, parameters: dict[str, Tensor], head: Head, rates: Rates, lm_weight: float = 0.0
    ) -> None:
        super().__init__()
        copies = {
            tensor: nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))
            for tensor in dict.fromkeys(parameters.values())  # a tied vocabulary stays tied
        }
        self.weights = nn.ParameterList(copies.values())
        self.stack = Stack(config, {name: copies[tensor] for name, tensor in parameters.items()})
        self.head, self.rates, self.lm_weight = head, rates, lm_weight
        self.flash = find_flash(self.stack.device, config.head_dim)

    def forward(self, items: Sequence[Item], arithmetic: Arithmetic, dropout: Dropout | None) -> tuple[Tensor, Tensor]:
        return self.losses(self.inputs(items), arithmetic, dropout)

    def inputs(self, items: Sequence[Item], longest: int | None = None) -> Inputs:
        causal, lengths = self.stack.config.causal, lengths_of(items)
        rows = None if self.head == "span" or self.lm_weight else rows_at(lengths, summary_places(lengths, causal))
        batch = pack(items, causal, TorchOps(self.device), rows)
        return Inputs(batch, Extents.of(lengths, self.device, longest), targets_of(items, self.device))

    def losses(self, inputs: Inputs, arithmetic: Arithmetic, dropout: Dropout | None) -> tuple[Tensor, Tensor]:
        """As `forward`. With flash attention, only the inputs' tensors and sizes decide what it computes."""
        config, (batch, extents, targets) = self.stack.config, inputs
        rates, lm_weight = (self.rates, self.lm_weight) if dropout else (Rates(), 0.0)
        dropout = dropout or Dropout()
        attention = Attention(extents, config.causal, dropout, rates.attention, self.flash)
        ops = TrainingOps(arithmetic, attention, dropout, rates.hidden)
        hidden = self.stack.forward(ops, batch, [None] * config.layers)
        drop = partial(dropout, rate=rates.head)
        if self.head == "span":
            return judge(span_logits(self.stack, drop(hidden), extents), targets)
        summaries = hidden.index_select(0, extents.bounds[1:] - 1) if self.lm_weight else hidden
        losses, correct = judge(label_logits(self.stack, summaries, drop)[..., None], targets)
        return losses + lm_weight * self._language_losses(ops, inputs, hidden) if lm_weight else losses, correct

    def _language_losses(self, ops: TrainingOps, inputs: Inputs, hidden: Tensor) -> Tensor:
        batch, extents, _ = inputs
        following = batch.tokens.roll(-1).long().masked_fill(batch.positions.roll(-1) == 0, -1)
        logits = ops.linear(hidden, self.stack.linear("vocabulary"))
        losses = F.cross_entropy(logits.float(), following, ignore_index=-1, reduction="none")
        return extents.unpacked(losses, 0.0).sum(1) / (extents.bounds.diff() - 1).clamp(min=1)


class Pretrained(Transformer):
    """A checkpoint from a folder or the Hub. With `labels` it learns to classify, and without them to find spans.

    It keeps the checkpoint's own head if that has the same labels in the same order. Otherwise `seed` draws one.
    """

    def __init__(
        self,
        name: str | Path,
        labels: Sequence[str] = (),
        device: str | torch.device = "auto",
        layers: int | None = None,
        seed: int = 0,
        lm_weight: float = 0.0,
    ) -> None:
        files = locate(name)
        source = files.transformers_config()
        config = stack_config(source, layers)
        head: Head = "classifier" if labels else "span"
        if lm_weight and not config.causal:
            raise KshotError(f"{name} is an encoder, which has no language-model loss: leave out the LM weight")
        wanted = head_layers(config, head) + (("vocabulary",) if lm_weight else ())
        known = [str(source.id2label[i]).casefold() for i in sorted(source.id2label)]
        kept = [layer for layer in wanted if layer != "classifier" or known == [label.casefold() for label in labels]]
        parameters = load_parameters(files, config, kept, choose_device(device))
        if lm_weight and "vocabulary.weight" not in parameters:
            raise KshotError(f"{name} has no language-model head: leave out the LM weight")
        parameters |= new_head(config, parameters, head, len(labels), seed)
        super().__init__(config, parameters, head, read_rates(source, head), lm_weight)
        self.framer = Framer(files.tokenizer(), config.context)
        self._source, self._labels = source, list(labels)

    def save(self, folder: Path) -> None:
        """As `save_pretrained` would, for `AutoModelForSequenceClassification` or `AutoModelForQuestionAnswering`."""
        with replacing(folder / "config.json") as config, tempfile.TemporaryDirectory(dir=folder) as staging:
            self._saved_config().to_json_file(config)
            self.framer.tokenizer.save_pretrained(staging)
            for path in Path(staging).iterdir():
                path.replace(folder / path.name)
        parameters = {name: x for name, x in self.stack.parameters.items() if not name.startswith("vocabulary.")}
        save_tensors(checkpoint_tensors(self.stack.config, parameters), folder / WEIGHTS)

    def _saved_config(self) -> Any:
        saved, layers = copy.deepcopy(self._source), self.stack.config.layers
        saved.num_hidden_layers, saved.dtype, saved.problem_type = layers, torch.float32, None
        if getattr(saved, "layer_types", None):
            saved.layer_types = saved.layer_types[:layers]
        work = "ForSequenceClassification" if self._labels else "ForQuestionAnswering"
        saved.architectures = [type(saved).__name__.removesuffix("Config") + work]
        labels = self._labels or ["LABEL_0", "LABEL_1"]  # a span head has two outputs
        saved.id2label, saved.label2id = dict(enumerate(labels)), {label: i for i, label in enumerate(labels)}
        if getattr(saved, "pad_token_id", None) is None:  # transformers needs one to batch a decoder's rows
            tokenizer = self.framer.tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            saved.pad_token_id = tokenizer.pad_token_id
        return saved


def new_head(config: Config, parameters: dict[str, Tensor], head: Head, labels: int, seed: int) -> dict[str, Tensor]:
    """Random parameters for those of the head's layers that `parameters` lacks."""
    generator = torch.Generator().manual_seed(seed)
    outputs = {"pooler": config.width, "classifier": labels, "span": 2}
    drawn = {}
    for name in head_layers(config, head):
        if f"{name}.weight" not in parameters:
            drawn[f"{name}.weight"] = INITIAL_DEVIATION * torch.randn(outputs[name], config.width, generator=generator)
            if not config.causal:
                drawn[f"{name}.bias"] = torch.zeros(outputs[name])
    return {name: tensor.to(parameters["tokens.weight"].device) for name, tensor in drawn.items()}


def read_rates(source: Any, head: Head) -> Rates:
    """A transformers config's dropout."""

    def rate(*names: str) -> float:
        return next((value for name in names if (value := getattr(source, name, None)) is not None), 0.0)

    return Rates(
        rate("hidden_dropout_prob", "dropout", "resid_pdrop", "hidden_dropout"),
        rate("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop"),
        rate("qa_dropout")
        if head == "span"
        else rate("classifier_dropout", "seq_classif_dropout", "hidden_dropout_prob"),
    )
