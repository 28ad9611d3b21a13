"""Gathering the events' results into the three groups that `reweight` adds."""

from typing import Any

import numpy as np
import xarray as xr

from ..catalog.catalog import Catalog
from ..catalog.events import Form
from ..catalog.tables import Table
from ..errors import InputError
from ..inference_data import SAMPLE_DIMS, Groups, dataset_of
from ..numerics.memory import available_bytes
from ..results.groups import DRAWS, FIGURES, NO_DIGEST, STATS, allocate, put, storable, stored_name
from .per_event import Reweighted

_STATS = {"index": np.int32, "hyper_draw": np.int32, "log_evidence": np.float64, "ess": np.float64}


class Collector:
    """The output arrays, filled one event at a time. They are indexed by event, then by flat draw."""

    def __init__(self, catalog: Catalog, columns: list[str], count: int, derived_bytes: int) -> None:
        forms = {name: catalog.forms[name] for name in columns}
        stats = {name: Form((), np.dtype(dtype)) for name, dtype in _STATS.items()}
        self._starts = np.cumsum([0, *(event.size for event in catalog.events.values())])
        per_draw = derived_bytes + sum(np.empty(*form).nbytes for form in (*forms.values(), *stats.values()))
        _refuse_if_too_large(len(catalog), count, per_draw, int(self._starts[-1]))
        self._names = catalog.names
        self.draws, self.stats = (allocate(x, len(catalog), count) for x in (forms, stats))
        self._weights = np.empty(self._starts[-1])
        self._figures: list[dict[str, Any]] = []
        self._moments: list[dict[str, np.ndarray]] = []
        self._digests: list[dict[str, int]] = []

    def add(self, position: int, result: Reweighted) -> None:
        """Store the next event."""
        put(self.draws, position, result.draws)
        put(self.stats, position, result.stats)
        self._weights[self._starts[position] : self._starts[position + 1]] = result.weights
        self._figures.append(result.figures)
        self._moments.append(result.moments)
        self._digests.append(result.digests)

    def figure(self, name: str) -> np.ndarray:
        """One figure for each event."""
        return np.array([figures[name] for figures in self._figures])

    def groups(
        self, posterior: xr.Dataset, catalog_wide: Table, parameters: list[str], attrs: dict[str, Any]
    ) -> Groups:
        """Label the arrays. ``catalog_wide`` holds any derived sites that have no event axis."""
        shape = tuple(posterior.sizes[dim] for dim in SAMPLE_DIMS)
        coords = {
            name: x.variable for name, x in posterior.coords.items() if x.dims and set(x.dims) <= set(SAMPLE_DIMS)
        }

        def labelled(arrays: Table) -> xr.Dataset:
            by_draw = {name: np.moveaxis(x.reshape(len(x), *shape, *x.shape[2:]), 0, 2) for name, x in arrays.items()}
            return dataset_of(by_draw, (*SAMPLE_DIMS, "event"), event=self._names).assign_coords(coords)

        empty = self.stats["index"] < 0
        draws = labelled({stored_name(name): _blanked(storable(x), empty) for name, x in self.draws.items()})
        wide = {
            name: _blanked(storable(x), empty.any(0)).reshape(*shape, *x.shape[1:]) for name, x in catalog_wide.items()
        }
        if wide:
            draws = draws.merge(dataset_of(wide).assign_coords(coords), compat="override")
        columns = list(dict.fromkeys(name for digests in self._digests for name in digests))
        digests = np.array([[digests.get(name, NO_DIGEST) for name in columns] for digests in self._digests], np.int64)
        figures = xr.Dataset(
            {"weight": ("sample", self._weights), "digest": (("event", "column"), digests)}
            | {name: ("event", self.figure(name)) for name in self._figures[0]}
            | {name: (("event", "parameter"), [x[name] for x in self._moments]) for name in self._moments[0]},
            {"event": self._names, "parameter": parameters, "column": columns},
            attrs,
        )
        return {DRAWS: draws, STATS: labelled(self.stats), FIGURES: figures}


def _blanked(array: np.ndarray, empty: np.ndarray) -> np.ndarray:
    if empty.any():
        array = array.astype(np.result_type(array, np.float32), copy=False)
        array[empty] = np.nan
    return array


def _refuse_if_too_large(events: int, count: int, bytes_per_draw: int, rows: int) -> None:
    needed, available = events * count * bytes_per_draw + 8 * rows, available_bytes()
    if needed > available:
        raise InputError(
            f"The result would take {needed / 1e9:,.1f} GB ({events:,} events × {count:,} draws × {bytes_per_draw:,} "
            f"bytes, and 8 bytes a sample), but {available / 1e9:,.1f} GB of memory is free. Thin the posterior, as in "
            f"idata.isel(draw=slice(None, None, {-(-2 * needed // available)})), keep fewer columns with columns=, "
            "or take the events in parts with catalog.select."
        )
