"""The three groups that `reweight` adds: how they are laid out, and how to read them back."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.events import Form
from ..catalog.tables import Table
from ..errors import InputError, listing
from ..inference_data import SAMPLE_DIMS, Result, dataset_of, group
from ..numerics.streams import RngKey, seed_of, stream

DRAWS, STATS, FIGURES = "posterior_reweighted", "sample_stats_posterior_reweighted", "reweighting"
# What format 1 lacks: a variable with the same dimensions, and the value that flags nothing.
_NEW = {
    "redundancy": ("marginal_ess", 1.0),
    "share_inside": ("marginal_ess", 1.0),
    "tail_probability": ("marginal_ess", 0.5),
    "beyond_edge": ("mean", 0.0),
}
_DIMS = (*SAMPLE_DIMS, "event", "sample")


def figures_of(idata: Result) -> xr.Dataset:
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
    return figures.assign(
        {name: xr.full_like(figures[like], x) for name, (like, x) in _NEW.items() if name not in figures}
    )


def weights(idata: Result) -> dict[str, np.ndarray]:
    """Each event's marginal weights, which sum to one, in the order of its rows.

    They are the weights of each hyper draw, normalised and then averaged (Callister 2021, Eq. 4).

    Parameters
    ----------
    idata
        A result of `reweight`.

    Returns
    -------
    dict
        By event, an array with one weight for each row.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.BetaBinomial(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> mean = pr.weights(idata)["event_0"] @ catalog["event_0"]["theta"]
    >>> round(float(mean), 2), round(float(problem.exact()["mean"].iloc[0]), 2)
    (0.5, 0.5)
    """
    figures = figures_of(idata)
    sizes = figures["num_samples"].values
    parts = np.split(figures["weight"].values.copy(), np.cumsum(sizes)[:-1])
    return dict(zip(map(str, figures["event"].values), parts, strict=True))


def resample(idata: Result, catalog: Catalog, num_samples: int, rng_key: RngKey = 0) -> xr.Dataset:
    """Draw rows of each event by its marginal weights, with replacement.

    These draws are independent between events. For statements about several events at once, and for derived sites,
    use ``posterior_reweighted``.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    num_samples
        The rows to draw for each event.
    rng_key
        As in `reweight`.

    Returns
    -------
    Dataset
        The catalog's columns, with dimensions ``(event, sample)``.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> dict(pr.resample(idata, catalog, 500)["theta"].sizes)
    {'event': 3, 'sample': 500}
    """
    if not isinstance(num_samples, int | np.integer) or num_samples < 1:
        raise InputError(f"num_samples must be a positive integer, not {num_samples!r}.")
    seed, derived = seed_of(rng_key), derived_names(idata)
    check_catalog(catalog)
    forms = {name: form for name, form in catalog.forms.items() if name not in derived}
    drawn = allocate(forms, len(catalog), num_samples)
    for position, (name, table, marginal) in enumerate(weighted_tables(idata, catalog)):
        if np.isnan(marginal).any():
            raise InputError(f"Event {name!r} has no weight at any hyper draw. Leave it out with catalog.select.")
        rows = stream(seed, "resample", name).choice(len(marginal), num_samples, p=marginal)
        put(drawn, position, {column: table[column][rows] for column in forms if column in catalog.events[name].forms})
    return dataset_of({stored_name(n): storable(x) for n, x in drawn.items()}, ("event", "sample"), event=catalog.names)


def weighted_tables(idata: Result, catalog: Catalog) -> Iterator[tuple[str, Table, np.ndarray]]:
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


def derived_names(idata: Result) -> list[str]:
    """The variables that come from the model's deterministic sites, not from columns."""
    return [name for name in group(idata, FIGURES).attrs["derived"].split("\n") if name]


def stored_name(column: str) -> str:
    """A column keeps its name unless a dimension has it."""
    return f"original_{column}" if column in _DIMS else column


def allocate(forms: dict[str, Form], events: int, count: int) -> Table:
    """Empty columns by event and draw."""
    return {name: np.empty((events, count, *form.shape), form.dtype) for name, form in forms.items()}


def put(arrays: Table, position: int, values: Table) -> None:
    """Fill in one event, with NaN for the columns that it lacks."""
    for name, array in arrays.items():
        array[position] = values.get(name, np.nan)


def storable(array: np.ndarray) -> np.ndarray:
    """Booleans as integers, which ArviZ can summarise."""
    return array.view(np.int8) if array.dtype == bool else array


def parameters_of(idata: Result) -> list[str]:
    """The numbers that the population models."""
    return [str(name) for name in figures_of(idata)["parameter"].values]
