"""Choosing between the compiled density and the plain one, by comparing them on the user's own samples."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..errors import warn
from ..kernel.agreement import DRAWS, ROWS, Probe, disagreement, on_probe
from ..kernel.rows import padded
from .core import Population

_EVENTS = 4


def checked(population: Population, catalog: Catalog, hyper: Table, gradients: bool = False) -> Population:
    """The population as it is, or on the plain path if its compiled density cannot be trusted."""
    probe = _probe(population, catalog, hyper)
    if population.graph is None:
        population.check_independence(catalog, probe.hyper)
        reason = "the compiler cannot follow one event through the plate. A model of one event would not need that"
    else:
        reason = _objection(population, probe, gradients)
    if not reason:
        return population
    warn(f"The population is evaluated as it is written, which is right but slower, because {reason}.")
    return replace(population, graph=None)


def _objection(population: Population, probe: Probe, gradients: bool) -> str:
    try:
        return disagreement(population.density, population.plain, probe, gradients)
    except Exception as error:
        # A fault of the user's own function shows here, as itself.
        jax.eval_shape(partial(on_probe, population.plain, gradients=gradients), probe)
        return f"compiling it failed with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _probe(population: Population, catalog: Catalog, hyper: Table) -> Probe:
    plain, events, parts = population.plain, list(catalog.events.values()), []
    positions = _spread(len(events), min(len(events), _EVENTS))
    for position in positions:
        event = events[position]
        columns = population.samples(event, plain).columns
        rows = _telling_rows(columns, event.size, ROWS // len(positions))
        covariates = population.covariates(event.covariates, position, plain)
        by_row = {name: np.repeat(x[None], len(rows), 0) for name, x in covariates.items()}
        parts.append(({name: x[rows] for name, x in columns.items()}, by_row))
    columns, covariates = jax.tree.map(lambda *x: padded(np.concatenate(x), ROWS), *parts)
    used = {name: hyper[name] for name in plain.hyper}
    draws = _telling_rows(used, max(map(len, used.values()), default=1), DRAWS)
    return Probe(columns, covariates, {name: x[draws].astype(plain.hyper[name].dtype) for name, x in used.items()})


def _telling_rows(table: Table, size: int, count: int) -> np.ndarray:
    """Rows where a column is least or greatest, for up to three quarters of ``count``; the rest evenly spaced."""
    firsts = [x.reshape(size, -1)[:, 0] for x in table.values() if x.size]
    extremes = np.array([row for x in firsts for row in (x.argmin(), x.argmax())], int)
    extremes = extremes[_spread(len(extremes), min(len(extremes), 3 * count // 4))]
    return np.concatenate([extremes, _spread(size, count - len(extremes))])


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, count).round().astype(int)
