"""What follows from the drawn rows: the derived sites."""

from typing import Any

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..compiler.graph import placeholders
from ..population.core import Population
from .collector import Collector


def add_derived(population: Population, collector: Collector, catalog: Catalog, hyper: Table, new: set[str]) -> Table:
    """Add the derived sites to the collector, and return those that belong to no one event."""
    if not population.derived:
        return {}

    def at(events: slice, draws: Any) -> Table:
        rows = {name: collector.draws[name][events].swapaxes(0, 1) for name in population.parameters}
        covariates = {name: x[events] for name, x in catalog.covariates.items()}
        return population.derive(rows, {name: hyper[name][draws] for name in needed}, covariates)

    needed = placeholders(population.derived, "hyper")
    values = at(slice(None), slice(None))
    per_event = {name: x.swapaxes(0, 1) for name, x in values.items() if name not in population.catalog_wide}
    for position in [i for i, name in enumerate(catalog) if name in new]:
        events = slice(None) if population.joint else slice(position, position + 1)
        own = at(events, collector.stats["hyper_draw"][position])
        for name, array in per_event.items():
            array[position] = own[name][:, position if population.joint else 0]
    collector.draws |= per_event
    # With a new event, the events of one draw do not share a Λ.
    return {} if new else {name: values[name] for name in population.catalog_wide}
