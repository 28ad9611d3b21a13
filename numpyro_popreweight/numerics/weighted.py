"""Arithmetic on weighted samples."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The mean and standard deviation of weighted samples, and the mean's error if they are independent."""

    mean: np.ndarray
    sd: np.ndarray
    mean_error: np.ndarray


def moments(values: np.ndarray, weights: np.ndarray) -> Moments:
    """The moments along the last axis, under weights that sum to one. A row of no weight may hold anything."""
    values = np.where(weights == 0, 0.0, values).astype(float, copy=False)
    mean = values @ weights
    squares = (values - mean[..., None]) ** 2
    return Moments(mean, np.sqrt(squares @ weights), np.sqrt(squares @ weights**2))


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def kish(weights: np.ndarray) -> float:
    """The effective number of samples behind weights that sum to one."""
    return float(1 / (weights @ weights))


def systematic(rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """As many indices as there are weights, in random order, with the least noise that resampling allows."""
    live = np.flatnonzero(weights)
    points = (rng.random() + np.arange(len(weights))) / len(weights)
    return rng.permutation(live[np.searchsorted(np.cumsum(weights[live])[:-1], points, side="right")])
