import functools
import json
import shutil
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from kshot.bench.harness_tasks import evaluated, local_task
from kshot.errors import KshotError
from kshot.eval import harness
from kshot.eval.harness import KshotLM

SENTENCES = [
    "a warm and funny film ",
    "the plot is dull ",
    "it is bad , and the acting is bad ",
    "the best of the year ",
]
REVIEWS = [{"sentence": sentence * (1 + i % 3), "label": i % 2} for i, sentence in enumerate(SENTENCES * 2)]
CAUSES = [
    {"premise": "The film was dull.", "question": kind, "choice1": "We left.", "choice2": "It won a prize.", "label": i}
    for i, kind in enumerate(["effect", "cause"])
]
QUESTIONS = [{"question": f"who wrote {sentence}", "answer": ["no"]} for sentence in SENTENCES]
PAGES = [{"page": " = Film = \n" + " @-@ ".join(SENTENCES * count)} for count in (1, 5)]
TASKS = {
    "sst2": ("glue/sst2/default.yaml", {"train": REVIEWS, "validation": REVIEWS}, {"num_fewshot": 2}),
    "copa": ("super_glue/copa/default.yaml", {"train": CAUSES, "validation": CAUSES}, {}),
    "lambada": ("lambada/lambada_openai.yaml", {"test": [{"text": text.strip()} for text in SENTENCES]}, {}),
    "wikitext": ("wikitext/wikitext.yaml", dict.fromkeys(["train", "validation", "test"], PAGES), {}),
    "nq_open": (
        "nq_open/nq_open.yaml",
        {"train": QUESTIONS, "validation": QUESTIONS},
        {"num_fewshot": 2, "generation_kwargs": {"until": ["\n", ".", "e"], "max_gen_toks": 8}},
    ),
}
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def both(model, precision="fp32", **options):
    return KshotLM(model, "cpu", precision, **options), HFLM(model, device="cpu", dtype="float32", **options)


def requests(kind, arguments):
    return [Instance(kind, {}, each, 0) for each in arguments]


def assert_same_results(models, task, tolerance=1e-3, **options):
    (ours, our_samples), (theirs, their_samples) = (evaluated(model, task, **options) for model in models)
    metrics = [name for name, value in theirs.items() if isinstance(value, float)]
    assert metrics
    assert [ours[name] for name in metrics] == pytest.approx([theirs[name] for name in metrics], rel=tolerance)
    for mine, other in zip(our_samples, their_samples, strict=True):
        assert mine["arguments"] == other["arguments"]
        if task.config.output_type == "generate_until":
            assert mine["resps"] == other["resps"]
        else:
            np.testing.assert_allclose(np.array(mine["resps"], float), other["resps"], rtol=1e-6, atol=tolerance)


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    """Its tokeniser adds a start token, and its chat template writes one."""
    folder = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("chat") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start} $A", special_tokens=[(start, 0)])
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("max_length", [None, 24], ids=["whole", "truncated"])
@pytest.mark.parametrize("name", TASKS)
def test_tasks_give_the_hf_models_results(tiny_model, name, max_length):
    definition, splits, changes = TASKS[name]
    assert_same_results(both(tiny_model(), max_length=max_length), local_task(definition, splits, **changes))


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["sst2", "nq_open"])
def test_start_tokens_and_chat_templates(chat_model, name, chat):
    definition, splits, changes = TASKS[name]
    task = local_task(definition, splits, **changes)
    assert_same_results(both(chat_model), task, apply_chat_template=chat, fewshot_as_multiturn=chat)


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_ids_are_the_hf_models(chat_model, add_bos_token):
    ours, theirs = both(chat_model, add_bos_token=add_bos_token)
    shared = "Review: a warm <|endoftext|> and funny film, and the best of the year.\n\nReview: "
    pairs = [("", "yes"), ("", "<|endoftext|>yes"), ("Answer: ", "yes"), ("<|endoftext|>Answer:", " no")]
    pairs += [(shared + text, "\n\nyes") for text in SENTENCES]
    for text in ("", *map("".join, pairs)):
        assert ours.tok_encode(text) == theirs.tok_encode(text)
    asked = requests("loglikelihood", pairs)
    np.testing.assert_allclose(ours.loglikelihood(asked), theirs.loglikelihood(asked), atol=1e-3)


def test_a_shared_prefix_is_tokenised_once(tiny_model, monkeypatch):
    model, seen = both(tiny_model())[0], []
    encode = harness.MarkedTokens.encode
    monkeypatch.setattr(harness.MarkedTokens, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    prefix = "<|endoftext|>" + "".join(SENTENCES) * 8
    model.loglikelihood(requests("loglikelihood", [(prefix + s, c) for s in SENTENCES for c in (" yes", " no")]))
    assert len(prefix) < sum(map(len, seen)) < 2 * len(prefix)


def test_a_token_that_spans_the_join_is_the_continuation(tiny_model):
    model, pairs = both(tiny_model())[0], [("Ans", "wer"), (" ", "yes")]
    found = [logprob for logprob, _ in model.loglikelihood(requests("loglikelihood", pairs))]
    np.testing.assert_allclose(found, model.engine.loglikelihood(pairs).logprobs, atol=1e-4)


def test_sampling_follows_the_harness_seed(tiny_model):
    model = both(tiny_model())[0]
    asked = requests("generate_until", [("Review:", {"temperature": 1.0, "max_gen_toks": 6})] * 2)
    with torch.random.fork_rng():
        first, again, other = (torch.manual_seed(seed) and model.generate_until(asked) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"typical_p": 0.5}, {"max_gen_toks": 1024}])
def test_generation_settings_are_never_dropped(tiny_model, settings):
    with pytest.raises(KshotError, match=next(iter(settings))):
        both(tiny_model())[0].generate_until(requests("generate_until", [("Review:", settings)]))


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"max_length": 5000}, {"think_end_token": 3}])
def test_bad_options_are_refused(tiny_model, options):
    with pytest.raises(KshotError, match=next(iter(options))):
        KshotLM(tiny_model(), **options)


def test_the_entry_point_names_the_registered_model():
    section = (Path(__file__).parents[2] / "pyproject.toml").read_text().split('entry-points."lm_eval.models"]\n')[1]
    name, _, target = section.splitlines()[0].partition(" = ")
    assert EntryPoint(name, json.loads(target), "lm_eval.models").load() is get_model(name) is KshotLM
    assert get_model("hf") is HFLM


def test_command_line(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "rows.json").write_text(json.dumps(REVIEWS))
    task = {"task": "reviews", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "{{sentence}}", "doc_to_target": "label", "doc_to_choice": ["bad", "good"]}
    task["dataset_kwargs"] = {"data_files": str(tmp_path / "rows.json"), "cache_dir": str(tmp_path / "cache")}
    (tmp_path / "reviews.yaml").write_text(json.dumps(task))
    arguments = ["--model", "kshot", "--model_args", f"pretrained={tiny_model()}", "--batch_size", "auto"]
    arguments += ["--tasks", str(tmp_path / "reviews.yaml"), "--output_path", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["kshot-lm-eval", *arguments])
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # takes seconds
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", without_builtin_tasks())
    harness.main()
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    assert 0 <= results["results"]["reviews"]["acc,none"] <= 1
    assert results["config"]["kshot"]["tokens_computed"] > 0


def without_builtin_tasks():
    """Indexing the harness's thousands of task files takes longer than all of these tests."""
    from lm_eval.tasks import TaskManager

    return functools.partialmethod(TaskManager.__init__, include_defaults=False)


def test_real_gpt2_under_the_default_precision(data_dir):
    models = both.__wrapped__("openai-community/gpt2", "auto")
    lines = (data_dir / "sst2" / "dev.tsv").read_text().splitlines()[1:9]
    rows = [{"sentence": line[:-2], "label": int(line[-1])} for line in lines]
    assert_same_results(models, local_task(TASKS["sst2"][0], {"train": rows, "validation": rows}), 0.01)
    with (data_dir / "lambada" / "lambada_test.jsonl").open() as file:
        passages = [json.loads(next(file)) for _ in range(3)]
    assert_same_results(models, local_task(TASKS["lambada"][0], {"test": passages}), 0.01)
