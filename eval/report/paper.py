"""The figures that the paper reports, to set beside ours. They are not targets."""

from kshot.eval.analysis.systems import SWEEPS, Dataset, System, base_name

CITATION = (
    'Kossayakova et al., "Large language models for pattern recognition in text data", IAES IJ-AI 14(6), 2025, '
    "doi 10.11591/ijai.v14.i6.pp5311-5332"
)
KINDS = ("classification", "question")
VARIATIONS = (*SWEEPS, "answering", "sampling", "chat")  # settings that make another method than the paper's
SEEDS = [42, 43, 44]
ENCODER, ZERO_SHOT, FEW_SHOT = ROWS = ("BERT-base, fine-tuned", "GPT-2, zero-shot", "GPT-2, few-shot")

# By task, split and metric: mean ± standard deviation in percent, in the order of ROWS.
REPORTED = {
    ("sst2", "validation", "accuracy"): ("93.3 ± 0.3", "75.5 ± 0.9", "83.1 ± 0.7"),
    ("mnli", "validation_matched", "accuracy"): ("85.0 ± 0.4", "54.1 ± 1.1", "65.2 ± 0.8"),
    ("mnli", "validation_mismatched", "accuracy"): ("84.3 ± 0.5", "53.4 ± 1.2", "64.0 ± 0.9"),
    ("squad_v2", "validation", "exact"): ("78.8 ± 0.4", "9.7 ± 1.0", "15.3 ± 0.9"),
    ("squad_v2", "validation", "f1"): ("81.3 ± 0.5", "19.5 ± 1.5", "29.8 ± 1.1"),
}


def reported(dataset: Dataset, metric: str) -> dict[str, str]:
    """The paper's figure for each of its rows; empty for data that it did not use."""
    figures = REPORTED.get((dataset.task, dataset.split, metric))
    return dict(zip(ROWS, figures, strict=True)) if figures and dataset.kind in KINDS else {}


def row_of(system: System) -> str | None:
    """The paper's row that a system repeats: its model, whole, with no correction and no choice of template."""
    model = base_name(system.lead["model"])
    if system.selection == "recommended" or any(key in system.lead["settings"] for key in VARIATIONS):
        return None
    if system.method == "finetune" and model in ("bert-base-uncased", "bert-base-cased"):
        return ENCODER
    if system.method == "prompt" and model == "gpt2":
        return FEW_SHOT if system.shots else ZERO_SHOT
    return None
