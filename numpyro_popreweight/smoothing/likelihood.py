"""An event's likelihood without gaps: a density fitted to its samples, over its default prior."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from itertools import combinations_with_replacement, repeat
from typing import Any, NamedTuple

import numpy as np

from ..catalog.events import Event, Samples
from ..errors import InputError
from ..numerics.streams import stream
from ..numerics.weighted import kish, systematic
from .default_prior import DefaultPrior
from .edges import Edge, fit_edge, is_reached
from .mixtures import Mixture, best_mixture, fit_mixture
from .warps import Family, Warp, fit_warp

_MOST_NUMBERS, _FEWEST_ROWS, _ROWS_PER_NUMBER, _FEWEST_VALUES = 20, 50, 10, 20
_REFITS = 8


class Fitted(NamedTuple):
    """A mixture of normal densities in warped coordinates."""

    warps: Warp
    """Stacked, by number."""
    mixture: Mixture
    log_factors: np.ndarray
    """At the knots: the log of a warp's slope over the default prior, with the mixture's error at any edge."""
    edges: list[list[Edge]]

    @property
    def is_normal(self) -> bool:
        """Whether it is one normal density."""
        return len(self.mixture.shares) == 1 and bool(self.warps.is_linear.all())

    def warped(self, x: np.ndarray) -> np.ndarray:
        """The images of points, which are by row and number."""
        return looked_up(x, self.warps.knots, self.warps.images)

    def log_likelihood(self, x: np.ndarray) -> np.ndarray:
        """The density over the default prior."""
        inside = ((x >= self.warps.bounds[:, 0]) & (x <= self.warps.bounds[:, 1])).all(1)
        values = self.mixture.log_density(self.warped(x)) + looked_up(x, self.warps.knots, self.log_factors).sum(1)
        return np.where(inside, values, -np.inf)


class SmoothLikelihood:
    """The best fit to some columns of an event, and others that its samples allow. No key changes them.

    ``bounds`` has, for each of those columns, any numbers at which it ends.
    """

    def __init__(self, event: Event, samples: Samples, bounds: Mapping[str, Sequence[float]]) -> None:
        names = list(bounds)
        self.forms = {name: event.forms[name] for name in names}
        self.live = np.flatnonzero(samples.own_weights > 0)
        self.rows = samples.matrix(names).T[self.live]
        weights, self._redundancy = samples.own_weights[self.live], samples.redundancy(names)
        self._worth = kish(weights) / self._redundancy
        self.columns = [name for name, form in self.forms.items() for _ in range(int(np.prod(form.shape)))]
        """The column of each number."""
        _check(self.rows, self.columns, self._worth)
        self._bounds = [
            _around(x, np.array(bounds[name], float)) for name, x in zip(self.columns, self.rows.T, strict=True)
        ]
        self._prior = DefaultPrior(self.rows, np.log(weights) - samples.log_base[self.live], self._bounds)
        self._rng = stream((), "smoothing", event.name)
        self._even = self.rows[np.sort(systematic(self._rng, weights))] if np.ptp(weights) else self.rows
        self.best = self._fit(self._even, None, ["best"] * len(self.columns))

    @cached_property
    def refits(self) -> list[Fitted]:
        """Fits to random halves of the samples. Every other one has heavier tails, and more components."""
        stretches = np.arange(len(self._even)) // max(round(2 * len(self._even) / self._worth) - 1, 1)
        size, is_linear, refits = len(self.best.mixture.shares), self.best.warps.is_linear, []
        for number in range(_REFITS):
            half = self._even[(self._rng.permutation(stretches[-1] + 1) % 2 == 0)[stretches]]
            families: list[Family] = ["heavy" if number % 2 else "linear" if x else "free" for x in is_linear]
            refits.append(self._fit(half, size + (number % 2) * (size > 1 or len(families) > 1), families))
        return refits

    def as_columns(self, x: Any) -> dict[str, Any]:
        """Points, which are by row and number, as a table."""
        return {n: x[:, np.array(self.columns) == n].reshape(len(x), *form.shape) for n, form in self.forms.items()}

    def check_measured(self, names: Collection[str]) -> None:
        """Refuse a column that was itself computed from the others, and so cannot lie on another curve."""
        forms = self.best.warped(self.rows), (self.rows - self.rows.mean(0)) / self.rows.std(0)
        for number, name in enumerate(self.columns):
            if name in names and any(_is_a_cubic(x[:, number], np.delete(x, number, 1)) for x in forms):
                raise InputError(
                    f"its column {name!r} is a function of the others, but not the model's. If it is something else, "
                    "rename one of the two"
                )

    def _fit(self, x: np.ndarray, size: int | None, families: list[Family]) -> Fitted:
        worth = self._worth * len(x) / len(self._even)
        each = map(fit_warp, x.T, self._bounds, repeat(worth), families)
        warps = Warp(*map(np.array, zip(*each, strict=True)))
        points = looked_up(x, warps.knots, warps.images)
        mixture = (
            fit_mixture(points, size, int(self._rng.integers(2**31))) if size else best_mixture(points, self._worth)
        )
        log_factors, edges = np.empty_like(warps.knots), []
        for i, (column, knots, bounds) in enumerate(zip(x.T, warps.knots, warps.bounds, strict=True)):
            log_prior = partial(self._prior.log_factor, i)
            log_factors[i] = warps.log_slopes[i] - log_prior(knots)
            edges.append([fit_edge(column, bound, worth, log_prior) for bound in bounds if is_reached(column, bound)])
            for edge in edges[-1]:
                so_far = mixture.marginal([i]).log_density(warps.images[i][:, None]) + log_factors[i]
                log_factors[i] += edge.share(knots) * (edge.log_likelihood(knots) - so_far)
        return Fitted(warps, mixture, log_factors, edges)


def looked_up(x: np.ndarray, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each column of ``x`` through its own table."""
    return np.transpose([np.interp(*each) for each in zip(x.T, knots, values, strict=True)])


def _is_a_cubic(y: np.ndarray, x: np.ndarray) -> bool:
    terms = np.transpose([a * b * c for a, b, c in combinations_with_replacement([np.ones(len(x)), *x.T], 3)])
    return len(terms) > 3 * len(terms.T) and (terms @ np.linalg.lstsq(terms, y)[0] - y).std() < 0.01


def _around(x: np.ndarray, bounds: np.ndarray) -> tuple[float, float]:
    return bounds[bounds <= x.min()].max(initial=-np.inf), bounds[bounds >= x.max()].min(initial=np.inf)


def _check(rows: np.ndarray, columns: list[str], worth: float) -> None:
    if len(columns) > _MOST_NUMBERS:
        raise InputError(f"it has {len(columns)} numbers, and the limit is {_MOST_NUMBERS}")
    if worth < (needed := max(_FEWEST_ROWS, _ROWS_PER_NUMBER * len(columns))):
        raise InputError(f"its rows are worth {worth:.0f} independent ones, and {needed} are needed")
    for name, x in zip(columns, rows.T, strict=True):
        values, counts = np.unique(x, return_counts=True)
        is_whole = not (values % 1).any() and abs(values).max() < 2**31
        if len(values) < _FEWEST_VALUES or is_whole or counts.max() > len(x) / 4:
            raise InputError(f"its column {name!r} is discrete, or has many equal values")
    ranks = rows.argsort(0).argsort(0)
    if any(np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(x.T)))[0] < 1e-8 for x in (rows, ranks)):
        raise InputError(f"one of its columns {sorted(set(columns))} is a function of the others")
