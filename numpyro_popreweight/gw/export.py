"""Results as popsummary's files."""

import h5py
import numpy as np

from ..catalog.tables import components
from ..errors import InputError, require
from ..inference_data import Result, flat_draws, group, posterior_of
from ..io.disk import PathLike, replacing
from ..results.groups import DRAWS, FIGURES


def to_popsummary(idata: Result, path: PathLike) -> None:
    """Write the hyper draws, and the reweighted draws that are paired with them, as a popsummary file.

    Parameters
    ----------
    idata
        A result of `reweight`, with no new events.
    path
        The HDF5 file to write. An old one is replaced only on success.

    Examples
    --------
    >>> import h5py, numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.gw.to_popsummary(idata, "population.h5")
    >>> with h5py.File("population.h5") as file:
    ...     file["posterior/reweighted_event_samples"].shape  # Event, sample, hyper draw, parameter.
    (3, 1, 4000, 1)
    """
    popsummary = require("popsummary", "gw")
    figures, draws = group(idata, FIGURES), group(idata, DRAWS)
    if not figures["in_fit"].all():
        raise InputError(
            "popsummary pairs all events with the same hyper draws, which new events are not. Leave them out."
        )
    hyper_names, hyper = _matrix(flat_draws(posterior_of(idata)), 1)
    names, samples = _matrix(flat_draws(draws[[name for name, x in draws.items() if "event" in x.dims]]), 2)
    with replacing(path) as temporary:
        # The names are attributes. A file that popsummary makes has 64 kB for each; one that tracks order, any size.
        with h5py.File(temporary, "w", track_order=True) as file:
            file.create_group("posterior")
            file.create_group("prior")
        result = popsummary.popresult.PopulationResult(str(temporary), verbose=False)
        result.set_metadata("hyperparameters", hyper_names)
        result.set_metadata("events", [str(name) for name in draws["event"].values])
        result.set_metadata("event_parameters", names)
        result.set_hyperparameter_samples(hyper)
        result.set_reweighted_event_samples(samples.swapaxes(0, 1)[:, None])


def _matrix(arrays: dict[str, np.ndarray], leading: int) -> tuple[list[str], np.ndarray]:
    names = [label for name, x in arrays.items() for label in components(name, x.shape[leading:])]
    return names, np.concatenate([x.reshape(*x.shape[:leading], -1) for x in arrays.values()], -1, dtype=float)
