"""The likelihood next to a bound, where a warp's own shape would decide whether it is zero, finite or infinite."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..numerics.weighted import normalised

_CELLS = np.append(np.geomspace(1e-12, 0.02, 150), np.linspace(0.02, 1, 300)[1:])
_NODES = (_CELLS[1:] + _CELLS[:-1]) / 2
_SAMPLES_TO_BE_SURE = 5


class Edge(NamedTuple):
    """A power of the distance from a bound, times a smooth factor."""

    bound: float
    reach: float
    """The signed distance within which it was fitted."""
    coefficients: np.ndarray
    log_scale: float
    unsure_within: float
    """The distance within which the power is only a guess."""

    def log_likelihood(self, x: np.ndarray) -> np.ndarray:
        """Of one number, with the others integrated out."""
        return _features(self._depth(x)) @ self.coefficients + self.log_scale

    def share(self, x: np.ndarray) -> np.ndarray:
        """How far it takes the mixture's place."""
        return np.interp(self._depth(x), [0.2, 0.7], [1, 0])

    def _depth(self, x: np.ndarray) -> np.ndarray:
        return ((x - self.bound) / self.reach).clip(_NODES[0], 1)


def is_reached(x: np.ndarray, bound: float) -> bool:
    """Whether the samples come right up to a bound."""
    return bool(np.isfinite(bound) and abs(x - bound).min() < 0.3 * np.quantile(abs(x - bound), 0.1))


def fit_edge(x: np.ndarray, bound: float, worth: float, log_prior: Callable[[np.ndarray], np.ndarray]) -> Edge:
    """The likeliest for the samples nearest the bound. Its power is zero unless they show otherwise."""
    share, side = min(0.5, 8 * worth**-0.4), np.sign(x.mean() - bound)
    distances = np.sort(abs(x - bound))[: round(share * len(x))]
    distances = distances.clip(distances[distances > 0][0] / 2)  # A sample may have been rounded onto the bound.
    reach, at_nodes = side * distances[-1], _features(_NODES)
    seen = _features(distances / distances[-1]).mean(0)
    log_cells = log_prior(bound + reach * _NODES) + np.log(np.diff(_CELLS) * abs(reach))

    free, free_score = _likeliest(at_nodes, log_cells, seen)
    finite, finite_score = _likeliest(at_nodes[:, 1:], log_cells, seen[1:])
    is_finite = 2 * share * worth * (free_score - finite_score) < 9 and abs(free[0]) < 0.6
    coefficients = np.append(0, finite) if is_finite else free
    log_scale = np.log(share) - np.logaddexp.reduce(at_nodes @ coefficients + log_cells)
    unsure = distances[min(round(_SAMPLES_TO_BE_SURE * len(x) / worth), len(distances) - 1)]
    return Edge(bound, reach, coefficients, log_scale, 0 if is_finite else unsure)


def _likeliest(features: np.ndarray, log_cells: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients that give the features the means that were seen, by Newton's method; and their likelihood."""
    coefficients = np.zeros(len(seen))
    for _ in range(100):
        shares = normalised(features @ coefficients + log_cells)
        mean = shares @ features
        curvature = (shares * (features - mean).T) @ (features - mean) + 1e-10 * np.eye(len(seen))
        step = np.linalg.solve(curvature, seen - mean)
        gain = step @ (seen - mean)
        coefficients += step / (1 + 2 * np.sqrt(abs(gain)))
        if gain < 1e-9:
            break
    return coefficients, seen @ coefficients - np.logaddexp.reduce(features @ coefficients + log_cells)


def _features(depth: np.ndarray) -> np.ndarray:
    return np.stack([np.log(depth), depth, depth**2], -1)
