"""The three groups that `reweight` adds: how they are laid out, and how to read them back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import xarray as xr

from .catalog import Catalog, check_catalog
from .errors import InputError, listing
from .events import Form
from .inference_data import SAMPLE_DIMS, Groups, dataset_of, group
from .per_event import Reweighted
from .randomness import seed_of, stream
from .tables import Table

DRAWS, STATS, FIGURES = "posterior_reweighted", "sample_stats_posterior_reweighted", "reweighting"
_STATS = {"index": np.int32, "hyper_draw": np.int32, "log_evidence": np.float64, "ess": np.float64}
_DIMS = (*SAMPLE_DIMS, "event", "sample")


class Collector:
    """The output arrays, filled one event at a time. They are indexed by event, then by flat draw."""

    def __init__(self, catalog: Catalog, columns: list[str], count: int, derived_bytes: int) -> None:
        forms = {name: catalog.forms[name] for name in columns}
        stats = {name: Form((), np.dtype(dtype)) for name, dtype in _STATS.items()}
        self._starts = np.cumsum([0, *(event.size for event in catalog.events.values())])
        per_draw = derived_bytes + sum(np.empty(*form).nbytes for form in (*forms.values(), *stats.values()))
        _refuse_if_too_large(len(catalog), count, per_draw, int(self._starts[-1]))
        self._names = catalog.names
        self.draws, self.stats = (_allocate(x, len(catalog), count) for x in (forms, stats))
        self._weights = np.empty(self._starts[-1])
        self._figures: list[dict[str, Any]] = []
        self._moments: list[dict[str, np.ndarray]] = []

    def add(self, position: int, result: Reweighted) -> None:
        """Store the next event."""
        _put(self.draws, position, result.draws)
        _put(self.stats, position, result.stats)
        self._weights[self._starts[position] : self._starts[position + 1]] = result.weights
        self._figures.append(result.figures)
        self._moments.append(result.moments)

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
        draws = labelled({stored_name(name): _blanked(_storable(x), empty) for name, x in self.draws.items()})
        wide = {
            name: _blanked(_storable(x), empty.any(0)).reshape(*shape, *x.shape[1:]) for name, x in catalog_wide.items()
        }
        if wide:
            draws = draws.merge(dataset_of(wide).assign_coords(coords), compat="override")
        figures = xr.Dataset(
            {"weight": ("sample", self._weights)}
            | {name: ("event", self.figure(name)) for name in self._figures[0]}
            | {name: (("event", "parameter"), [x[name] for x in self._moments]) for name in self._moments[0]},
            {"event": self._names, "parameter": parameters},
            attrs,
        )
        return {DRAWS: draws, STATS: labelled(self.stats), FIGURES: figures}


def figures_of(idata: Any) -> xr.Dataset:
    """The ``reweighting`` group, if it still describes the draws beside it."""
    figures, sizes = group(idata, FIGURES), group(idata, STATS).sizes
    if "event" not in sizes or figures["num_samples"].sum() != figures.sizes["sample"]:
        raise InputError(
            "The result was cut to some events, which loses track of their weights. Use it whole, with catalog.select."
        )
    if sizes.get("chain", 0) * sizes.get("draw", 0) != figures.attrs["num_draws"]:
        raise InputError(
            "The result was cut to some chains or draws, but its marginal weights are averages over all of them. "
            "Pass the cut result to reweight again."
        )
    return figures


def weights(idata: Any) -> dict[str, np.ndarray]:
    """Each event's marginal weights, which sum to one, in the order of its rows.

    They are the weights of each hyper draw, normalised and then averaged (Callister 2021, Eq. 4).
    """
    figures = figures_of(idata)
    sizes = figures["num_samples"].values
    parts = np.split(figures["weight"].values.copy(), np.cumsum(sizes)[:-1])
    return dict(zip(map(str, figures["event"].values), parts, strict=True))


def resample(idata: Any, catalog: Catalog, num_samples: int, rng_key: Any = 0) -> xr.Dataset:
    """Draw rows of each event by its marginal weights, with replacement.

    Returns a Dataset with dimensions ``(event, sample)``. These draws are independent between events. For
    statements about several events at once, and for derived sites, use ``posterior_reweighted``.
    """
    if not isinstance(num_samples, int | np.integer) or num_samples < 1:
        raise InputError(f"num_samples must be a positive integer, not {num_samples!r}.")
    seed, derived = seed_of(rng_key), derived_names(idata)
    check_catalog(catalog)
    forms = {name: form for name, form in catalog.forms.items() if name not in derived}
    drawn = _allocate(forms, len(catalog), num_samples)
    for position, (name, table, marginal) in enumerate(weighted_tables(idata, catalog)):
        if np.isnan(marginal).any():
            raise InputError(f"Event {name!r} has no weight at any hyper draw. Leave it out with catalog.select.")
        rows = stream(seed, "resample", name).choice(len(marginal), num_samples, p=marginal)
        _put(drawn, position, {column: table[column][rows] for column in forms if column in catalog.events[name].forms})
    return dataset_of(
        {stored_name(n): _storable(x) for n, x in drawn.items()}, ("event", "sample"), event=catalog.names
    )


def weighted_tables(idata: Any, catalog: Catalog) -> Iterator[tuple[str, Table, np.ndarray]]:
    """Each event of the catalog with its table and marginal weights, checked to be the rows that were reweighted."""
    check_catalog(catalog)
    marginal, derived = weights(idata), derived_names(idata)
    if unknown := [name for name in catalog if name not in marginal]:
        raise InputError(f"Event {listing(unknown)} was not reweighted. Pass the catalog that reweight was given.")
    few = {"chain": 0, "draw": slice(4)}
    draws = group(idata, DRAWS).isel(few).transpose("event", ...)
    index = dict(zip(map(str, draws["event"].values), group(idata, STATS)["index"].isel(few).values.T, strict=True))
    drawn = {str(c): dict(zip(index, x.values, strict=True)) for c, x in draws.items() if c not in derived}
    for name in catalog:
        table, rows = catalog[name], index[name]
        same = len(marginal[name]) == catalog.events[name].size and all(
            np.array_equal(table[column][rows][rows >= 0], values[name][rows >= 0], equal_nan=True)
            for column, values in drawn.items()
            if column in catalog.events[name].forms
        )
        if not same:
            raise InputError(f"Event {name!r} does not have the rows that were reweighted. Pass the same catalog.")
        yield name, table, marginal[name]


def derived_names(idata: Any) -> list[str]:
    """The variables that come from the model's deterministic sites, not from columns."""
    return [name for name in group(idata, FIGURES).attrs["derived"].split("\n") if name]


def stored_name(column: str) -> str:
    """A column keeps its name unless a dimension has it."""
    return f"original_{column}" if column in _DIMS else column


def _allocate(forms: dict[str, Form], events: int, count: int) -> Table:
    return {name: np.empty((events, count, *form.shape), form.dtype) for name, form in forms.items()}


def _put(arrays: Table, position: int, values: Table) -> None:
    for name, array in arrays.items():
        array[position] = values.get(name, np.nan)


def _storable(array: np.ndarray) -> np.ndarray:
    return array.view(np.int8) if array.dtype == bool else array


def _blanked(array: np.ndarray, empty: np.ndarray) -> np.ndarray:
    if empty.any():
        array = array.astype(np.result_type(array, np.float32), copy=False)
        array[empty] = np.nan
    return array


def _refuse_if_too_large(events: int, count: int, bytes_per_draw: int, rows: int) -> None:
    needed, available = events * count * bytes_per_draw + 8 * rows, psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"The result would take {needed / 1e9:,.1f} GB ({events:,} events × {count:,} draws × {bytes_per_draw:,} "
            f"bytes, and 8 bytes a sample), but {available / 1e9:,.1f} GB of memory is free. Thin the posterior, as in "
            f"idata.isel(draw=slice(None, None, {-(-2 * needed // available)})), keep fewer columns with columns=, "
            "or take the events in parts with catalog.select."
        )
