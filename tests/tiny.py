"""Tiny random checkpoints of each family, with tokenisers trained on a few lines: no download is needed."""

import json
import string

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

CORPUS = """Review: a warm and funny film, and the best of the year.
Sentiment: positive

Review: the plot is dull and the acting is bad.
Sentiment: negative

Question: Is the passage true, false or neither? Who wrote it, and what is it about?
Answer: yes
Answer: no
Answer: maybe good, great or terrible, or unanswerable

"""
ENCODERS = ("bert", "distilbert", "roberta")
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GROUPED = {"intermediate_size": 72, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 72},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": None},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 48},
    "bert": {"intermediate_size": 72, "max_position_embeddings": 512},
    "distilbert": {"hidden_dim": 72, "max_position_embeddings": 512},
    "roberta": {"intermediate_size": 72, "max_position_embeddings": 514},
}


def tiny_tokenizer(family):
    if family in ("bert", "distilbert"):
        letters = string.ascii_lowercase + string.digits
        words = "".join(c if c in letters else " " for c in CORPUS.lower()).split()
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
        pieces += [f"##{c}" for c in letters] + words
        return transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(dict.fromkeys(pieces))})
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if family == "roberta" else ["<|endoftext|>"]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([CORPUS], vocab_size=600, min_frequency=1, special_tokens=special, show_progress=False)
    model = json.loads(bpe.to_str())["model"]
    kind = transformers.RobertaTokenizer if family == "roberta" else transformers.GPT2Tokenizer
    return kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def save_tiny_model(folder, family, auto_class=None, **overrides):
    tokenizer = tiny_tokenizer(family)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    settings = SIZES | FAMILIES[family] | ids | {"vocab_size": len(tokenizer), "initializer_range": 0.1} | overrides
    auto_class = auto_class or ("AutoModelForMaskedLM" if family in ENCODERS else "AutoModelForCausalLM")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(family, **settings))
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
