"""`leave_out`: the hyperposterior without some events, by importance resampling."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from ..catalog.catalog import as_names
from ..errors import InputError, listing, warn
from ..inference_data import Result, at_draws, container, groups_of, pareto_k, posterior_of
from ..numerics.streams import RngKey, seed_of, stream
from ..numerics.weighted import kish, normalised, systematic
from ..results.diagnostics import resampling_concern
from ..results.fit_record import FIT, Record, aligned
from ..results.fit_trouble import WARNINGS, fit_warnings


def leave_out(idata: Result, events: Sequence[str], rng_key: RngKey = 0) -> Result:
    """The result of `fit` as if some events had not been in it, with no refit.

    Each hyper draw is resampled with weight ``Π ξ / Z_i`` over those events (Callister 2021, Eq. 3). `reweight`
    treats them as new events afterwards. A fitted rate still counts them: only their measurements are forgotten.

    Parameters
    ----------
    idata
        A result of `fit`.
    events
        The names of the events to leave out.
    rng_key
        As in `reweight`.

    Returns
    -------
    InferenceData or DataTree
        The groups ``posterior``, ``log_likelihood`` and ``population_fit``. The posterior's attributes ``pareto_k``
        and ``ess`` describe the weights.

    Warns
    -----
    ReweightingWarning
        If the weights are too uneven, so that a refit is needed.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=4, num_samples=1000)
    >>> idata = pr.fit(problem.model, pr.Catalog(problem.events, log_prior="log_prior"), progress=False)
    >>> pr.leave_out(idata, ["event_0"])["log_likelihood"]["event"].values.tolist()
    ['event_1', 'event_2', 'event_3']
    """
    groups, posterior, names = groups_of(idata), posterior_of(idata), list(dict.fromkeys(as_names(events)))
    fitted = Record.of_fit(groups, posterior)
    if fitted is None:
        raise InputError("leave_out needs each event's log Z, which only a result of fit records.")
    if unknown := [name for name in names if name not in fitted.log_evidence]:
        raise InputError(f"The fit has no event {listing(unknown)}. It has {listing(fitted.log_evidence)}.")
    if not names:
        raise InputError("Name at least one event to leave out.")
    weights = normalised(np.sum([fitted.log_selection - fitted.log_evidence[name] for name in names], axis=0))
    chosen = systematic(stream(seed_of(rng_key), "leave_out"), weights)

    def resampled(dataset: xr.Dataset) -> xr.Dataset:
        return at_draws(aligned(dataset, posterior), chosen)

    kept = {name: resampled(groups[name]).drop_sel(event=names) for name in ("log_likelihood", FIT) if name in groups}
    ess, k, inherited = kish(weights), pareto_k(weights), fit_warnings(idata)
    if concern := resampling_concern(ess, k, len(weights)):
        message = f"Leaving out {listing(names)} changes too much for resampling: {concern}. Refit without them."
        warn(message)
        inherited.append(message)
    kept[FIT] = kept[FIT].assign_attrs({WARNINGS: "\n".join(inherited)})
    return container({"posterior": resampled(posterior).assign_attrs(pareto_k=k, ess=ess), **kept}, like=idata)
