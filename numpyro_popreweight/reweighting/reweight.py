"""`reweight`: each event's posterior given the fitted population."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
import xarray as xr
from jax.typing import DTypeLike

from ..catalog.catalog import Catalog, as_names, check_catalog
from ..catalog.events import Weights
from ..catalog.tables import Table, components
from ..compiler.graph import placeholders
from ..compiler.tracing import precision
from ..errors import InputError, listing
from ..inference_data import Fit, Result, container, flat_draws, groups_of, posterior_of, with_chains
from ..numerics.streams import RngKey, seed_of
from ..population.core import Population
from ..population.layout import POSITION
from ..population.model import Model, ModelFunction
from ..population.point import as_draws
from ..population.script import Script
from ..population.selection import ByScript, Selection, SelectionArgument
from ..population.smoother import Smooth, check_smooth
from ..results.diagnostics import warn_if_unreliable
from ..results.fit_record import Record, check_against_joint_fit, events_outside
from .collector import Collector
from .derived import add_derived
from .dispatch import calls_per_event, reweight_each
from .per_event import Reweighter, Task
from .script_record import script_groups
from .weighted_fit import possible_weights, resampled


def reweight(
    idata: Fit,
    model: ModelFunction,
    catalog: Catalog,
    *,
    rng_key: RngKey = 0,
    new_events: Sequence[str] | None = None,
    selection: SelectionArgument = None,
    dtype: DTypeLike = "float64",
    smooth: Smooth = "auto",
    on_empty: Literal["raise", "nan"] = "raise",
    executor: Executor | None = None,
    progress: bool | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    log_evidence: str | None = None,
    posterior_weights: Weights = None,
) -> Result:
    """Add each event's posterior given the population to a fit.

    For each hyper draw Λ, one of the event's samples θ is drawn with probability proportional to
    ``p(θ|Λ) / prior(θ)`` (Callister 2021, LIGO-T2100301). Together they are draws from the joint posterior.

    Parameters
    ----------
    idata
        The population's fit: an InferenceData, DataTree, ``MCMC`` or Dataset, or a DataFrame or dict of draws.
        A point estimate, as SVI's result or a dict of values, is repeated as 4,000 draws.
    model
        A NumPyro model, of one event or of a joint fit, or a `Density`. If the catalog's prior is `IN_MODEL`, it is
        a script that sums over the samples and calls ``numpyro.factor``.
    catalog
        The events.
    rng_key
        An int or a JAX key. An event's draws depend on it and on that event's name and samples, not on the others.
    new_events
        The events that the fit did not include. A result of `fit` knows this itself.
    selection
        Needed for new events only: `Injections`, a function from ``hyper`` to log ξ, or False if every event is
        detected. A result of `fit` has its own.
    dtype
        ``"float64"``, or the faster ``"float32"``. JAX's own setting is left as it is.
    smooth
        Whether a density fitted to an event's samples stands in for them, which gives it fresh draws. ``"auto"``
        follows a result of `fit`. Otherwise it smooths an event that `diagnose` would flag, if that proves better.
    on_empty
        What to do where none of an event's samples has any weight: ``"raise"``, or store ``"nan"``.
    executor
        Any ``concurrent.futures.Executor``, to spread the events over. The default is a thread for each core.
    progress
        Whether to show a progress bar. By default one appears after two seconds.
    model_args, model_kwargs
        Passed to the model.
    parameters
        The sites that are event parameters, if not all of those named like columns.
    columns
        The columns to store besides the parameters. The default is all.
    log_evidence
        The name of a variable in which your own fit stored log Z per event, to check the model and prior against.
    posterior_weights
        The name of a variable of the draws' own weights, or False if they count equally. By default one such as
        ``weights`` or ``logw`` is taken, unless the model uses that name. Weighted draws are resampled.

    Returns
    -------
    InferenceData or DataTree
        The input's groups, unchanged unless they had to be resampled, and ``posterior_reweighted``,
        ``sample_stats_posterior_reweighted`` and ``reweighting``.

    Raises
    ------
    InputError
        If the model cannot be read, a weight is not finite, or the model or prior is not the fitted one.

    Warns
    -----
    ReweightingWarning
        If some events cannot be trusted, for which `diagnose` has the figures, or if the fit cannot.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> idata["posterior_reweighted"]["theta"].dims
    ('chain', 'draw', 'event')
    """
    check_catalog(catalog)
    detection, given = Selection.of(selection), Model(model, model_args, model_kwargs, parameters)
    if on_empty not in ("raise", "nan"):
        raise InputError(f"on_empty must be 'raise' or 'nan', not {on_empty!r}.")
    dtype = getattr(dtype, "__name__", str(dtype))
    if dtype not in ("float64", "float32"):
        raise InputError(f"dtype must be 'float64' or 'float32', not {dtype!r}.")
    with precision(dtype):
        idata = as_draws(idata, given, catalog)
    seed, groups, posterior = seed_of(rng_key), groups_of(idata), posterior_of(idata)
    if (possible := possible_weights(groups, posterior_weights)) or catalog._may_have_weights:
        quantities = given.names(catalog, flat_draws(posterior))
        groups, catalog = resampled(groups, possible, posterior_weights, quantities, seed), catalog._settled(quantities)
        posterior = with_chains(groups["posterior"])
    count, hyper = posterior.sizes["chain"] * posterior.sizes["draw"], flat_draws(posterior)

    calls = calls_per_event([event.size for event in catalog.events.values()], count, executor)
    record = Record.of_fit(groups, posterior)
    ready = given.for_sweep(catalog, hyper, count, dtype, calls, follows_fit=record is not None)
    population = ready.value.population
    check_smooth(smooth, population)
    _check_posterior(population, posterior, hyper, catalog)
    stored = _stored_columns(population, catalog, columns)
    derived_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in population.derived.values())
    collector = Collector(catalog, stored, count, derived_bytes // (len(catalog) if population.joint else 1))

    new = events_outside(catalog.names, record, None if new_events is None else as_names(new_events))
    log_selection, is_recorded = None, False
    if isinstance(population, Script) and record is None:
        # A record of only some events would make the others seem new.
        is_recorded = population.has_every_event and population.log_selection is not None and len(new) < len(catalog)
        if is_recorded or new:
            log_selection = (ByScript() if selection is None else detection).at_draws(population, hyper, count)
    elif new:
        log_selection = (
            _recorded_selection(record, new) if selection is None else detection.at_draws(population, hyper, count)
        )
    choices = _smoothing(smooth, population, record, catalog.names)
    if log_evidence is not None:
        record = Record.of_variable(groups, log_evidence, [name for name in catalog if name not in new])

    tasks = [Task(event, i, name not in new, choices[i]) for i, (name, event) in enumerate(catalog.events.items())]
    needed = {name: hyper[name] for name in population.plain.hyper | placeholders(population.pinned, "hyper")}
    prepare = partial(Reweighter, ready, needed, count, seed, stored, on_empty == "nan", log_selection)
    for position, result in enumerate(reweight_each(prepare, tasks, count, executor, progress)):
        collector.add(position, result)
    if record is not None:
        record.check(catalog.names, new, collector.stats, collector.figure)
    for name in set(population.parameters) & hyper.keys() if POSITION in population.varies_by and not new else ():
        drawn, ess = collector.draws[name].swapaxes(0, 1), collector.figure("marginal_ess")
        check_against_joint_fit(population.by_event(name, hyper[name]), drawn, ess, np.array(catalog.names), name)

    with precision(dtype):
        catalog_wide = add_derived(population, collector, catalog, hyper, new, seed)
    labels = [label for name in population.parameters for label in components(name, catalog.forms[name].shape)]
    attrs = {
        "version": version("numpyro-popreweight"),
        "seed": " ".join(map(str, seed)),
        "model": given.name,
        "prior": catalog.priors,
        "sample_weights": "\n".join(sorted({event.weights for event in catalog.events.values() if event.weights})),
        "dtype": dtype,
        "num_draws": count,
        "had_selection": int(bool(selection)),
        "derived": "\n".join(population.derived),
    }
    if is_recorded and log_selection is not None:
        groups |= script_groups(groups, posterior, collector, catalog.names, log_selection)
    result = container(groups | collector.groups(posterior, catalog_wide, labels, attrs), like=idata)
    warn_if_unreliable(result)
    return result


def _check_posterior(population: Population, posterior: xr.Dataset, hyper: Table, catalog: Catalog) -> None:
    for name in population.plain.hyper | placeholders((population.derived, population.pinned), "hyper"):
        if np.isnan(hyper[name]).any():
            draw = np.argwhere(np.isnan(hyper[name]))[0, 0]
            raise InputError(f"The posterior's {name!r} is NaN, first at draw {draw}. Drop those draws, or refit.")
    for dim in posterior.dims if POSITION in population.varies_by else ():
        labels = [str(label) for label in posterior[dim].values]
        if labels != catalog.names and sorted(labels) == sorted(catalog.names) and dim not in ("chain", "draw"):
            raise InputError(
                f"The fit's {dim!r} dimension has the catalog's events in another order, and a joint model's plate "
                f"goes by position. Pass catalog.select(idata.posterior[{dim!r}].values)."
            )


def _smoothing(smooth: Smooth, population: Population, record: Record | None, names: list[str]) -> list[Smooth]:
    """What is to be done with each event."""
    if population.pinned or smooth != "auto":
        return [bool(smooth)] * len(names)
    if isinstance(population, Script):
        return [False] * len(names)
    return [record.smoothed.get(name, "auto") if record else "auto" for name in names]


def _stored_columns(population: Population, catalog: Catalog, columns: Sequence[str] | None) -> list[str]:
    wanted = list(catalog.forms) if columns is None else as_names(columns)
    if unknown := [name for name in wanted if name not in {*catalog.forms, *population.derived}]:
        raise InputError(f"columns= names {listing(unknown)}, but the numeric columns are {listing(catalog.forms)}.")
    needed = {*population.parameters, *placeholders(population.derived, "sample")}
    return [name for name in catalog.forms if name in needed.union(wanted) - population.derived.keys()]


def _recorded_selection(record: Record | None, new: set[str]) -> np.ndarray:
    if record is None or record.log_selection is None:
        raise InputError(
            f"Event {listing(sorted(new))} is not in the fit, so the selection function matters. Pass selection= "
            "as Injections or a function for log ξ, or selection=False if every event would be detected."
        )
    return record.log_selection
