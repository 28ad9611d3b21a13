"""The predictive check: would the fitted population have produced a catalog like this one?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.injections import Injections, Selection
from ..catalog.tables import Table
from ..compiler.tracing import precision
from ..errors import InputError
from ..inference_data import dataset_of, flat_draws, group, groups_of, posterior_of
from ..numerics.streams import seed_of, stream
from ..population import Population
from ..results.fit_record import Record
from ..results.groups import DRAWS, FIGURES
from ..results.predictive_check import PredictiveCheck
from .per_event import weigh_injections
from .reweight import portable_population


def predictive_check(
    idata: Any,
    model: Any,
    catalog: Catalog,
    *,
    selection: Selection = None,
    num_draws: int = 500,
    rng_key: Any = 0,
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
        event is taken to be detected. A `Density` cannot be sampled, so it always needs them.
    model, catalog, rng_key, model_args, model_kwargs, parameters
        As in `reweight`.
    """
    record = Record.of_fit(groups_of(idata), posterior_of(idata))
    if callable(selection) or (selection is None and record is not None and np.any(record.log_selection)):
        raise InputError("With selection effects, predicted events are drawn from Injections. Pass them as selection=.")
    figures = group(idata, FIGURES)
    if figures["event"].values.tolist() != catalog.names:
        raise InputError("The catalog's events are not those of the result. Pass the catalog that reweight was given.")
    draws, predicted = predict(
        idata, model, catalog, selection, num_draws, 1, rng_key, model_args, model_kwargs, parameters
    )
    stored, fitted = flat_draws(group(idata, DRAWS)), figures["in_fit"].values > 0
    shared = [name for name in predicted if name in stored]
    observed = {name: stored[name][draws][:, fitted] for name in shared}
    return PredictiveCheck(
        dataset_of(observed, ("draw", "event"), draw=draws, event=figures["event"].values[fitted]),
        dataset_of({name: predicted[name][:, fitted] for name in shared}, ("draw", "event"), draw=draws),
    )


def predict(
    idata: Any,
    model: Any,
    catalog: Catalog,
    selection: Any,
    num_draws: int,
    repeats: int,
    rng_key: Any,
    *arguments: Any,
    only: str | None = None,
) -> tuple[np.ndarray, Table]:
    """Some hyper draws' flat indices, and at each the columns of ``repeats`` new catalogs, one after another.

    ``only`` names the one number that is wanted, which spares simulating the others.
    """
    check_catalog(catalog)
    rng, hyper = stream(seed_of(rng_key), "predict"), flat_draws(posterior_of(idata))
    count = len(next(iter(hyper.values())))
    draws = np.sort(rng.choice(count, min(count, num_draws), replace=False))
    population: Population = portable_population(model, catalog, hyper, "float64", *arguments).value
    size = repeats * len(catalog)
    if isinstance(selection, Injections):
        repeated = {name: np.repeat(hyper[name][draws], size, 0) for name in population.stages.hyper}
        rows = weigh_injections(population, selection, repeated, len(draws) * size, rng).row.reshape(-1, size)
        return draws, {name: x[rows] for name, x in selection.event.table().items() if name in selection.event.forms}
    if (simulate := population.simulate) is None:
        raise InputError(
            "A Density cannot be sampled, so pass Injections as selection=. If every event is detected, any points "
            "that cover the population will do: Injections({'theta': grid}, total=len(grid), prior=FLAT)."
        )
    with precision("float64", forget=True):
        keys = jax.random.split(jax.random.key(rng.integers(2**63)), (len(draws), repeats))
        wanted = [name for name in population.parameters if only is None or only.partition("[")[0] == name]

        def at_draw(pair: tuple[Any, Any]) -> dict[str, Any]:
            drawn = jax.vmap(simulate, (0, None))(*pair)
            return {name: drawn[name] for name in wanted or drawn}

        simulated = jax.jit(partial(jax.lax.map, at_draw))((keys, {name: x[draws] for name, x in hyper.items()}))
        return draws, {name: np.asarray(x).reshape(len(draws), size, *x.shape[3:]) for name, x in simulated.items()}
