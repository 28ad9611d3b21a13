"""Whether an event's samples reach where the population would put it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ..catalog.events import Samples
from ..catalog.priors import Prior
from ..catalog.tables import Table
from ..kernel.sweeper import Sweeper
from ..numerics.weighted import kish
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
    population: Population, sweeper: Sweeper, samples: Samples, prior: Prior, covariates: Table, weights: np.ndarray
) -> dict[tuple[str, int], float]:
    """For each number with an edge, roughly the probability that lies beyond it, as a share of that within."""
    names = [name for name in population.parameters if name in samples.columns and name not in population.pinned]
    edges = list(
        _edges(samples, weights, set(names) - population.circular - population.discrete, prior, population.knows_bounds)
    )
    edges = sorted(edges, key=lambda edge: -edge.mass)[: sweeper.capacity // len(_STEPS)]
    if not edges:
        return {}
    going_on = _going_on(sweeper, samples, covariates, edges)
    if np.isnan(going_on).any() and len(edges) > 1:  # A NaN beyond one edge spoils the others.
        going_on = np.concatenate([_going_on(sweeper, samples, covariates, [edge]) for edge in edges])
    beyond: dict[tuple[str, int], float] = {}
    for edge, ratio in zip(edges, np.nan_to_num(going_on), strict=True):
        beyond[edge[:2]] = beyond.get(edge[:2], 0) + edge.mass * min(ratio, 1e3)
    return beyond


def _edges(
    samples: Samples, weights: np.ndarray, names: Collection[str], prior: Prior, knows_bounds: bool
) -> Iterator[Edge]:
    live = np.flatnonzero(samples.own_weights > 0)
    for name in sorted(names) if len(live) >= _FEWEST_ROWS else ():
        for element, column in enumerate(samples.table[name][live].reshape(len(live), -1).T):
            values, first, inverse = np.unique(column.astype(float), return_index=True, return_inverse=True)
            if len(values) < 12 or not (values % 1).any():
                continue
            before, after, sd = (
                np.bincount(inverse, samples.own_weights[live]),
                np.bincount(inverse, weights[live]),
                column.std(),
            )
            for order, outward in ((slice(None), -sd), (slice(None, None, -1), sd)):
                end, depth, outer = values[order][0], abs(values[order] - values[order][0]), min(10, len(values) // 10)
                if (mass := after[order][:outer].sum() * sd / depth[outer]) < _NEGLIGIBLE:
                    continue
                stated = any(abs(bound - end) < depth[outer] for bound in prior._stated_bounds(name))
                # A Density need not be zero beyond its parameters' own range.
                natural = not knows_bounds and (abs(_NATURAL_BOUNDS - end) < depth[outer]).any()
                if stated or (not natural and _is_abrupt(depth, before[order], outer)):
                    yield Edge(name, element, live[first[order][after[order][:outer].argmax()]], end, outward, mass)


def _is_abrupt(depth: np.ndarray, weights: np.ndarray, fewest: int) -> bool:
    """Whether the samples are about as dense at their end as further in. A likelihood's own tail thins out."""
    for outer in {fewest, max(fewest, len(depth) // 100)}:
        at_end = weights[:outer].sum() / depth[outer]
        if at_end >= 0.55 * weights[outer : 5 * outer].sum() / (depth[5 * outer] - depth[outer]):
            return True
    return False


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


def worth_of(weights: np.ndarray, samples: Samples, matrix: np.ndarray, redundancy: float) -> float:
    """The marginal ESS. Rounded rows are worth one if nearly all the weight is on one of their many values."""
    ess, heaviest = kish(weights) / redundancy, matrix[:, [np.nan_to_num(weights).argmax()]]
    tied = matrix == heaviest
    for column, after, before in zip(matrix, tied @ weights, tied @ samples.own_weights, strict=True):
        if (
            after > 0.7
            and before < 0.25
            and (column % 1).any()
            and column.min() < column[weights.argmax()] < column.max()
        ):
            return min(ess, 1 / after**2)
    return ess
