"""Working with the field's other packages: gwpopulation's models, and popsummary's files."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np

from ..catalog.tables import components
from ..errors import InputError, require
from ..inference_data import Result, flat_draws, group, posterior_of
from ..io.disk import PathLike, replacing
from ..population.density import Density
from ..results.groups import DRAWS, FIGURES


def from_gwpopulation(
    model: Any,
    *,
    conversion_function: Callable[..., Any] | None = None,
    hyperprior: Callable[..., Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> Density:
    """A gwpopulation model as a `Density`. The model, and gwpopulation's backend, are left as they were.

    Parameters
    ----------
    model
        A ``HyperparameterLikelihood``, a bilby ``Model``, a list of model functions, or one.
    conversion_function
        As in gwpopulation. By default it is the likelihood's own, or else the one from spin moments to Beta shapes.
    hyperprior
        As in `Density`.
    parameters
        The columns that the model is a density in. By default, those that it reads.

    Returns
    -------
    Density
        A model for `reweight` or `fit`.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> from gwpopulation.models.spin import gaussian_chi_eff
    >>> model = pr.gw.from_gwpopulation(gaussian_chi_eff)
    >>> catalog = pr.Catalog({"event": {"chi_eff": np.linspace(-1, 1, 1001)}}, prior=pr.FLAT)
    >>> idata = pr.reweight({"mu_chi_eff": [0.05] * 100, "sigma_chi_eff": [0.1] * 100}, model, catalog)
    >>> pr.summary(idata, catalog)[["mean", "sd"]].round(3).values.tolist()  # With no information, the population.
    [[0.05, 0.1]]
    """
    import gwpopulation
    from bilby.hyper.model import Model

    conversion_function = conversion_function or getattr(model, "conversion_function", None)
    model = getattr(model, "hyper_prior", model)
    parts = getattr(model, "models", model if isinstance(model, Sequence) else [model])

    def gwpopulation_model(event: dict[str, Any], hyper: dict[str, Any]) -> Any:
        hyper = getattr(model, "parameters", {}) | hyper
        with _jax_backend(gwpopulation):
            if conversion_function is not None:
                hyper = conversion_function(hyper)[0]
            elif "amax" in hyper:
                hyper = gwpopulation.conversions.convert_to_beta_parameters(hyper)[0]
            # Copies, because the parts cache what they compute from the samples.
            fresh = [copy.deepcopy(part) for part in parts]
            for part in fresh:
                if hasattr(part, "cache"):
                    part.cache = False
            return sum(jnp.log(Model([part], cache=False).prob(event, **hyper)) for part in fresh)

    return Density(gwpopulation_model, hyperprior=hyperprior, parameters=parameters or ...)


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
        events = [str(name) for name in draws["event"].values]
        result = popsummary.popresult.PopulationResult(
            str(temporary), hyperparameters=hyper_names, events=events, event_parameters=names, verbose=False
        )
        result.set_hyperparameter_samples(hyper)
        result.set_reweighted_event_samples(samples.swapaxes(0, 1)[:, None])


@contextmanager
def _jax_backend(gwpopulation: ModuleType) -> Iterator[None]:
    before = gwpopulation.backend.__backend__
    # Left to itself, set_backend would switch the whole process to float64.
    with mock.patch.object(gwpopulation.backend, "_configure_jax"):
        gwpopulation.set_backend("jax")
        try:
            yield
        finally:
            gwpopulation.set_backend(before or "numpy")


def _matrix(arrays: dict[str, np.ndarray], leading: int) -> tuple[list[str], np.ndarray]:
    names = [label for name, x in arrays.items() for label in components(name, x.shape[leading:])]
    return names, np.concatenate([x.reshape(*x.shape[:leading], -1) for x in arrays.values()], -1, dtype=float)
