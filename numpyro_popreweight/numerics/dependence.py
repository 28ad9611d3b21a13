"""How far a table's rows are from independent: the autocorrelation of a chain, and rows that repeat."""

import numpy as np
from scipy.special import chdtri

_FEWEST_BATCHES, _SHORTEST_BATCH = 8, 4
_CHANCE = 1e-5  # That independent rows seem dependent, for each column and length of batch.


def redundancy(columns: np.ndarray, weights: np.ndarray, others: list[np.ndarray]) -> float:
    """How many rows are worth one independent row. ``columns`` is by number and row.

    It is 1 unless the dependence is clear. ``others`` are the table's other columns, which may show that it is sorted.
    """
    live = weights > 0
    columns = columns[:, live]
    varying = columns[np.ptp(columns, axis=1) > 0]
    if not len(varying):
        return 1.0
    return max(autocorrelation_time(varying, others), _repetition(varying, weights[live]))


def autocorrelation_time(columns: np.ndarray, others: list[np.ndarray]) -> float:
    """The longest of any column, by the means of ever longer batches (Flyvbjerg & Petersen 1989)."""
    size, longest = columns.shape[1], 1.0
    scores = (columns - columns.mean(1, keepdims=True)) / columns.std(1, keepdims=True)
    count = _FEWEST_BATCHES
    while (length := size // count) >= _SHORTEST_BATCH:
        time = length * _batch_means(scores, count).var(1, ddof=1).max()
        if time > max(1.5, chdtri(count - 1, _CHANCE / len(columns)) / (count - 1)):
            longest = max(longest, time)
        count *= 2
    return 1.0 if longest == 1 or _is_sorted(scores, others) else float(longest)


def _is_sorted(scores: np.ndarray, others: list[np.ndarray]) -> bool:
    """Whether the order is a grid's or, as from nested sampling, the likelihood's. It then says nothing."""
    for column in (*scores, *others):
        steps = np.sign(np.diff(column.astype(float)))
        if abs(steps.sum()) > 0.9 * abs(steps).sum() > 20:
            return True
    spread = _batch_means((scores**2).sum(0), _FEWEST_BATCHES)
    steps = np.sign(spread[:, None] - spread)[np.tril_indices(_FEWEST_BATCHES, -1)]
    return bool(abs(steps.mean()) > 0.85)


def _batch_means(values: np.ndarray, count: int) -> np.ndarray:
    length = values.shape[-1] // count
    return values[..., : count * length].reshape(*values.shape[:-1], count, length).mean(-1)


def _repetition(columns: np.ndarray, weights: np.ndarray) -> float:
    """The same factor from rows that are copies of each other, in any order."""
    if np.diff(np.sort(columns[0])).all() or all(map(_is_discrete_or_rounded, columns)):
        return 1.0
    # Equal rows of whole numbers are a point mass, not copies.
    fractional = (columns % 1).any(0)
    key = np.cos(np.arange(len(columns))) @ (columns[:, fractional] / columns.std(1, keepdims=True))
    merged = np.bincount(np.unique(key, return_inverse=True)[1], weights[fractional])
    return 1 + round(float((merged @ merged - weights[fractional] @ weights[fractional]) / (weights @ weights)), 9)


def _is_discrete_or_rounded(column: np.ndarray) -> bool:
    """Whether the values lie on a lattice, so that independent ones are often equal."""
    gaps = np.diff(np.unique(column))
    commonest = np.unique(np.log(gaps).round(3), return_counts=True)[1].max()
    return not (column % 1).any() or commonest >= max(2, len(gaps) / 5)
