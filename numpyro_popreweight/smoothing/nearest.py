"""Relating fresh draws to an event's own rows."""

import numpy as np
from scipy.spatial import KDTree

from ..numerics.weighted import normalised
from .likelihood import SmoothLikelihood

_STEPS, _RIDGE = 50, 1e-4


def nearest_rows(likelihood: SmoothLikelihood, draws: np.ndarray) -> np.ndarray:
    """For each draw the nearest row that has any weight, in coordinates in which the rows are white."""
    rows, points = likelihood.best.warped(likelihood.rows), likelihood.best.warped(draws)
    whitener = np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov(rows.T)))).T
    return likelihood.live[KDTree(rows @ whitener).query(points @ whitener)[1]]


def row_weights(likelihood: SmoothLikelihood, draws: np.ndarray, size: int) -> np.ndarray:
    """How often each row is the nearest, tilted to give the draws' means as far as the rows reach them."""
    counts = np.bincount(nearest_rows(likelihood, draws), minlength=size)[likelihood.live]
    log_counts = np.log(counts / len(draws) + 1e-3 / len(counts))
    offsets = (likelihood.rows - draws.mean(0)) / likelihood.rows.std(0)
    tilt, weights = np.zeros(len(offsets.T)), np.zeros(size)
    for _ in range(_STEPS):  # Newton's method, in steps that change no weight by much.
        weights[likelihood.live] = tilted = normalised(log_counts + offsets @ tilt)
        mean = tilted @ offsets
        curvature = (tilted * (offsets - mean).T) @ (offsets - mean) + _RIDGE * np.eye(len(tilt))
        step = np.linalg.solve(curvature, mean + _RIDGE * tilt)
        tilt -= step / max(np.linalg.norm(step), 1)
        if np.linalg.norm(step) < 1e-4:
            break
    return weights
