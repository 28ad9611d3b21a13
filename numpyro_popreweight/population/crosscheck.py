"""Trying a population on the user's own samples, which also chooses between its compiled and its plain density."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..compiler.tracing import TRACING
from ..errors import InputError, warn
from ..kernel.agreement import DRAWS, EVENTS, ROWS, Probe, on_probe, rounding
from ..kernel.executables import compiled
from ..kernel.interface import LogDensity
from ..results.groups import allocate, put
from .core import Population
from .density import BorrowedPopulation

_TRIAL_DRAWS = 64


def with_trial_draws(population: Population, hyper: Table) -> Population:
    """The population with a few telling hyper draws."""
    used = {name: hyper[name] for name in population.plain.hyper}
    draws = _telling_rows(used, max(map(len, used.values()), default=1), _TRIAL_DRAWS)
    return replace(population, trial_draws={name: x[draws] for name, x in used.items()})


def checked(
    population: Population, catalog: Catalog, hyper: Table, compare: Callable[[LogDensity, LogDensity, Probe], str]
) -> Population:
    """The population as it is, or on the plain path if ``compare(compiled, plain, probe)`` finds fault or fails."""
    probe = _probe(population, catalog, hyper)
    ranges = {name: (x.min(), x.max()) for name, x in probe.columns.items()}
    population = replace(population, ranges=ranges).pinning(list(_on_other_curves(population, catalog)))
    if population.graph is None:
        population.check_independence(catalog, probe.hyper)
        _try_plainly(population, probe)
        reason = "the compiler cannot follow one event through the plate. A model of one event would not need that"
    else:
        try:
            reason = compare(population.density, population.plain, probe)
        except Exception as error:
            _try_plainly(population, probe)
            reason = f"compiling it failed with {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    if isinstance(population, BorrowedPopulation):
        _check_original(population, probe, hyper)
    if not reason:
        return population
    warn(f"The population is evaluated as it is written, which is right but slower, because {reason}.")
    return replace(population, graph=None)


def _try_plainly(population: Population, probe: Probe) -> None:
    """Show a fault of the user's own function as what it is."""
    with TRACING:
        jax.eval_shape(partial(on_probe, densities=(population.plain,), gradients=False), probe)
        try:
            jax.eval_shape(partial(on_probe, densities=(population.plain,), gradients=population.for_fit), probe)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"A fit needs the population's gradient, which JAX cannot take: {error}") from error


def _check_original(population: BorrowedPopulation, probe: Probe, hyper: Table) -> None:
    """Refuse a density that is not the one which its own library computes."""
    plain = population.plain
    ((ours, _),) = compiled(on_probe, probe, optimise=False, strict=True, densities=(plain,), gradients=False)(probe)
    rows = {name: np.repeat(x, ROWS, axis=0) for name, x in probe.covariates.items()}
    rows |= {name: x.reshape(EVENTS * ROWS, *x.shape[2:]) for name, x in probe.columns.items()}
    with TRACING:  # Another thread's trace would switch the library's backend.
        original = population.original(rows)
    # Libraries differ in their special functions by more than rounding, and in where a product underflows.
    tolerance, floor = max(rounding(plain.dtype), 1e-4), float(np.finfo(plain.dtype).tiny) ** 0.5
    draws, failures = dict(zip(probe.draws.tolist(), np.asarray(ours, float), strict=True)), []
    for draw, log_density in draws.items():
        values = {name: x[draw].copy() if x.ndim > 1 else x[draw].item() for name, x in hyper.items()}
        with TRACING, np.errstate(all="ignore"):
            try:
                expected = original(values)
            except (ValueError, KeyError, ArithmeticError) as error:
                failures.append(f"at hyper draw {draw}, with {type(error).__name__}: {error}")
                continue
            found, expected = np.exp(log_density.ravel()), np.asarray(expected, float).ravel()
        if (wrong := ~np.isclose(found, expected, rtol=tolerance, atol=floor, equal_nan=True)).any():
            row = ", ".join(f"{name} = {x[wrong.argmax()]}" for name, x in rows.items())
            raise InputError(
                f"The model's own `prob` gives {expected[wrong][0]:.6g} at {row} and hyper draw {draw}, but traced by "
                f"JAX it gives {found[wrong][0]:.6g}. It may keep something between calls, such as a spline's nodes, "
                "which must be the same in every draw; or it may depend on the backend. Write it as a Density."
            )
    # A hyperprior may reach values that the library rejects, and that a fit will leave. A posterior may not.
    if len(failures) >= (len(draws) if population.for_fit else 1):
        raise InputError(f"The model's own `prob` fails {failures[0]}")


def _on_other_curves(population: Population, catalog: Catalog) -> Iterator[str]:
    """The deterministic sites that do not give the values of the columns that they are named like."""
    derived = {name: node for name, node in population.derived.items() if name in catalog.forms}
    if not (names := [*derived, *population.constants]):
        return
    forms, tables = {name: catalog.forms[name] for name in (*population.parameters, *names)}, catalog.events.values()
    rows = allocate(forms, len(catalog), ROWS)
    for position, event in enumerate(tables):
        table = event.table()
        put(rows, position, {name: table[name][_spread(event.size, ROWS)] for name in forms if name in table})
    rows = {name: x.swapaxes(0, 1) for name, x in rows.items()}
    computed = replace(population, derived=derived).derive(rows, {}, catalog.covariates) if derived else {}
    for name, values in (computed | population.constants).items():
        measured = rows[name].astype(float)
        slack = 0.02 * measured.std(0) + 1e-4 * abs(measured)
        values = values.reshape(measured.shape) if values.size == measured.size else values
        if values.shape not in (measured.shape, measured.shape[2:]) or (abs(values - measured) > slack).any():
            if name in population.namesakes:
                yield name
                continue
            raise InputError(
                f"The deterministic site {name!r} does not give the values in the column {name!r}, so that column "
                "holds information which would be lost. If it is a measurement, give the site a spread: "
                f"numpyro.sample({name!r}, dist.Normal(value, scatter)). If it is something else, rename one."
            )


def _probe(population: Population, catalog: Catalog, hyper: Table) -> Probe:
    plain, events = population.plain, list(catalog.events.values())

    @cache
    def rows_of(position: int) -> tuple[Table, Table]:
        event = events[position]
        covariates = population.covariates(event.covariates, position, plain)
        columns = population.samples(event, covariates, plain).columns
        rows = _telling_rows(columns, event.size, ROWS)
        return {name: x[rows] for name, x in columns.items()}, covariates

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
