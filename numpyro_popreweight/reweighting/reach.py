"""Whether an event's samples reach where the population would put it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ..catalog.events import Samples
from ..catalog.tables import Table
from ..kernel.sweeper import Sweeper
from ..population.core import Population

_FEWEST_ROWS = 100
_STEPS = np.array([0, 1 / 6, 1 / 2, 5 / 6])  # Beyond an edge, in standard deviations of the samples.
_NEGLIGIBLE = 0.05
_NATURAL_BOUNDS = np.array([0, 1, -1, np.pi / 2, -np.pi / 2, np.pi, -np.pi, 2 * np.pi])


class Edge(NamedTuple):
    """A place where the samples stop abruptly."""

    name: str
    element: int
    """The number within a row of that column."""
    row: int
    """The heaviest row near it."""
    place: float
    outward: float
    """One standard deviation, with the sign that leads beyond."""
    mass: float
    """The reweighted probability that this step would hold, if the density went on as it is at the edge."""


def tail_probability(samples: Samples, matrix: np.ndarray, means: np.ndarray) -> float:
    """How far out the reweighted mean lies: the share of the original samples beyond it, in the worst parameter."""
    below, above = ((matrix <= means[:, None]) @ samples.own_weights, (matrix >= means[:, None]) @ samples.own_weights)
    return float(np.minimum(below, above).min())


def beyond_edges(
    population: Population, sweeper: Sweeper, samples: Samples, covariates: Table, weights: np.ndarray
) -> dict[tuple[str, int], float]:
    """For each number with an edge, roughly the probability that lies beyond it, as a share of that within."""
    names = [name for name in population.parameters if name in samples.columns]
    edges = list(
        _edges(samples, weights, set(names) - population.circular - population.discrete, population.knows_bounds)
    )
    edges = sorted(edges, key=lambda edge: -edge.mass)[: sweeper.capacity // len(_STEPS)]
    going_on = _going_on(sweeper, samples, covariates, edges) if edges else []
    if np.isnan(going_on).any() and len(edges) > 1:  # A NaN beyond one edge spoils the others.
        going_on = np.concatenate([_going_on(sweeper, samples, covariates, [edge]) for edge in edges])
    beyond: dict[tuple[str, int], float] = {}
    for edge, ratio in zip(edges, np.nan_to_num(going_on), strict=True):
        beyond[edge[:2]] = beyond.get(edge[:2], 0) + edge.mass * min(ratio, 1e3)
    return beyond


def _edges(samples: Samples, weights: np.ndarray, names: Collection[str], knows_bounds: bool) -> Iterator[Edge]:
    live = np.flatnonzero(samples.own_weights > 0)
    if len(live) < _FEWEST_ROWS:
        return
    outer = max(10, len(live) // 100)
    for name in sorted(names):
        for element, column in enumerate(samples.table[name][live].reshape(len(live), -1).T):
            if column.dtype.kind != "f" or not (column % 1).any():
                continue
            order, sd = np.argsort(column), float(column.std())
            for ranked, outward in ((order, -sd), (order[::-1], sd)):
                rows, (end, near, far) = live[ranked[: 5 * outer]], column[ranked[[0, outer, 5 * outer]]].astype(float)
                width, own = max(abs(near - end), abs(far - end) / 50), samples.own_weights[rows]
                # Samples that thin out towards their end show a likelihood that dies, not a bound of the prior.
                abrupt = own[:outer].sum() * abs(far - near) >= 0.55 * own[outer:].sum() * width > 0
                # A Density need not be zero beyond its parameters' own range.
                natural = not knows_bounds and (abs(_NATURAL_BOUNDS - end) < width).any()
                if abrupt and not natural and (mass := weights[rows[:outer]].sum() * sd / width) > _NEGLIGIBLE:
                    yield Edge(name, element, rows[weights[rows[:outer]].argmax()], end, outward, mass)


def _going_on(sweeper: Sweeper, samples: Samples, covariates: Table, edges: list[Edge]) -> np.ndarray:
    """The population's mean density over one step beyond each edge, as a share of that at the edge."""
    rows = np.repeat([edge.row for edge in edges], len(_STEPS))
    columns = {name: x[rows] for name, x in samples.columns.items()}
    for position, edge in enumerate(edges):
        own = columns[edge.name].reshape(len(edges), len(_STEPS), -1)[position]
        own[1:, edge.element] = edge.place + edge.outward * _STEPS[1:]
    draws = np.unique(np.linspace(0, sweeper.count - 1, 16).astype(int))
    weighed = sweeper.weigh(columns, np.zeros(len(rows)), covariates, draws=draws)
    found = weighed.marginal.sum(0).reshape(len(edges), -1)
    with np.errstate(all="ignore"):
        ratio = np.where(found[:, 0] > 0, found[:, 1:].mean(1) / found[:, 0], 0)
    return ratio if (weighed.log_evidence < np.inf).all() else np.full(len(edges), np.nan)
