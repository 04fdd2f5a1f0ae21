"""Checkpoints made for a benchmark, so that every contender loads the same weights."""

from __future__ import annotations

from pathlib import Path

import torch

from kshot.engine.training.transformer import Pretrained

LABELS = ("first", "second", "third")
TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 512}


def save_classifier(encoder: str, folder: Path) -> Path:
    """A pretrained encoder under a seeded random head."""
    folder.mkdir()
    Pretrained(encoder, LABELS, "cpu").save(folder)
    return folder


def save_random(family: str, folder: Path, tiny: bool) -> Path:
    """GPT-2 or a BERT-base classifier, with random weights and a tokeniser whose words are the ids' numbers."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **(TINY if tiny else {}))
    words = {str(i) if i else "<end>": i for i in range(config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    config.id2label = dict(enumerate(LABELS))
    kind = transformers.AutoModelForCausalLM if family == "gpt2" else transformers.AutoModelForSequenceClassification
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(folder)
    return folder
