"""Mixtures of normal densities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

_SIZES = (2, 3, 5, 8, 12)
_MOST_ROWS = 4000
_LEAST_VARIANCE = 1e-3  # Of a component, beside the whole. It keeps one from closing in on a repeated row.


class Mixture(NamedTuple):
    """Arrays by component."""

    shares: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def terms(self, padded_to: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log of each peak, and the affine map that makes each component a standard normal."""
        whiteners = np.linalg.inv(np.linalg.cholesky(self.covariances))
        log_peaks = np.log(self.shares) + np.log(np.diagonal(whiteners, 0, 1, 2) / np.sqrt(2 * np.pi)).sum(1)
        each = np.arange(max(padded_to, len(log_peaks))) % len(log_peaks)
        log_peaks = (log_peaks - np.log(np.bincount(each)))[each]  # Copies share out a component's weight.
        return log_peaks, whiteners[each], (whiteners @ self.means[..., None])[each, :, 0]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the whole."""
        mean = self.shares @ self.means
        between = (self.shares * (self.means - mean).T) @ (self.means - mean)
        return mean, np.tensordot(self.shares, self.covariances, 1) + between

    def squared_distances(self, points: np.ndarray) -> np.ndarray:
        """From each component to each row, in that one's standard deviations."""
        _, whiteners, offsets = self.terms()
        return ((whiteners @ points.T - offsets[..., None]) ** 2).sum(1)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At each row."""
        return np.logaddexp.reduce(self.terms()[0][:, None] - self.squared_distances(points) / 2)

    def marginal(self, kept: Any) -> "Mixture":
        """That of some coordinates."""
        return Mixture(self.shares, self.means[:, kept], self.covariances[:, kept][:, :, kept])

    def spread_out(self, count: int, rng: np.random.Generator) -> tuple["Mixture", np.ndarray]:
        """Evenly spread points, and the mixture that they follow, whose shares may be rounded to whole points."""
        if (size := self.means.shape[1]) == 1:
            return self, self._quantiles((np.arange(count) + 0.5) / count)[:, None]
        counts = np.diff(np.round(np.cumsum([0, *self.shares]) * count)).astype(int)
        sequence = qmc.Sobol(size, rng=rng).random_base2(int(count - 1).bit_length())
        parts = zip(counts, self.means, np.linalg.cholesky(self.covariances), strict=True)
        points = [mean + special.ndtri((sequence[:n] + rng.random(size)) % 1) @ root.T for n, mean, root in parts]
        used = counts > 0
        return Mixture(counts[used] / count, self.means[used], self.covariances[used]), np.concatenate(points)

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        """In one dimension. Their spacing changes smoothly, so a sum over them is nearly an exact integral."""
        means, sds = self.means[:, 0], np.sqrt(self.covariances[:, 0, 0])
        grid = np.unique(means + sds * np.linspace(-6, 6, 2000)[:, None])
        return np.interp(levels, special.ndtr((grid[:, None] - means) / sds) @ self.shares, grid)


def normal(mean: np.ndarray, covariance: np.ndarray) -> Mixture:
    """A mixture of one."""
    return Mixture(np.ones(1), mean[None], covariance[None])


def blend(parts: Sequence[tuple[float, Mixture]]) -> Mixture:
    """Several mixtures, each with its share, as one."""
    return Mixture(*map(np.concatenate, zip(*(x._replace(shares=share * x.shares) for share, x in parts), strict=True)))


def fit_mixture(points: np.ndarray, size: int, seed: int) -> Mixture:
    """The likeliest with this many components."""
    mean, covariance = points.mean(0), np.atleast_2d(np.cov(points.T))
    if size == 1:
        return normal(mean, covariance)
    from sklearn.mixture import GaussianMixture  # noqa: PLC0415  It takes most of a second, and few calls need it.

    root = np.linalg.cholesky(covariance)
    whitened = (points[:: -(-len(points) // _MOST_ROWS)] - mean) @ np.linalg.inv(root).T
    settings = {"reg_covar": _LEAST_VARIANCE, "max_iter": 10**4, "init_params": "k-means++", "random_state": seed}
    found = GaussianMixture(size, **settings).fit(whitened)
    return Mixture(found.weights_, mean + found.means_ @ root.T, root @ found.covariances_ @ root.T)


def best_mixture(points: np.ndarray, worth: float) -> Mixture:
    """The best by BIC, for points that are ``worth`` so many independent ones."""
    per_component = (points.shape[1] + 1) * (points.shape[1] + 2) / 2

    def score(mixture: Mixture) -> float:
        return 2 * worth * mixture.log_density(points).mean() - len(mixture.shares) * per_component * np.log(worth)

    best = fit_mixture(points, 1, 0)
    for size in (size for size in _SIZES if 5 * size * per_component <= worth):
        if score(candidate := fit_mixture(points, size, 0)) > score(best):
            best = candidate
        elif size > 2 or len(points.T) == 1:  # Two may fail to follow a bend that three do.
            break
    return best
