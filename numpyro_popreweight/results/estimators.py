"""One parameter's distribution, from weighted samples: quantiles, density, mode and highest-density region."""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d

from ..numerics.weighted import moments

_BINS = 512
_TAIL = 1e-4  # The probability on each side that the density leaves out, so that a stray sample cannot blur it.


class Marginal:
    """Weighted samples of one number. Each ``*_error`` is a Monte Carlo error from their finite number."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        live = np.flatnonzero(weights > 0)
        order = live[np.argsort(values[live])]
        self.values, self.weights = values[order].astype(float), weights[order] / weights[order].sum()
        self.is_discrete = values.dtype.kind != "f" or np.count_nonzero(np.diff(self.values)) < min(20, len(live) / 4)
        self._cumulative, self._squares = np.cumsum(self.weights), self.weights**2
        self.mean, self.sd, self.mean_error = map(float, moments(self.values, self.weights))

    def sd_error(self) -> float:
        return float(moments((self.values - self.mean) ** 2, self.weights).mean_error) / (2 * self.sd or 1)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        return self.values.take(np.searchsorted(self._cumulative, levels - 1e-12), mode="clip")

    def quantile_error(self, levels: np.ndarray) -> np.ndarray:
        squares = np.cumsum(self._squares)
        below = squares.take(np.searchsorted(self._cumulative, levels), mode="clip")
        error = np.sqrt(below * (1 - levels) ** 2 + (squares[-1] - below) * levels**2)
        return (self.quantile(levels + error) - self.quantile(levels - error)) / 2

    def density(self) -> tuple[np.ndarray, np.ndarray]:
        """A grid and a kernel estimate on it. It is reflected at the samples' ends, so it respects a bound."""
        return self._grid, self._density

    def mode(self) -> float:
        if self.is_discrete or not self._bandwidth:
            values, mass = self.atoms()
            return values[mass.argmax()]
        return self._grid[self._density.argmax()]

    def mode_error(self) -> float:
        if self.is_discrete or not self._bandwidth:
            return np.nan
        # Half the width of the peak's top, down to where noise could make another point the highest.
        peak = self._density.argmax()
        lower = np.flatnonzero(self._density < self._density[peak] - self._density_error[peak] / 2)
        left, right = lower[lower < peak].max(initial=-1), lower[lower > peak].min(initial=_BINS)
        return (right - left - 1) / 2 * self._step

    def hdi(self, prob: float) -> np.ndarray:
        """The intervals, as rows of (low, high), where the density is highest and that together hold ``prob``."""
        if self.is_discrete or not self._bandwidth:
            values, height = self.atoms()
            mass = height
        else:
            values, height, mass = self._grid, self._density, self._histogram(self.weights)
        order = np.argsort(-height)
        level = height[order.take(np.searchsorted(np.cumsum(mass[order]), prob - 1e-12), mode="clip")]
        runs = np.flatnonzero(np.diff(height >= level, prepend=False, append=False)).reshape(-1, 2)
        if values is not self._grid:
            return values[runs - [0, 1]]
        # A gap or an island counts only if it stands out from the noise, or the island holds 1%.
        margin = (height - level) / (3 * self._density_error + 1e-300)
        real_gap = [margin[end:start].min() < -1 for end, start in zip(runs[:-1, 1], runs[1:, 0], strict=True)]
        runs = np.column_stack([runs[[True, *real_gap], 0], runs[[*real_gap, True], 1]])
        runs = runs[[margin[a:b].max() >= min(1, margin.max()) or mass[a:b].sum() > 0.01 for a, b in runs]]
        ends = self._span[0] + runs * self._step
        return np.where(runs == 0, self.values[0], np.where(runs == _BINS, self.values[-1], ends))

    def hdi_error(self, ends: np.ndarray) -> np.ndarray:
        if self.is_discrete or not self._bandwidth:
            return np.full(len(ends), np.nan)
        # An end moves with the probability beyond it, and with the noise in the density over its slope.
        levels = np.interp(ends, self.values, self._cumulative)
        slope, noise = (
            np.interp(ends, self._grid, x) for x in (np.gradient(self._density, self._step), self._density_error)
        )
        drift = np.minimum(noise / (np.abs(slope) + 1e-300) / 2**0.5, self._bandwidth)
        return np.hypot(self.quantile_error(levels), np.where(np.isin(ends, self.values[[0, -1]]), 0, drift))

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values and their probabilities."""
        values, starts = np.unique(self.values, return_index=True)
        return values, np.add.reduceat(self.weights, starts)

    @cached_property
    def _bandwidth(self) -> float:
        """Silverman's rule, on the width of the narrowest peak that holds 30%: the sd would merge separate modes."""
        quantiles = self.quantile(np.linspace(0, 1, 21))
        peak_sd = (quantiles[6:] - quantiles[:-6]).min() / 0.77
        # Stray samples can make the sd far wider than the span, and the kernel with it.
        return min(1.06 * min(self.sd, peak_sd or self.sd) * self._squares.sum() ** 0.2, np.ptp(self._span))

    @cached_property
    def _span(self) -> np.ndarray:
        low, first, third, high = self.quantile(np.array([_TAIL, 0.02, 0.98, 1 - _TAIL]))
        return np.array([max(low, 2 * first - third), min(high, 2 * third - first)])

    @cached_property
    def _step(self) -> float:
        return np.ptp(self._span) / _BINS

    @cached_property
    def _grid(self) -> np.ndarray:
        return self._span[0] + (np.arange(_BINS) + 0.5) * self._step

    @cached_property
    def _bins(self) -> np.ndarray:
        return np.searchsorted(self.values, self._span[0] + np.arange(_BINS + 1) * self._step * (1 + 1e-12))

    def _histogram(self, weights: np.ndarray) -> np.ndarray:
        return np.diff(np.concatenate([[0], np.cumsum(weights)])[self._bins])

    @cached_property
    def _density(self) -> np.ndarray:
        return gaussian_filter1d(self._histogram(self.weights) / self._step, self._bandwidth / self._step)

    @cached_property
    def _density_error(self) -> np.ndarray:
        squares = gaussian_filter1d(self._histogram(self._squares) / self._step, self._bandwidth / self._step / 2**0.5)
        return np.sqrt(squares.clip(0) / (2 * np.pi**0.5 * max(self._bandwidth, self._step / 3)))
