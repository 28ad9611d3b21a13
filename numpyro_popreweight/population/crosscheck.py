"""Choosing between the compiled density and the plain one, by comparing them on the user's own samples."""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..errors import warn
from ..kernel.agreement import DRAWS, EVENTS, ROWS, Probe, on_probe
from ..kernel.interface import LogDensity
from .core import Population


def checked(
    population: Population, catalog: Catalog, hyper: Table, compare: Callable[[LogDensity, LogDensity, Probe], str]
) -> Population:
    """The population as it is, or on the plain path if ``compare(compiled, plain, probe)`` finds fault or fails."""
    probe = _probe(population, catalog, hyper)
    if population.graph is None:
        population.check_independence(catalog, probe.hyper)
        reason = "the compiler cannot follow one event through the plate. A model of one event would not need that"
    else:
        try:
            reason = compare(population.density, population.plain, probe)
        except Exception as error:
            # A fault of the user's own function shows here, as itself.
            jax.eval_shape(partial(on_probe, densities=(population.plain,), gradients=False), probe)
            reason = f"compiling it failed with {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    if not reason:
        return population
    warn(f"The population is evaluated as it is written, which is right but slower, because {reason}.")
    return replace(population, graph=None)


def _probe(population: Population, catalog: Catalog, hyper: Table) -> Probe:
    plain, events = population.plain, list(catalog.events.values())

    @cache
    def rows_of(position: int) -> tuple[Table, Table]:
        event = events[position]
        columns = population.samples(event, plain).columns
        rows = _telling_rows(columns, event.size, ROWS)
        return {name: x[rows] for name, x in columns.items()}, population.covariates(event.covariates, position, plain)

    columns, covariates = jax.tree.map(lambda *x: np.stack(x), *map(rows_of, _spread(len(events), EVENTS)))
    used = {name: hyper[name] for name in plain.hyper}
    draws = _telling_rows(used, max(map(len, used.values()), default=1), DRAWS)
    return Probe(
        columns, covariates, {name: x[draws].astype(plain.hyper[name].dtype) for name, x in used.items()}, draws
    )


def _telling_rows(table: Table, size: int, count: int) -> np.ndarray:
    """Rows where a column is least or greatest, for up to three quarters of ``count``; the rest evenly spaced."""
    firsts = [x.reshape(size, -1)[:, 0] for x in table.values() if x.size]
    extremes = np.array([row for x in firsts for row in (x.argmin(), x.argmax())], int)
    extremes = extremes[_spread(len(extremes), min(len(extremes), 3 * count // 4))]
    return np.concatenate([extremes, _spread(size, count - len(extremes))])


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, count).round().astype(int)
