"""The predictive check: would the fitted population have produced a catalog like this one?"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.tables import Table
from ..compiler.tracing import precision
from ..errors import InputError
from ..inference_data import Fit, Result, dataset_of, flat_draws, group, posterior_of
from ..numerics.streams import RngKey, seed_of, stream
from ..population.model import Model, ModelFunction
from ..population.selection import Selection, SelectionArgument, needs_injections
from ..results.fit_trouble import sign_of_selection
from ..results.groups import DRAWS, FIGURES
from ..results.predictive_check import PredictiveCheck


def predictive_check(
    idata: Result,
    model: ModelFunction,
    catalog: Catalog,
    *,
    selection: SelectionArgument = None,
    num_draws: int = 500,
    rng_key: RngKey = 0,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> PredictiveCheck:
    """Pair the reweighted catalog with a predicted one of the same size, at each of ``num_draws`` hyper draws.

    The check is weak for a poorly measured parameter, whose reweighted draws mostly echo the population.

    Parameters
    ----------
    idata
        A result of `reweight`. New events are left out, because they have other hyper draws.
    selection
        `Injections`, from which the predicted events are drawn. Without them a NumPyro model is sampled, and every
        event is taken to be detected. A `Density` cannot be sampled, so it always needs them. If the fit
        evidently had a selection, leaving them out is refused, unless you pass False.
    model, catalog, rng_key, model_args, model_kwargs, parameters
        As in `reweight`.
    num_draws
        The number of hyper draws to use, if there are that many.

    Returns
    -------
    PredictiveCheck
        The observed and the predicted catalogs.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.predictive_check(idata, problem.model, catalog, num_draws=50).predicted["theta"].shape
    (50, 3)
    """
    if selection is None and (sign := sign_of_selection(idata)):
        raise InputError(f"{sign} {needs_injections()} If every event is detected, pass selection=False.")
    figures = group(idata, FIGURES)
    if figures["event"].values.tolist() != catalog.names:
        raise InputError("The catalog's events are not those of the result. Pass the catalog that reweight was given.")
    if not figures["in_fit"].any():
        raise InputError(
            "All the events are new, so none shares its hyper draws with a prediction. Include fitted ones."
        )
    draws, predicted = predict(
        idata,
        Model(model, model_args, model_kwargs, parameters),
        catalog,
        Selection.of(selection),
        num_draws,
        1,
        rng_key,
    )
    stored, fitted = flat_draws(group(idata, DRAWS)), figures["in_fit"].values > 0
    shared = [name for name in predicted if name in stored]
    observed = {name: stored[name][draws][:, fitted] for name in shared}
    return PredictiveCheck(
        dataset_of(observed, ("draw", "event"), draw=draws, event=figures["event"].values[fitted]),
        dataset_of({name: predicted[name][:, fitted] for name in shared}, ("draw", "event"), draw=draws),
    )


def predict(
    idata: Fit,
    model: Model,
    catalog: Catalog,
    selection: Selection,
    num_draws: int,
    repeats: int,
    rng_key: RngKey,
    only: str | None = None,
) -> tuple[np.ndarray, Table]:
    """Some hyper draws' flat indices, and at each the columns of ``repeats`` new catalogs, one after another.

    ``only`` names the one parameter that is wanted, which spares simulating the others.
    """
    check_catalog(catalog)
    rng, hyper = stream(seed_of(rng_key), "predict"), flat_draws(posterior_of(idata))
    count = len(next(iter(hyper.values())))
    draws = np.sort(rng.choice(count, min(count, num_draws), replace=False))
    with precision("float64"):
        population = model.for_posterior(catalog, hyper)
        chosen = {name: x[draws] for name, x in hyper.items()}
        return draws, selection.detect(population, chosen, repeats * len(catalog), rng, only)
