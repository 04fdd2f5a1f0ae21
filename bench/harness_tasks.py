"""lm-evaluation-harness's own task definitions, pointed at rows in memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.tasks._yaml_loader import load_yaml

SEED = 1234  # the harness's default for demonstrations


def local_task(definition: str, splits: dict[str, list[dict[str, Any]]], **changes: Any) -> Any:
    """`definition` is a file among the harness's tasks, such as glue/sst2/default.yaml."""
    data = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / definition)
    return ConfigurableTask(config=config | {"custom_dataset": lambda **_: data, "num_fewshot": 0} | changes)


def evaluated(model: Any, task: Any, **options: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The task's metrics and its logged samples, without the look at the environment that `simple_evaluate` adds."""
    task.set_fewshot_seed(SEED)
    name = task.config.task
    results = evaluate(model, {"tasks": {name: task}, "groups": {}, "group_map": {}}, bootstrap_iters=0, **options)
    return results["results"][name], results["samples"][name]
