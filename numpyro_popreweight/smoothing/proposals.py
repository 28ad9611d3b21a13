"""Fresh rows for an event, drawn where the population puts it."""

import itertools
from typing import NamedTuple

import numpy as np

from .likelihood import Fitted, looked_up
from .mixtures import Mixture, blend, normal


class Focus(NamedTuple):
    """Where an event's posterior given the population is thought to be, in warped coordinates."""

    mean: np.ndarray
    covariance: np.ndarray


class FreshRows(NamedTuple):
    """Points by row and number, to be weighed like samples."""

    values: np.ndarray
    images: np.ndarray
    log_volumes: np.ndarray
    """What each stands for: the weights of a function's values in its integral over the free numbers."""
    atoms: dict[int, np.ndarray]
    """For each number that may be on a point mass, which one it is on, or 0."""


def fresh_rows(
    fitted: Fitted, focus: Focus | None, free: np.ndarray, atoms: dict[int, int], count: int, rng: np.random.Generator
) -> FreshRows:
    """A quarter of the rows follow the event's own density, in case the focus is wrong. ``atoms`` counts points."""
    proposal, warps = fitted.mixture, fitted.warps
    if focus is not None:
        near, wide = (normal(focus.mean, scale**2 * focus.covariance) for scale in (1.15, 1.8))
        proposal = blend([(0.25, proposal), (0.5, near), (0.25, wide)])
    cases = np.array(list(itertools.product(*(range(n + 1) for n in atoms.values()))), int)
    case = np.arange(count) * len(cases) // count
    images, log_volumes = np.zeros((count, len(free))), np.zeros(count)
    drawn = np.tile(free, (count, 1))
    drawn[:, list(atoms)] = cases[case] == 0
    for rows in np.split(np.arange(count), np.flatnonzero(np.diff(case)) + 1):
        log_volumes[rows] = -np.log(len(rows))
        if (kept := drawn[rows[0]]).any():
            mixture, points = proposal.marginal(kept).spread_out(len(rows), rng)
            images[np.ix_(rows, kept)] = points
            log_volumes[rows] -= mixture.log_density(points)
    values = looked_up(images, warps.images, warps.knots)
    log_volumes -= (looked_up(values, warps.knots, warps.log_slopes) * drawn).sum(1)
    log_volumes[((images <= warps.images[:, 0]) | (images >= warps.images[:, -1])).any(1)] = -np.inf
    return FreshRows(values, images, log_volumes, dict(zip(atoms, cases[case].T, strict=True)))


def refocused(mixture: Mixture, focus: Focus | None, rows: FreshRows, weights: np.ndarray) -> Focus | None:
    """The moments of weighted rows. The fewer they are worth, the more it is the last focus, at half its size."""
    weights = weights * np.all([atom == 0 for atom in rows.atoms.values()], 0)
    if not weights.sum() > 1e-3:
        return focus
    weights = weights / weights.sum()
    mean, worth, inertia = weights @ rows.images, 1 / (weights @ weights), len(rows.images.T) + 2
    seen = (weights * (rows.images - mean).T) @ (rows.images - mean)
    last = mixture.moments()[1] if focus is None else focus.covariance
    return Focus(mean, (worth * seen + inertia * last / 4) / (worth + inertia))
