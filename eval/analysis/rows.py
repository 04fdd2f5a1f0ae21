"""Arrays from a cell's rows, whose optional columns may be absent or null."""

import numpy as np
import pandas as pd

LABELLED = ("classification", "choice")  # the kinds whose rows have a log-probability for each label


def label_logprobs(rows: pd.DataFrame) -> np.ndarray | None:
    """[row, label], with -inf past a row's last choice; None for predictions that came without probabilities."""
    if "logprobs" not in rows or rows["logprobs"].isna().any():
        return None
    lists = rows["logprobs"].to_numpy()
    lengths = np.fromiter(map(len, lists), int, len(lists))
    padded = np.full((len(lists), lengths.max()), -np.inf)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(lists)
    return padded


def confidences(rows: pd.DataFrame) -> np.ndarray | None:
    """The probability given to each prediction; None for predictions that came without one."""
    if "confidence" not in rows or rows["confidence"].isna().any():
        return None
    return rows["confidence"].to_numpy(float).clip(0, 1)


def answerable(rows: pd.DataFrame) -> np.ndarray:
    """Which questions have a gold answer."""
    return np.fromiter(map(len, rows["answers"].to_numpy()), int, len(rows)) > 0


def group_codes(rows: pd.DataFrame) -> np.ndarray:
    """Each row's passage or premise as a number from 0, whatever the rows' order. A row without one is its own."""
    groups = rows["group"].where(rows["group"].notna(), rows["id"])
    return pd.factorize(groups.astype(str), sort=True)[0]


def aligned(rows: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """The rows of these examples, in this order."""
    return rows if rows["id"].equals(ids) else rows.set_index("id").loc[ids].reset_index()
