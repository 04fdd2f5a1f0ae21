"""Numbers as the report writes them. What was not measured is a dash."""

import math

from kshot.eval.analysis.systems import Dataset, Estimate

MISSING = "–"
METRIC_NAMES = {"f1": "F1", "word_perplexity": "perplexity per word"}


def number(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}".replace("-", "−")


def percent(value: float | None) -> str:
    return number(None if value is None else 100 * value, 1)


def rough(value: float | None) -> str:
    """Three significant digits, or a whole number, with no exponent."""
    if not value:
        return number(value, 0)
    return number(value, max(0, 2 - math.floor(math.log10(abs(value)))))


def count(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def p_value(p: float | None) -> str:
    return "< 0.001" if p is not None and p < 0.001 else number(p)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    size, unit = next((pair for pair in ((3600, "h"), (60, "min"), (1, "s")) if seconds >= pair[0]), (1e-3, "ms"))
    return f"{rough(seconds / size)} {unit}"


def metric_name(dataset: Dataset) -> str:
    return METRIC_NAMES.get(dataset.metric, dataset.metric)


def scale(dataset: Dataset) -> int:
    """Scores are shown in percent, and perplexities as they are."""
    return 1 if dataset.kind == "perplexity" else 100


def spread(estimate: Estimate | None, factor: int = 100, digits: int = 1) -> str:
    """The mean, ± the standard deviation over seeds if there are several."""
    if estimate is None:
        return MISSING
    mean = number(estimate.mean * factor, digits)
    return mean if estimate.sd is None else f"{mean} ± {number(estimate.sd * factor, digits)}"


def clipped(text: str, most: int) -> str:
    """Cut from the middle, since names and questions often differ only at their end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"
