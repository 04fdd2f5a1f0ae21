"""A plan in words, for the terminal."""

import textwrap
from collections.abc import Mapping, Sequence

from kshot.eval.analysis.systems import grouped
from kshot.eval.cells import Cell
from kshot.eval.methods.prompts import PromptBuilder
from kshot.eval.studies.plan import Plan, Step
from kshot.eval.tasks.task import Task

SHOWN_CHARACTERS = 1_500  # of a rendered prompt


def outline(plan: Plan, seconds: Mapping[Step, float]) -> str:
    """A line for each task, method and model. `seconds` estimates the steps that are still to run."""
    lines = [f"Plan of {plan.study.name or plan.steps[0].task.name}"]
    for task, steps in grouped(plan.steps, lambda step: step.task.name).items():
        for (method, model), group in grouped(steps, lambda step: (step.cell.method, step.cell.model)).items():
            cells = [cell for step in group for cell in step.cells]
            left = duration(sum(seconds.get(step, 0) for step in group)) if seconds.keys() & group else "nothing to run"
            name = method if model == method else f"{method} {model}"
            lines.append(f"  {task}, {name}: {_counted(len(cells), 'cell')} ({_axes(cells)}), {left}")
    lines += [f"Left out: {sentence}" for sentence in plan.study.left_out]
    total = f"Estimated time: {duration(sum(seconds.values()))}" if seconds else "Nothing is left to run"
    return "\n".join([*lines, total])


def rendered_templates(plan: Plan) -> str:
    """Each template of the plan on a task's first example, with the continuations that are scored."""
    prompted = [step for step in plan.steps if step.cell.template]
    by_template = grouped(prompted, lambda step: (step.task, step.cell.template)).values()
    fewest_shots = (min(steps, key=lambda step: step.cell.shots or float("inf")) for steps in by_template)
    return "\n\n".join(_rendered(step.task, step) for step in fewest_shots)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def _rendered(task: Task, step: Step) -> str:
    builder, example = PromptBuilder(task, step.cell), step.scored(step.cells[0]).examples[0]
    text = builder.prefix(builder.demonstrations([example])[0]) + builder.template.query(example)
    half = SHOWN_CHARACTERS // 2
    text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
    choices = builder.template.choices(example)
    scored = ", ".join(map(repr, choices[:6])) + (f" and {len(choices) - 6} more" if len(choices) > 6 else "")
    heading = f"{task.name}, template {step.cell.template}, k={step.cell.shots}"
    return "\n".join([heading, textwrap.indent(text, "  | ", lambda line: True), f"  scores {scored or 'the text'}"])


def _axes(cells: Sequence[Cell]) -> str:
    shots = sorted({cell.shots for cell in cells if cell.shots is not None})
    given = [cell.settings.given() for cell in cells]
    swept = [
        name
        for name in dict.fromkeys(name for one in given for name in one)
        if len({str(one.get(name)) for one in given}) > 1
    ]
    parts = [
        _counted(len({cell.split for cell in cells}), "split"),
        _counted(len({cell.template for cell in cells} - {None}), "template"),
        f"k={','.join(map(str, shots))}" if shots else "",
        _counted(len({cell.seed for cell in cells} - {None}), "seed"),
        f"varying {', '.join(swept)}" if swept else "",
    ]
    return "; ".join(filter(None, parts))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}" if count else ""
