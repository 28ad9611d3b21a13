"""Making one parameter's samples nearly normal, which takes care of its bounds, its skew and its tails."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from .edges import is_reached

KNOTS = 256
NATURAL_BOUNDS = np.array([0.0, 1, -1])
_MOST_ROWS, _FURTHEST = 1000, 40
_SKEWS, _TAILS = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-0.72, 0.72, 19), 0.87 ** np.arange(9)))
Family = Literal["best", "linear", "free", "heavy"]
"""The best by BIC; no warp; the best if tails cost nothing; and that with the heaviest tails that the samples allow."""
Map = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From values to their images, and the logarithm of the slope there."""


class Warp(NamedTuple):
    """A rising map as a table, whose images of the samples have mean 0 and standard deviation 1."""

    knots: np.ndarray
    images: np.ndarray
    log_slopes: np.ndarray
    bounds: np.ndarray
    """Where the density ends."""
    is_linear: np.ndarray


class _Candidate(NamedTuple):
    score: float
    """The mean log density of the samples, if their images are normal."""
    parameters: float
    function: Map
    bounds: tuple[float, float]


def fit_warp(x: np.ndarray, bounds: tuple[float, float], worth: float, family: Family) -> Warp:
    """The warp for samples that are ``worth`` so many independent ones."""
    x = np.sort(x)
    inner = x[(x > bounds[0]) & (x < bounds[1])]
    x = x.clip((x[0] + inner[0]) / 2, (x[-1] + inner[-1]) / 2)  # A sample may have been rounded onto a bound.
    x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_ROWS)).round().astype(int)]
    worth = min(worth, len(x))
    candidates = _candidates(x, bounds, worth, family)
    best = max(candidates, key=lambda each: 2 * worth * each.score - each.parameters * np.log(worth))
    return _tabulated(best, x)


def _candidates(x: np.ndarray, bounds: tuple[float, float], worth: float, family: Family) -> Iterator[_Candidate]:
    quartiles = x[[len(x) // 4, len(x) // 2, 3 * len(x) // 4]]
    sinh_arcsinh = partial(_sinh_arcsinh, quartiles[1], (quartiles[2] - quartiles[0]) / 1.35 or x.std())
    if family in ("best", "linear"):
        yield _Candidate(_score(x, 0 * x), 0, _unchanged, bounds)
    if family == "linear":
        return
    scores = _score(*sinh_arcsinh(_SKEWS, _TAILS, x))
    heaviest = _TAILS[scores >= scores.max() - 1 / worth].min()
    best = np.where(_TAILS.ravel() == heaviest, scores, -np.inf).argmax() if family == "heavy" else scores.argmax()
    function: Map = partial(sinh_arcsinh, _SKEWS[best], _TAILS[best])
    yield _Candidate(scores.max(), 2 * (family == "best"), function, bounds)

    below, above = NATURAL_BOUNDS[x[0] > NATURAL_BOUNDS], NATURAL_BOUNDS[x[-1] < NATURAL_BOUNDS]
    natural = below.max(initial=bounds[0]), above.min(initial=bounds[1])
    for low, high in dict.fromkeys([bounds, (natural[0], bounds[1]), (bounds[0], natural[1]), natural]):
        for power in (1e-3, 0.15, 1 / 3, 0.5) if np.isfinite([low, high]).any() else ():
            function = partial(_folded_power, low, high, power)
            yield _Candidate(_score(*function(x)), 1 + ((low, high) != bounds), function, (low, high))

    # The samples may also stop abruptly, at a bound that nothing states.
    gaps = (x[5] - x[0]) / 5, (x[-1] - x[-6]) / 5
    lows = {max(x[0] - gaps[0], natural[0]) if x[0] - 5 * gaps[0] > natural[0] else natural[0]: 3, bounds[0]: 0}
    highs = {min(x[-1] + gaps[1], natural[1]) if x[-1] + 5 * gaps[1] < natural[1] else natural[1]: 3, bounds[1]: 0}
    for low, high in ((low, high) for low in lows for high in highs):
        if min(x.mean() - low, high - x.mean()) < 3 * x.std():
            score, function = _truncated_normal(x, low, high)
            yield _Candidate(score, lows[low] + highs[high], function, (low, high))


def _score(images: np.ndarray, log_slopes: np.ndarray) -> Any:
    return log_slopes.mean(-1) - np.log(2 * np.pi * np.e * images.var(-1)) / 2


def _unchanged(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x, np.zeros_like(x)


def _sinh_arcsinh(
    centre: float, scale: float, skew: np.ndarray | float, tail: np.ndarray | float, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The family of Jones and Pewsey (2009). Its tails are never taken to be lighter than a normal's."""
    z = (x - centre) / scale
    images = np.sinh(tail * np.arcsinh(z) - skew)
    return images, np.log(tail**2 * (1 + images**2) / ((1 + z**2) * scale**2)) / 2


def _folded_power(low: float, high: float, power: float, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A power of the distance from each finite bound. Near a power of zero it is a logarithm or a logit."""
    sides = [(sign, sign * (x - bound)) for sign, bound in ((1, low), (-1, high)) if np.isfinite(bound)]
    images = np.sum([sign * special.boxcox(distance, power) for sign, distance in sides], 0)
    return images, np.log(np.sum([distance ** (power - 1) for _, distance in sides], 0))


def _truncated_normal(x: np.ndarray, low: float, high: float) -> tuple[float, Map]:
    """The likeliest on a grid. Its density at a bound is neither zero nor infinite."""
    mean, sd = x.mean(), x.std()
    slopes, scales = np.meshgrid(np.linspace(-1.2, 1.2, 49), np.geomspace(1, 8, 40))
    centres, scales = mean + sd * slopes * scales**2, sd * scales
    a, b = (low - centres) / scales, (high - centres) / scales
    mass = _normal_mass(a, b).clip(1e-300)
    scores = -(sd**2 + (mean - centres) ** 2) / (2 * scales**2) - np.log(mass * scales * np.sqrt(2 * np.pi))
    best = scores.argmax()
    centre, scale, total = centres.flat[best], scales.flat[best], mass.flat[best]

    def function(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = (x - centre) / scale
        below, above = _normal_mass(a.flat[best], z) / total, _normal_mass(z, b.flat[best]) / total
        images = np.where(below < above, special.ndtri(below), -special.ndtri(above))
        return images, (images**2 - z**2) / 2 - np.log(total * scale)

    return scores.flat[best], function


def _normal_mass(a: Any, b: Any) -> np.ndarray:
    side = np.where(a > 0, -1, 1)  # The nearer tail keeps its digits.
    return side * (special.ndtr(side * b) - special.ndtr(side * a))


def _tabulated(candidate: _Candidate, x: np.ndarray) -> Warp:
    (low, high), span = candidate.bounds, np.ptp(x)
    reached = [bound for bound in (low, high) if is_reached(x, bound)]
    inner = np.where(np.isin([low, high], reached), np.quantile(x, [0.01, 0.99]), [-np.inf, np.inf])

    def function(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Straight for the last stretch to a bound, so that the other numbers are not carried off to infinity."""
        images, log_slopes = candidate.function(values.clip(*inner))
        return images + np.exp(log_slopes) * (values - values.clip(*inner)), log_slopes

    steps = span * np.geomspace(1e-12, 1e3, 200)
    grid = np.unique([*(np.median(x) + x.std() * np.sinh(np.linspace(-9, 9, 200))), *(low + steps), *(high - steps)])
    grid = grid[(grid > low) & (grid < high)]
    with np.errstate(all="ignore"):
        of_samples = function(x)[0]
        mean, sd = of_samples.mean(), of_samples.std()
        images = (function(grid)[0] - mean) / sd
        grid, places = grid[abs(images) < _FURTHEST], np.arcsinh(images[abs(images) < _FURTHEST] / 3)
        for bound in reached:  # There the density may be a power of the distance, which needs knots of its own.
            places -= np.sign(grid - bound) * np.log1p(x.std() / abs(grid - bound)) / 25
        knots = np.interp(np.linspace(places[0], places[-1], KNOTS), places, grid)
        images, log_slopes = function(knots)
    log_slopes[[0, -1]] = log_slopes[[1, -2]]  # At a bound the slope may be infinite.
    is_linear = np.array(candidate.function is _unchanged)
    return Warp(knots, (images - mean) / sd, log_slopes - np.log(sd), np.array([low, high]), is_linear)
