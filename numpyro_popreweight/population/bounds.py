"""Samples that were rounded onto a bound, where the population or the default prior may be infinite."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from ..catalog.tables import Table
from ..compiler.stages import Arrays
from ..compiler.tracing import precision
from ..kernel.interface import LogDensity, log_density_at
from ..kernel.rows import for_each_row

_NEAR, _NEAREST = 1e-4, 1e-10  # As shares of the way to where values stop rounding to the bound.
_GOLDEN = (5**0.5 - 1) / 2
_MOST_FOR_A_VECTOR = 1e-3  # So that it stays close to a constraint, such as the simplex.


def moved_inward(
    table: Table, parameters: Collection[str], bounds: np.ndarray, share: float | np.ndarray = 0.5
) -> Table:
    """Those columns that have their least or greatest value on one of these bounds, with such values moved inward.

    They go this share of the way, which may differ by row, to the middle of the gap before the next value.
    """
    moved = {}
    for name in parameters:
        column = table[name]
        if column.dtype.kind != "f" or not (_ends(column) == bounds.astype(column.dtype)).any():
            continue
        if not (column % 1).any():
            continue
        values = np.unique(column[np.isfinite(column)]).astype(float)
        moved[name] = column.astype(float)
        for end, neighbour in (values[:2], values[:-3:-1]) if len(values) > 1 else ():
            for bound in bounds[bounds.astype(column.dtype) == end][:1]:
                most = np.inf if column.ndim == 1 else _MOST_FOR_A_VECTOR
                step = np.clip((neighbour - end) / 2, -most, most)
                moved[name] = np.where(
                    column == end, bound + np.reshape(share, (-1, *[1] * (column.ndim - 1))) * step, moved[name]
                )
    return moved


def off_bounds(
    table: Table,
    parameters: Sequence[str],
    bounds: np.ndarray,
    log_prior: Callable[[Table], np.ndarray],
    log_population: Callable[[Table], np.ndarray],
    vanishing_too: bool,
) -> Table:
    """The table to compute weights from. A row on a bound is moved inward if a density diverges towards that bound.

    ``log_population`` is by row and hyper draw. ``vanishing_too`` is for a fit, which may yet reach draws that diverge.
    """
    if not (moved := moved_inward(table, parameters, bounds)):
        return table
    near, nearest = (moved_inward(table, parameters, bounds, share) for share in (_NEAR, _NEAREST))
    on_bound = [(abs(x - table[name]) > 0).reshape(len(x), -1).any(1) for name, x in moved.items()]
    rows = np.flatnonzero(np.any(on_bound, axis=0))
    on, at_near, at_nearest, off = (
        log_population({name: x[rows] for name, x in (table | t).items()}) for t in ({}, near, nearest, moved)
    )
    with np.errstate(invalid="ignore"):
        power_law = abs(at_nearest - at_near) > 0.01 if vanishing_too else at_nearest - at_near > 0.01
    singular = (~np.isfinite(on) & np.isfinite(off) & power_law).any(1) | (log_prior(table)[rows] == np.inf)
    removable = (np.isnan(on) & np.isfinite(at_nearest)).any(1)  # As 0 × log 0 is.
    # The rows are spread as they were before rounding: by the default prior, which is a power law so near the bound.
    with np.errstate(invalid="ignore"):
        power = (log_prior(table | nearest) - log_prior(table | near))[rows] / np.log(_NEAREST / _NEAR)
    shares = np.zeros(len(next(iter(table.values()))))
    shares[rows] = ((0.5 + _GOLDEN * np.arange(len(rows))) % 1) ** (1 / (1 + np.nan_to_num(power).clip(-0.99, 10)))
    moved, result = moved_inward(table, parameters, bounds, shares.clip(_NEAREST)), dict(table)
    for name in moved:
        result[name] = table[name].astype(float)
        result[name][rows[removable]] = nearest[name][rows[removable]]
        result[name][rows[singular]] = moved[name][rows[singular]]
    return result


def log_densities(density: LogDensity, table: Table, covariates: Table, hyper: Table) -> np.ndarray:
    """By row and hyper draw."""
    size, draws = len(next(iter(table.values()))), max(map(len, hyper.values()), default=1)
    columns = {name: table[name].astype(x.dtype) for name, x in density.columns.items()}
    shared = covariates, {name: hyper[name].astype(x.dtype) for name, x in density.hyper.items()}, np.arange(draws)
    with precision(density.dtype):
        return for_each_row(_at_row, density, columns, size, 64 * density.pair_size, shared)[0]


def _at_row(density: LogDensity, row: Arrays, covariates: Arrays, hyper: Arrays, draws: Array) -> tuple[Array]:
    at = partial(log_density_at, density, row, covariates)
    return (jax.lax.map(lambda draw: at(draw[0]), (hyper, draws)),)


def _ends(column: np.ndarray) -> np.ndarray:
    return np.array([[np.fmin.reduce(column, None)], [np.fmax.reduce(column, None)]])
