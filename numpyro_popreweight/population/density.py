"""A population given as a plain function."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import EllipsisType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers

from ..catalog.catalog import as_names
from ..catalog.events import Form
from ..catalog.tables import Table
from ..compiler.graph import placeholder, placeholders
from ..compiler.tracing import TRACING, trace_per_sample
from ..errors import InputError, about, case_hint, listing
from ..kernel.plain import Plain
from .core import Population
from .layout import Layout
from .quantities import Quantities, trace_quantities
from .sites import run_model, survey, without_sites


@dataclass(frozen=True)
class Density:
    """A population given by its log density.

    Parameters
    ----------
    log_density
        ``log_density(event, hyper)``, in ``jax.numpy``, for one sample or for arrays of them. ``event`` holds the
        columns (not the prior, which is divided out for you) and covariates. ``hyper`` holds one draw of every
        variable of the posterior. It need not be normalised for `reweight`, or wherever ξ comes from
        `Injections`. To fit or to add new events without those, it must be.
    hyperprior
        A NumPyro model of the hyperparameters, needed only to fit. It gets ``model_args`` and ``model_kwargs``.
    parameters
        The columns that it is a density in. By default these are the columns that it reads; they must be named
        where the catalog's prior covers several parameters separately, or confirmed with ``...``.
    derived
        ``derived(event, hyper)``, which returns a dict of quantities. `reweight` stores them for each draw, as it does
        any ``numpyro.deterministic`` in ``log_density`` that differs between events.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import numpyro_popreweight as pr
    >>> population = pr.Density(lambda event, hyper: dist.Normal(hyper["mu"], hyper["tau"]).log_prob(event["theta"]))
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> idata = pr.reweight(problem.hyperposterior(), population, pr.Catalog(problem.events, log_prior="log_prior"))
    >>> idata["posterior_reweighted"]["theta"].dims
    ('chain', 'draw', 'event')
    >>> population = pr.Density(population.log_density, derived=lambda e, h: {"above": e["theta"] > h["mu"]})
    >>> idata = pr.reweight(problem.hyperposterior(), population, pr.Catalog(problem.events, log_prior="log_prior"))
    >>> idata["posterior_reweighted"]["above"].dims
    ('chain', 'draw', 'event')
    """

    log_density: Callable[[dict[str, Array], dict[str, Array]], ArrayLike]
    _: KW_ONLY
    hyperprior: Callable[..., Any] | None = None
    parameters: Sequence[str] | EllipsisType | None = None
    derived: Quantities | None = None


Original = Callable[[Table], Callable[[dict[str, Any]], ArrayLike]]
"""From rows, the function that gives their density, and not its logarithm, under one hyper draw."""


@dataclass(frozen=True, kw_only=True)
class Borrowed(Density):
    """A `Density` that stands for another library's model, and must give that model's numbers."""

    original: Original


@dataclass(frozen=True, kw_only=True)
class BorrowedPopulation(Population):
    """The population of a `Borrowed`."""

    original: Original


def read_density(
    density: Density,
    layout: Layout,
    posterior: dict[str, Form] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: list[str] | None,
) -> Population:
    """Trace a `Density`."""
    hyperprior = None
    if posterior is None:
        if density.hyperprior is None:
            raise InputError("To fit a Density, give it hyperprior=, a NumPyro model of the hyperparameters.")
        model = partial(density.hyperprior, *args, **kwargs)
        posterior = {
            name: Form(x.shape, x.dtype) for name, x in survey(model).items() if x.kind not in ("factor", "observed")
        }
        hyperprior = without_sites(model, ())

    has_sites = False

    def log_density(event: dict[str, Array], hyper: dict[str, Array]) -> Array:
        nonlocal has_sites
        # The lock is also for a density that switches another library's back end, as for gwpopulation.
        with TRACING, handlers.block(), handlers.trace() as sites:
            value = jnp.asarray(density.log_density(event, hyper), float)
        has_sites |= bool(sites)
        return value

    def deterministic(event: dict[str, Array], hyper: dict[str, Array]) -> dict[str, Array]:
        sites = run_model(partial(density.log_density, event, hyper), {}, {})
        return {name: x["value"] for name, x in sites.items() if x["type"] == "deterministic" and name not in columns}

    columns, covariates = {name: layout.column(name) for name in layout.forms}, layout.covariate_inputs()
    hyper = {name: placeholder("hyper", name, *form) for name, form in posterior.items()}
    with about("The Density"):
        try:
            node, function = trace_per_sample(log_density, columns, covariates, hyper)
            derived = trace_quantities(deterministic, columns, covariates, hyper) if has_sites else {}
            derived = {name: x for name, x in derived.items() if x.kinds - {"hyper"}}
            derived |= trace_quantities(density.derived, columns, covariates, hyper) if density.derived else {}
        except KeyError as error:
            raise InputError(
                f"it asks for {error}, but `event` holds {listing([*columns, *layout.covariates], 30)} and `hyper` "
                f"holds {listing(hyper, 30)}. The default prior is not passed: it is divided out for you."
                + case_hint(map(str, error.args), [*columns, *hyper])
            ) from error
        read = [name for name in columns if name in placeholders(node, "sample")]
        if parameters is None and density.parameters is not None:
            parameters = read if density.parameters is ... else as_names(density.parameters)
        if parameters is None and len(layout.covers) > 1:
            raise InputError(
                f"the prior covers {listing(layout.covers)} separately, so say which of them the population replaces: "
                "Density(..., parameters=[...])."
            )
        if not (parameters or read):
            raise InputError(f"it reads none of the columns {listing(columns)}. It is called as f(event, hyper).")
        for name in parameters or ():
            layout.column(name)
    plain = Plain(function, (columns, covariates, hyper), (node,))
    kind = partial(BorrowedPopulation, original=density.original) if isinstance(density, Borrowed) else Population
    return kind(
        tuple(dict.fromkeys(parameters or read)),
        layout.size,
        node,
        plain,
        tuple(plain.covariates),
        hyperprior,
        for_fit=hyperprior is not None,
        derived=derived,
    )
