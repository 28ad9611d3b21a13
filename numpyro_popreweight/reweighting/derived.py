"""What follows from the drawn rows: the labels, and then the derived sites."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..compiler.graph import placeholders
from ..numerics.streams import stream
from ..population.core import Population
from ..population.labels import UNIFORM
from ..population.layout import POSITION
from .collector import Collector


def add_derived(
    population: Population, collector: Collector, catalog: Catalog, hyper: Table, new: set[str], seed: tuple[int, ...]
) -> Table:
    """Add the labels and derived sites to the collector, and return those sites that belong to no one event."""
    if not population.derived:
        return {}
    hyper_draws = {i: collector.stats["hyper_draw"][i] for i, name in enumerate(catalog) if name in new}
    if population.labels:
        rows = _rows_for_labels(population, catalog, collector, seed)
        drawing = replace(population, derived=population.labels.drawn(population.graph is not None), joint=False)
        collector.draws |= _at_each_pair(drawing, rows, catalog, hyper, hyper_draws)
    values = _at_each_pair(population, collector.draws, catalog, hyper, hyper_draws)
    collector.draws |= {name: x for name, x in values.items() if name not in population.catalog_wide}
    # With a new event, the events of one draw do not share a Λ.
    return {} if new else {name: values[name] for name in population.catalog_wide}


def _rows_for_labels(population: Population, catalog: Catalog, collector: Collector, seed: tuple[int, ...]) -> Table:
    """The drawn rows as they were weighed, which for one on a bound is not as it is stored; and a uniform for each."""
    events, smoothed = [], collector.figure("smoothed")
    for position, (event, rows) in enumerate(zip(catalog.events.values(), collector.stats["index"], strict=True)):
        columns = population.samples(event, population.covariates(event.covariates, position)).columns
        drawn = {
            name: collector.draws[name][position] if smoothed[position] else x[rows] for name, x in columns.items()
        }
        uniforms = stream(seed, "labels", event.name).random(len(rows))
        events.append(drawn | {UNIFORM: uniforms})
    return {name: np.stack([event[name] for event in events]) for name in events[0]}


def _at_each_pair(
    population: Population, rows: Table, catalog: Catalog, hyper: Table, hyper_draws: dict[int, np.ndarray]
) -> Table:
    """The derived sites by event and draw, like the rows. New events, by position, have hyper draws of their own."""
    needed, known = placeholders(population.derived, "hyper"), catalog.covariates | {POSITION: np.arange(len(catalog))}

    def at(events: slice, draws: Any) -> Table:
        columns = {name: x[events].swapaxes(0, 1) for name, x in rows.items()}
        covariates = {name: x[events] for name, x in known.items()}
        values = population.derive(columns, {name: hyper[name][draws] for name in needed}, covariates)
        return {name: x if name in population.catalog_wide else x.swapaxes(0, 1) for name, x in values.items()}

    values = at(slice(None), slice(None))
    for position, draws in hyper_draws.items():
        own = at(slice(None) if population.joint else slice(position, position + 1), draws)
        for name in values.keys() - population.catalog_wide:
            values[name][position] = own[name][position if population.joint else 0]
    return values
