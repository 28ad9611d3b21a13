"""How far a table's rows are from independent: the autocorrelation of a chain, and rows that repeat."""

from functools import lru_cache

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri

_FEWEST_BATCHES, _SHORTEST_BATCH = 8, 4
_SHELLS = 16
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
    """The longest of any column, whether the rows go chain after chain or step after step."""
    scores = columns - columns.mean(1, keepdims=True)
    scores /= np.sqrt((scores * scores).mean(1, keepdims=True))
    longest = _by_batch_means(scores)
    if walkers := _interleaved_chains(scores):
        by_step = scores[:, : scores.shape[1] // walkers * walkers].reshape(len(scores), -1, walkers)
        longest = max(longest, _by_batch_means(by_step.swapaxes(1, 2).reshape(len(scores), -1)))
    return 1.0 if longest == 1 or _is_sorted(scores, others) else longest


def _by_batch_means(scores: np.ndarray) -> float:
    """From the scatter of the means of ever longer batches (Flyvbjerg & Petersen 1989)."""
    starts, ends, firsts, counts, limits = _batches(*scores.shape)
    if not len(counts):
        return 1.0
    running = np.concatenate([np.zeros((len(scores), 1)), scores.cumsum(1)], axis=1)
    squares = (running[:, ends] - running[:, starts]) ** 2 / (ends - starts)
    times = np.add.reduceat(squares, firsts, axis=1).max(0) / (counts - 1)
    return float(times.max(initial=1, where=times > limits))


@lru_cache(maxsize=16)
def _batches(columns: int, size: int) -> tuple[np.ndarray, ...]:
    """All batches' starts and ends; and for each length, its first batch, their number and what chance explains."""
    counts = _FEWEST_BATCHES * 2 ** np.arange((size // (_FEWEST_BATCHES * _SHORTEST_BATCH)).bit_length())
    edges = [np.arange(count + 1) * size // count for count in counts]
    starts, ends = (np.concatenate([x[part] for x in edges] or [counts]) for part in (slice(-1), slice(1, None)))
    limits = np.maximum(1.5, chdtri(counts - 1, _CHANCE / columns) / (counts - 1))
    return starts, ends, np.cumsum(counts) - counts, counts, limits


def _interleaved_chains(scores: np.ndarray) -> int:
    """How many chains take turns, as an ensemble sampler's do: the lag at which the rows are most alike. Or 0."""
    size = scores.shape[1]
    if size < 100:
        return 0
    padded = next_fast_len(size, real=True)
    correlation = irfft((abs(rfft(scores, padded)) ** 2).mean(0), padded)[: size // 4] / size
    lag = 1 + int(correlation[1:].argmax())
    if lag == 1 or correlation[lag] < max(0.2, 6 / size**0.5):
        return 0
    # A low-discrepancy sequence repeats itself too, but its batches agree better than independent rows do.
    return lag if 16 * _batch_means(scores, size // 16).var(1).mean() > 0.4 else 0


def _is_sorted(scores: np.ndarray, others: list[np.ndarray]) -> bool:
    """Whether the order is a grid's or, as from nested sampling, the likelihood's. It then says nothing."""
    for column in (*scores, *others):
        steps = np.sign(np.diff(column.astype(float)))
        if abs(steps.sum()) > 0.9 * abs(steps).sum() > 20:
            return True
    # In the likelihood's order, each batch is a smaller shell than the one before, or a larger.
    spread = (_batch_means(scores**2, _SHELLS) - _batch_means(scores, _SHELLS) ** 2).sum(0)
    steps = np.sign(spread[:, None] - spread)[np.tril_indices(_SHELLS, -1)]
    return bool(abs(steps.mean()) > 0.6)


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
    """Whether the values that repeat are evenly spaced, as rounding leaves them even after a change of variable."""
    values, counts = np.unique(column, return_counts=True)
    gaps, copies = np.diff(values), counts[1:-1] - 1
    evenly = abs(gaps[1:] - gaps[:-1]) < 0.1 * (gaps[1:] + gaps[:-1])
    return bool(not (values % 1).any() or copies @ evenly > 0.4 * copies.sum())
