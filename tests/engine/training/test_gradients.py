"""The packed model against transformers on the padded batch, through a checkpoint that kshot saved."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from kshot.engine.checkpoint import checkpoint_tensors
from kshot.engine.training.dropout import Dropout
from kshot.engine.training.ops import Arithmetic, Rates
from kshot.engine.training.recipe import Recipe
from kshot.engine.training.trainer import Trainer
from tests.engine.training.samples import labelled_items, padded
from tests.tiny import ENCODERS

FP32 = Arithmetic(torch.device("cpu"), "fp32")


def reference(ours, folder, auto_class="AutoModelForSequenceClassification"):
    ours.rates = Rates()
    ours.save(folder)
    model, report = getattr(transformers, auto_class).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == [type(model).__name__]
    return model.eval()


def assert_same(ours, items, theirs, their_loss):
    loss = ours(items, FP32, Dropout())[0].mean()
    torch.testing.assert_close(loss, their_loss)
    loss.backward()
    their_loss.backward()
    found = {name: x.grad for name, x in ours.stack.parameters.items() if not name.startswith("vocabulary")}
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    torch.testing.assert_close(checkpoint_tensors(ours.stack.config, found), expected)


def targets(items):
    return torch.tensor([item.target for item in items]).squeeze(1)


@pytest.mark.parametrize("family", [*ENCODERS, "gpt2", "gpt_neox", "llama", "qwen3"])
def test_classification(learner, family, tmp_path):
    ours = learner(family)
    theirs = reference(ours, tmp_path)
    items = labelled_items(9, longest=70)  # several groups of lengths
    if family == "bert":
        items = [replace(item, second=len(item.tokens) // 2) for item in items]
    assert_same(ours, items, theirs, theirs(**padded(items, theirs), labels=targets(items)).loss)


@pytest.mark.parametrize("family", ENCODERS)
def test_spans(learner, family, tmp_path):
    ours = learner(family, labels=())
    theirs = reference(ours, tmp_path, "AutoModelForQuestionAnswering")
    items = [replace(item, target=(i % 2, len(item.tokens) - 1)) for i, item in enumerate(labelled_items(6))]
    inputs = padded(items, theirs)
    # transformers lets padding into the softmax over positions, so its loss would depend on the rest of the batch.
    padding = inputs["attention_mask"][..., None] == 0
    theirs.qa_outputs.register_forward_hook(lambda module, args, logits: logits.masked_fill(padding, -torch.inf))
    starts, ends = targets(items).T
    assert_same(ours, items, theirs, theirs(**inputs, start_positions=starts, end_positions=ends).loss)


def test_language_model_loss(learner, tmp_path):
    ours = learner("gpt2", lm_weight=0.5)
    theirs = reference(ours, tmp_path)
    items = labelled_items(5)
    out = theirs(**padded(items, theirs), labels=targets(items), output_hidden_states=True)
    logits = out.hidden_states[-1] @ theirs.transformer.wte.weight.T
    language = [
        F.cross_entropy(row[: len(item.tokens) - 1], torch.as_tensor(item.tokens[1:]))
        for row, item in zip(logits, items, strict=True)
    ]
    assert_same(ours, items, theirs, out.loss + 0.5 * torch.stack(language).mean())


@pytest.mark.parametrize("family", ["distilbert", "qwen2"])
def test_first_layers(learner, family, tmp_path):
    ours = learner(family, layers=1)
    theirs = reference(ours, tmp_path)
    assert theirs.config.num_hidden_layers == 1
    items = labelled_items(3)
    assert_same(ours, items, theirs, theirs(**padded(items, theirs), labels=targets(items)).loss)


def test_steps_equal_adamw_with_clipping_and_spared_biases(learner, tmp_path):
    ours = learner("gpt2")
    theirs = reference(ours, tmp_path)
    recipe = Recipe(learning_rate=1e-3, weight_decay=1.0, clip=0.5, warmup=0.5, precision="fp32", token_budget=30)
    trainer = Trainer(ours, recipe, steps=4)
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if "bias" in name or "ln_" in name else 1.0}
        for name, parameter in theirs.named_parameters()
    ]
    optimiser = torch.optim.AdamW(groups, 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, [0.5, 1, 1, 0.5, 0].__getitem__)
    for step in range(4):
        items = labelled_items(8, seed=step)
        loss = theirs(**padded(items, theirs), labels=targets(items)).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        assert trainer.step(items) == pytest.approx(loss.item(), abs=1e-5)
    found, expected = checkpoint_tensors(ours.stack.config, ours.stack.parameters), theirs.state_dict()
    for name in found:
        if not name.endswith("c_attn.bias"):  # the keys' bias has no gradient, and Adam magnifies its rounding
            torch.testing.assert_close(found[name], expected[name])
