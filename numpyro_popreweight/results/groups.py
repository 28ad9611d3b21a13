"""The three groups that `reweight` adds: how they are laid out, and how to read them back."""

from collections.abc import Callable, Iterator

import numpy as np
import xarray as xr

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.events import Event, Form
from ..catalog.tables import Table
from ..errors import InputError, case_hint, listing
from ..inference_data import SAMPLE_DIMS, Result, dataset_of, group
from ..numerics.streams import RngKey, seed_of, stream

DRAWS, STATS, FIGURES = "posterior_reweighted", "sample_stats_posterior_reweighted", "reweighting"
# What format 1 lacks: a variable with the same dimensions, and the value that flags nothing.
_NEW = {
    "redundancy": ("marginal_ess", 1.0),
    "share_inside": ("marginal_ess", 1.0),
    "tail_probability": ("marginal_ess", 0.5),
    "beyond_edge": ("mean", 0.0),
    "smoothed": ("in_fit", 0),
}
NO_DIGEST = -1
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


class MarginalWeights(dict[str, np.ndarray]):
    """Weights by event."""

    smoothed: list[str]
    """The events whose weights only approximate their draws."""


def smoothed_events(idata: Result) -> list[str]:
    """The events whose draws come from a fitted density."""
    figures = figures_of(idata)
    return [str(name) for name in figures["event"].values[figures["smoothed"].values > 0]]


def weights(idata: Result) -> MarginalWeights:
    """Each event's marginal weights, which sum to one, in the order of its rows.

    They are the weights of each hyper draw, normalised and then averaged (Callister 2021, Eq. 4). A smoothed
    event's draws are no rows. Its weights are those of the nearest rows, tilted to give the draws' means as far as the
    rows reach; their spread is too wide.

    Parameters
    ----------
    idata
        A result of `reweight`.

    Returns
    -------
    dict
        By event, an array with one weight for each row. The attribute ``smoothed`` lists such events.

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
    found = MarginalWeights(zip(map(str, figures["event"].values), parts, strict=True))
    found.smoothed = smoothed_events(idata)
    return found


def resample(idata: Result, catalog: Catalog, num_samples: int, rng_key: RngKey = 0) -> xr.Dataset:
    """Draw rows of each event by its marginal weights, with replacement.

    These draws are independent between events. For statements about several events at once, and for derived sites,
    use ``posterior_reweighted``. A smoothed event's are taken from there.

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
        The catalog's columns, with dimensions ``(event, sample)``. The coordinate ``smoothed`` marks such events.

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
    seed, derived, smoothed = seed_of(rng_key), derived_names(idata), smoothed_events(idata)
    catalog = _as_reweighted(idata, catalog)
    forms = {name: form for name, form in catalog.forms.items() if name not in derived}
    drawn = allocate(forms, len(catalog), num_samples)
    for position, (event, table, marginal) in enumerate(weighted_tables(idata, catalog)):
        if np.isnan(marginal).any():
            raise InputError(f"Event {event.name!r} has no weight at any hyper draw. Leave it out with catalog.select.")
        rng, columns = stream(seed, "resample", event.name), [column for column in forms if column in event.forms]
        if event.name in smoothed:
            table = smoothed_table(idata, event.name, {column: table[column] for column in columns})
            marginal = np.full(size := len(table[columns[0]]), 1 / size)
        rows = rng.choice(len(marginal), num_samples, p=marginal)
        put(drawn, position, {column: table[column][rows] for column in columns})
    found = dataset_of(
        {stored_name(n): storable(x) for n, x in drawn.items()}, ("event", "sample"), event=catalog.names
    )
    return found.assign_coords(smoothed=("event", np.isin(catalog.names, smoothed)))


def smoothed_table(idata: Result, name: str, table: Table) -> Table:
    """A smoothed event's draws of these columns of its table. One that was not stored comes from the nearest rows."""
    draws, index = group(idata, DRAWS).sel(event=name), group(idata, STATS)["index"].sel(event=name).values.ravel()
    stored = {
        n: draws[stored_name(n)].values.reshape(-1, *x.shape[1:]) for n, x in table.items() if stored_name(n) in draws
    }
    return {n: stored.get(n, x[index])[index >= 0] for n, x in table.items()}


def weighted_tables(idata: Result, catalog: Catalog) -> Iterator[tuple[Event, Table, np.ndarray]]:
    """Each event of the catalog with its table and marginal weights, checked to be the rows that were reweighted."""
    marginal, catalog = weights(idata), _as_reweighted(idata, catalog)
    if unknown := [name for name in catalog if name not in marginal]:
        raise InputError(f"Event {listing(unknown)} was not reweighted. Pass the catalog that reweight was given.")
    changed_columns = _by_digest(idata) if "digest" in group(idata, FIGURES) else _by_first_draws(idata)
    parameters = {label.partition("[")[0] for label in parameters_of(idata)} & set(group(idata, DRAWS))
    for name, event in catalog.events.items():
        table = catalog[name]
        if missing := sorted(parameters - table.keys()):
            raise InputError(
                f"Event {name!r} has no column {listing(missing)}. Pass the same catalog.{case_hint(missing, table)}"
            )
        changed = list(table) if len(marginal[name]) != event.size else changed_columns(event, table)
        if changed:
            raise InputError(
                f"Event {name!r} does not have the rows that were reweighted: {listing(changed)} has changed. "
                "Pass the same catalog, or reweight again."
            )
        yield event, table, marginal[name]


def _as_reweighted(idata: Result, catalog: Catalog) -> Catalog:
    """The catalog with the samples' own weights as `reweight` took them."""
    check_catalog(catalog)
    return catalog._settled(catalog._may_have_weights.difference(_sample_weights(idata)))


def _sample_weights(idata: Result) -> list[str]:
    return group(idata, FIGURES).attrs.get("sample_weights", "").splitlines()


def _by_digest(idata: Result) -> Callable[[Event, Table], list[str]]:
    digest = group(idata, FIGURES)["digest"]
    columns, needed = digest["column"].values.tolist(), _sample_weights(idata)
    stored = dict(zip(map(str, digest["event"].values), digest.values.tolist(), strict=True))

    def changed(event: Event, table: Table) -> list[str]:
        now = event.digests(table, columns)
        pairs = zip(columns, stored[event.name], strict=True)
        return [name for name, x in pairs if x not in (NO_DIGEST, now.get(name, None if name in needed else x))]

    return changed


def _by_first_draws(idata: Result) -> Callable[[Event, Table], list[str]]:
    """Format 1 has no digests, so only the rows that were drawn can be compared."""
    few, derived = {"chain": 0, "draw": slice(4)}, derived_names(idata)
    draws = group(idata, DRAWS).isel(few).transpose("event", ...)
    index = dict(zip(map(str, draws["event"].values), group(idata, STATS)["index"].isel(few).values.T, strict=True))
    drawn = {str(c): dict(zip(index, x.values, strict=True)) for c, x in draws.items() if c not in derived}

    def changed(event: Event, table: Table) -> list[str]:
        rows = index[event.name]
        return [
            name
            for name, values in drawn.items()
            if name in event.forms
            and not np.array_equal(table[name][rows][rows >= 0], values[event.name][rows >= 0], equal_nan=True)
        ]

    return changed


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
