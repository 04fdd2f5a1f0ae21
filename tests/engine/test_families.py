"""Each family against transformers, on tiny random models."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kshot.engine import Engine
from kshot.engine.checkpoint import checkpoint_tensors
from kshot.engine.config import DECODERS
from kshot.engine.files import locate
from kshot.engine.stack import Batch, Stack
from kshot.errors import KshotError
from kshot.kernels.plan import Ranges
from kshot.kernels.twins import TorchOps
from tests.engine.reference import Reference
from tests.tiny import CORPUS, save_tiny_model

PROMPTS, CHOICES = [CORPUS + "Review: dull", CORPUS + "Who", "a"], [" yes", " not so good"]
ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
ON_THE_STACK = [
    *((family, {}) for family in DECODERS),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "tie_word_embeddings": False}),
    ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 0.5}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE}}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ROPE}}),
    ("mistral", {"sliding_window": 1024}),
]
SLOW = [
    ("opt", {}),
    ("mistral", {"sliding_window": 8}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}),
]


def assert_equals_transformers(engine, alone):
    assert_allclose(engine.score(PROMPTS, CHOICES).logprobs, alone.scores(PROMPTS, CHOICES), atol=3e-3)
    assert [output.tokens for output in engine.generate(PROMPTS, 5)] == [alone.greedy(prompt, 5) for prompt in PROMPTS]


@pytest.mark.parametrize(("family", "config"), ON_THE_STACK + SLOW)
def test_family_equals_transformers(tmp_path, caplog, family, config):
    alone = Reference(save_tiny_model(tmp_path, family, **config))
    for precision in ("auto", "fp32"):
        assert_equals_transformers(Engine.load(tmp_path, "cpu", precision), alone)
    assert ("the slow path" in caplog.text) == ((family, config) in SLOW)
    assert "using fp32" not in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_first_layers(tiny_model, family):
    alone = Reference(tiny_model(family), num_hidden_layers=1)
    assert_equals_transformers(Engine.load(tiny_model(family), "cpu", layers=1), alone)
    with pytest.raises(KshotError, match="has 2"):
        Engine.load(tiny_model(family), layers=3)


def test_sharded_bf16_checkpoint(tmp_path, tiny_model):
    source = Reference(tiny_model("llama"))
    source.model.bfloat16().save_pretrained(tmp_path, max_shard_size="30KB")
    source.tokenizer.save_pretrained(tmp_path)
    assert len(locate(tmp_path).weights) > 2
    assert_equals_transformers(Engine.load(tmp_path, "cpu"), Reference(tmp_path))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
def test_gradients_through_the_block_equal_transformers(tiny_model, family):
    cpu, alone = torch.device("cpu"), Reference(tiny_model(family))
    loaded = Engine.load(tiny_model(family), "cpu", "fp32").model.stack
    parameters = {name: tensor.requires_grad_() for name, tensor in loaded.parameters.items()}
    sequences = [torch.arange(5, 75), torch.arange(90, 93)]
    places, ops = np.arange(73), TorchOps(cpu)
    plan = Ranges.packed(np.array([70, 3]), causal=True).plan(places, places, ops.tile, cpu)
    batch = Batch(torch.cat(sequences), torch.cat([torch.arange(70), torch.arange(3)]), plan)
    Stack(loaded.config, parameters).forward(ops, batch, [None, None]).sin().sum().backward()
    sum(alone.model.base_model(ids[None]).last_hidden_state.sin().sum() for ids in sequences).backward()
    gradients = {name: tensor.grad for name, tensor in parameters.items() if name != "vocabulary.weight"}
    expected = {name: tensor.grad for name, tensor in alone.model.named_parameters() if tensor.grad is not None}
    torch.testing.assert_close(checkpoint_tensors(loaded.config, gradients), expected, atol=1e-3, rtol=1e-4)


@pytest.fixture
def folder(tmp_path, tiny_model):
    return Path(shutil.copytree(tiny_model("gpt2"), tmp_path / "model"))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    with pytest.raises(KshotError, match=r"cannot read the .* save it again"):
        Engine.load(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", "no complete"), ("config.json", "no config"), ("tokenizer.json", "tokeniser")],
)
def test_a_missing_file_is_named(folder, name, message):
    (folder / name).unlink()
    with pytest.raises(KshotError, match=message):
        Engine.load(folder)


@pytest.mark.parametrize("changes", [{"n_layer": 3}, {"n_embd": 96}])
def test_weights_must_match_the_config(folder, changes):
    edit_config(folder, **changes)
    with pytest.raises(KshotError, match=r"config\.json"):
        Engine.load(folder)


def test_an_encoder_is_the_wrong_kind(tiny_model):
    with pytest.raises(KshotError, match="not a causal language model"):
        Engine.load(tiny_model("bert"))


def test_remote_code_does_not_run_unasked(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(KshotError, match="trust-remote-code"):
        Engine.load(folder)
    assert not (folder / "ran").exists()


def test_the_fingerprint_follows_the_files(folder):
    before = locate(folder).fingerprint()
    edit_config(folder, n_layer=1)
    assert locate(folder).fingerprint() != before


def test_an_unreachable_hub_matters_only_if_the_model_is_not_cached(monkeypatch):
    cached = locate("openai-community/gpt2")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert locate("openai-community/gpt2") == cached
    with pytest.raises(KshotError, match="check the name and the network"):
        locate("someone/something")


def test_a_huge_hub_timeout_is_one_that_sockets_can_wait_for(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    locate("openai-community/gpt2")
    assert 86_400 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000


@pytest.mark.parametrize(("device", "precision"), [("tpu", "auto"), ("cuda:99", "auto"), ("cpu", "int4")])
def test_unknown_devices_and_precisions(tiny_model, device, precision):
    with pytest.raises(KshotError, match=device if precision == "auto" else precision):
        Engine.load(tiny_model("gpt2"), device, precision)
