"""`fit`: the hyperposterior, from the events' separate posteriors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ..catalog.catalog import Catalog, check_catalog
from ..compiler.tracing import precision
from ..errors import InputError, about, listing, warn
from ..inference_data import SAMPLE_DIMS, Result, container, convergence, dataset_of
from ..kernel.sweeper import Sweeper
from ..numerics.streams import RngKey, seed_of, stream
from ..population.failures import check_evidence
from ..population.model import Model, ModelFunction
from ..population.point import check_trained
from ..population.selection import Selection, SelectionArgument
from ..population.smoother import Smooth
from ..results import fit_trouble
from ..results.diagnostics import FAR_FROM_THE_FIT
from ..results.fit_record import FIT, SMOOTHED
from . import nuts
from .likelihood import Cuts, Evaluation, Likelihood, weighed_tables
from .smoothing import Review, sample_and_smooth

_MOST_SMOOTHING_ERROR = 0.2


def fit(
    model: ModelFunction,
    catalog: Catalog,
    *,
    selection: SelectionArgument = None,
    rng_key: RngKey = 0,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_chains: int = 4,
    rate: str | None = None,
    cuts: Cuts | None = None,
    smooth: Smooth = "auto",
    progress: bool | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
    nuts_options: Mapping[str, Any] | None = None,
) -> Result:
    """Run NUTS, in float64, on the model that `marginalize` makes.

    Parameters
    ----------
    model, catalog, rng_key, progress, model_args, model_kwargs, parameters
        As in `reweight`.
    selection, rate
        As in `marginalize`.
    num_warmup, num_samples, num_chains
        The draws of each chain, and the chains, which run in parallel.
    cuts
        `Cuts`. The default keeps the log-likelihood's variance below a tenth of the number of events, or 1 if that
        is more. It excludes populations that leave about ten effective samples an event, where the likelihood is
        all spikes. ``Cuts()`` cuts nothing.
    smooth
        Whether a density fitted to an event's samples stands in for them. ``"auto"`` fits again with it for the events
        whose samples fall short, if that proves better.
    nuts_options
        ``target_accept_prob``, ``max_tree_depth``, ``dense_mass`` and the like, as in NumPyro.

    Returns
    -------
    InferenceData or DataTree
        ``posterior``; ``sample_stats``, with the likelihood's Monte Carlo error at each draw; ``log_likelihood``,
        which is ``log Z - log ξ`` by event, for ``az.loo``; and ``population_fit``, the record that `reweight` and
        `leave_out` read.

    Warns
    -----
    ReweightingWarning
        If the chains did not converge, the posterior reaches a cut, or the likelihood is too noisy.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> pr.fit(problem.model, catalog, num_chains=2)["posterior"]["mu"].shape
    (2, 1000)
    """
    check_catalog(catalog)
    if min(num_samples, num_chains) < 1 or num_warmup < 0:
        raise InputError("num_samples and num_chains must be at least 1, and num_warmup at least 0.")
    cuts = Cuts(max_variance=max(1, len(catalog) / 10)) if cuts is None else cuts
    seed = seed_of(rng_key)
    with precision("float64"):
        likelihood = Likelihood(
            Model(model, model_args, model_kwargs, parameters), catalog, Selection.of(selection), rate, cuts, smooth
        )
        check_trained(likelihood.hyperprior)
        key = jax.random.key(stream(seed, "fit").integers(2**63))
        lengths: dict[str, Any] = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": num_chains}
        run = partial(nuts.sample, key=key, progress=progress, options=dict(nuts_options or {}), **lengths)
        try:
            hyper, stats, review = sample_and_smooth(run, likelihood, bool(smooth))
        except nuts.NoStartingPoint as failure:
            raise _no_start(likelihood, jax.tree.map(np.asarray, failure.args[0])) from None
        terms, (log_evidence, variance) = review.terms, review.evidences()
        near_cut = float(np.mean(np.asarray(cuts.closeness(terms)) > 0.5))

    by_event: dict[str, Any] = {"dims": (*SAMPLE_DIMS, "event"), "event": catalog.names}
    remembered = dataset_of({"log_evidence": log_evidence, "log_evidence_variance": variance}, **by_event)
    remembered["log_selection"] = SAMPLE_DIMS, terms.log_selection
    remembered[SMOOTHED] = "event", np.isin(np.arange(len(catalog)), list(review.trials)).astype(np.int8)
    remembered.attrs = {"version": version("numpyro-popreweight"), "seed": " ".join(map(str, seed))}
    remembered.attrs |= {"cuts": repr(cuts), "fraction_near_cut": near_cut}
    groups = {
        "posterior": dataset_of(hyper),
        "sample_stats": dataset_of(stats | {name: getattr(terms, name) for name in Evaluation._fields[3:]}),
        "log_likelihood": dataset_of({"events": log_evidence - terms.log_selection[..., None]}, **by_event),
        FIT: remembered,
    }
    concerns = [*_sampling_concerns(groups), *_error_concerns(terms, catalog, cuts, near_cut)]
    if smooth and (unmended := review.unmended()):
        concerns.append(
            f"The samples of {listing(unmended)} fall short, and a density fitted to them would not do better. The fit "
            "may miss populations that they cannot resolve. Use more samples."
        )
    if review.trials:
        errors = review.errors()
        remembered.attrs["smoothing_error"] = errors.max()
        concerns += _smoothing_concerns(errors, review)
    remembered.attrs[fit_trouble.WARNINGS] = "\n".join(concerns)
    if concerns:
        warn("\n".join(concerns))
    return container(groups)


def _sampling_concerns(groups: dict[str, xr.Dataset]) -> Iterator[str]:
    figures = convergence(groups["posterior"])
    bad = figures[~((figures["r_hat"] < 1.05) & (figures["ess"] >= 100))]
    if len(bad):
        yield (
            f"The chains did not converge for {listing(bad.index)}: R-hat reaches {bad['r_hat'].max():.2f} "
            f"(limit 1.05) and the ESS falls to {bad['ess'].min():.0f} (limit 100). Raise num_warmup and num_samples."
        )
    if (diverged := float(groups["sample_stats"]["diverging"].mean())) > fit_trouble.MOST_DIVERGENCES:
        yield (
            f"{fit_trouble.divergences(diverged)} The usual causes are a funnel, which a non-centred form removes, "
            "a cut, a hard edge or a NaN in the density."
        )


def _error_concerns(terms: Evaluation, catalog: Catalog, cuts: Cuts, near_cut: float) -> Iterator[str]:
    total = terms.log_likelihood_variance
    worst = total >= np.quantile(total, 0.9)
    shares = terms.log_evidence_variance[worst].mean(0)
    if shares.sum() < total[worst].mean() / 2:
        remedy = "Most of the error is the selection's: use more injections."
    else:
        remedy = f"Use more samples, above all for {listing(np.array(catalog.names)[np.argsort(-shares)[:3]])}."
    if near_cut > fit_trouble.MOST_NEAR_CUT:
        yield (
            f"{fit_trouble.near_cut(near_cut, cuts)} Populations beyond that, usually narrower ones, are excluded "
            f"because the samples cannot resolve them. {remedy}"
        )
    elif np.mean(total > 1) > 0.5:
        yield f"The log-likelihood is noisy: its median variance is {np.median(total):.1f} (limit 1). {remedy}"


def _smoothing_concerns(errors: pd.Series, review: Review) -> Iterator[str]:
    trials = review.trials.values()
    if far := [x.smoothed.event.name for x in trials if x.tail_probability < FAR_FROM_THE_FIT or x.guessed.max() > 0.2]:
        yield (
            f"The population puts {listing(far)} beyond its samples, where a fitted density is only a guess. Check "
            "the units and the model, or use more samples."
        )
    if errors.max() > _MOST_SMOOTHING_ERROR:
        yield (
            f"The samples fall short, and the densities fitted to {len(review.trials)} events leave the mean of "
            f"{errors.idxmax()!r} uncertain by {errors.max():.2f} sd (limit {_MOST_SMOOTHING_ERROR}). Use more samples."
        )


def _no_start(likelihood: Likelihood, hyper: dict[str, np.ndarray]) -> InputError:
    """Find out which event keeps the likelihood from being finite."""
    population, catalog, count = likelihood.population, likelihood.catalog, len(next(iter(hyper.values())))
    tables = list(weighed_tables(population, catalog, likelihood.selection))
    sweeper = Sweeper(population.density, hyper, count, [len(samples.log_base) for samples, _ in tables])
    empty = {}
    for name, (samples, covariates) in zip([*catalog, "the injections"], tables, strict=False):
        log_evidence = sweeper.weigh(samples.columns, samples.log_base, covariates).log_evidence
        with about(f"NUTS found no starting point. For {name!r}"):
            check_evidence(sweeper, samples, covariates, log_evidence, may_be_empty=True)
        empty[name] = np.mean(log_evidence == -np.inf)
    culprits = [name for name, fraction in empty.items() if fraction == max(empty.values()) > 0]
    cause = (
        f"Most often, all samples of {listing(culprits)} lay outside the population's support. Check the units, widen "
        "the model's bounds, or leave such events out."
        if culprits
        else "Every event's evidence is finite, so check the selection function, the rate and the hyperprior."
    )
    return InputError(f"NUTS found no starting point with a finite likelihood and gradient. {cause}")
