"""Reading a NumPyro model: one event's model, or a joint fit's with its plate and data."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers

from ..catalog.events import Form
from ..compiler.algebra import open_calls
from ..compiler.elements import element_of
from ..compiler.graph import Node, apply, placeholder, replace
from ..compiler.tracing import trace
from ..errors import InputError, about, listing
from ..numerics.support import log_prob_and_support
from .core import POSITION, Layout, Population
from .noncentred import invert
from .roles import check_clashes, check_hyperparameters, check_other_sites, latent_behind, parameter_sites
from .sites import Site, run_model, survey, without_sites

Term = tuple[Node, Node]
"""A site's log probability, and whether its value is in its support."""


def read_model(
    model: Callable[..., Any],
    layout: Layout,
    posterior: dict[str, Form] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: list[str] | None,
) -> Population:
    """Trace a model, and keep the terms that make one event's density."""
    kwargs = layout.assumed_by(model) | getattr(model, "keywords", {}) | kwargs
    call, covariates, sites, axes = _line_up(partial(model, *args, **kwargs), layout, parameters)
    joint = None not in axes.values()
    whole = {name: _all_events(name, layout) if joint else layout.column(name) for name in axes}
    values = {name: _as_site(whole[name], sites[name], axes[name]) for name in axes}
    own = {name: _as_site(layout.column(name), sites[name], axes[name], alone=True) for name in axes}
    nodes, terms = _trace_sites(call, covariates, sites, posterior, values, own)
    if parameters is None and not joint:
        check_clashes(axes, terms, sites, posterior or {})

    carriers = {name: name for name in axes if sites[name].kind == "latent"}
    for name in [name for name in axes if name not in carriers]:
        latent = latent_behind(name, nodes, terms, sites, posterior, joint, asked=parameters is not None)
        if latent is None:
            del axes[name]
            continue
        nodes, terms = _centre(name, latent, values[name], nodes, terms)
        carriers[name] = latent
    if not carriers:
        raise InputError(f"No sample site is an event parameter. The catalog's columns are {listing(layout.forms)}.")

    on_events = set(carriers.values())
    on_events |= {name for name in sites if (terms[name][0] if name in terms else nodes[name]).kinds - {"hyper"}}
    derived = {name: nodes[name] for name in sites if name in on_events - {*axes, *terms}}
    plates = {plate for name in carriers for axis, plate in sites[carriers[name]].plates.items() if axis == axes[name]}
    check_other_sites(sites, terms, set(carriers.values()), on_events, plates)

    position = placeholder("event", POSITION, (), int)
    rows = {whole[name]: (0, layout.column(name)) for name in axes}
    own_terms = [
        _own_term(name, terms[site], axes[name], layout.size, position, rows) for name, site in carriers.items()
    ]
    log_density = apply(_total, own_terms)
    hyper = [site for name, site in sites.items() if name not in on_events]
    check_hyperparameters(hyper, [log_density, *derived.values()], terms, posterior, plates, layout)

    wide = frozenset(name for name, node in derived.items() if joint and layout.size not in node.shape)
    known_axes = {sites[name].shape: axis for name, axis in axes.items() if axis is not None}
    for name in derived.keys() - wide if joint else ():
        axis = known_axes.get(derived[name].shape, derived[name].shape.index(layout.size))
        derived[name] = apply(partial(jnp.moveaxis, source=axis, destination=0), derived[name])
    by_event = {name: layout.covariates[name] for name in covariates}
    return Population(
        parameters=tuple(axes),
        log_density=log_density,
        hyperprior=without_sites(partial(call, **{name: x[0] for name, x in by_event.items()}), on_events),
        derived=derived,
        joint=joint,
        catalog_wide=wide,
        discrete=frozenset(name for name in axes if sites[name].dtype.kind != "f"),
        simulate=partial(_simulate, call, by_event, [x.name for x in hyper if x.kind != "deterministic"], axes, layout),
        check_table=getattr(getattr(model, "func", model), "check_table", Population.check_table),
    )


def _simulate(
    call: Callable[..., Any],
    covariates: dict[str, Any],
    hyper_names: list[str],
    axes: dict[str, int | None],
    layout: Layout,
    key: jax.Array,
    hyper: dict[str, Any],
) -> dict[str, Any]:
    given = handlers.substitute(call, {name: hyper[name] for name in hyper_names if name in hyper})

    def run(key: jax.Array, covariates: dict[str, Any]) -> dict[str, Any]:
        traced = run_model(handlers.seed(given, key), {}, covariates)
        return {name: jnp.moveaxis(jnp.atleast_1d(traced[name]["value"]), axis or 0, 0) for name, axis in axes.items()}

    of_one_event = None in axes.values()
    drawn = jax.vmap(run)(jax.random.split(key, layout.size), covariates) if of_one_event else run(key, {})
    return {name: x.reshape(layout.size, *layout.forms[name].shape) for name, x in drawn.items()}


def _line_up(
    call: Callable[..., Any], layout: Layout, parameters: list[str] | None
) -> tuple[Callable[..., Any], dict[str, Node], dict[str, Site], dict[str, int | None]]:
    """Find out whether the model is of one event, and takes one event's covariates, or of all."""

    def attempt(call: Callable[..., Any], covariates: dict[str, Node]) -> Any:
        sites = survey(call, covariates)
        names = parameter_sites(sites, layout, parameters)
        axes = {name: sites[name].event_axis(layout.forms[name], layout.size) for name in names}
        if len({axis is None for axis in axes.values()}) > 1:
            outside = listing(name for name, axis in axes.items() if axis is None)
            raise InputError(
                f"Site {outside} is named like a column but is outside the events' plate. If it is a "
                f"hyperparameter, pass parameters={[name for name, axis in axes.items() if axis is not None]}."
            )
        return call, covariates, sites, axes

    failures = []
    attempts: list[Any] = [(call, layout.covariate_inputs()), (partial(call, **layout.covariates), {})]
    for as_joint, arguments in enumerate(attempts if layout.covariates else attempts[:1]):
        try:
            found = attempt(*arguments)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            failures.append(error)
            continue
        if not layout.covariates or as_joint == (None not in found[-1].values()) or layout.size == 1:
            return found
    failure = min(failures, key=lambda error: not isinstance(error, InputError), default=None)
    if failure is None or (type(failure) is TypeError and "argument" in str(failure)):
        raise InputError(
            f"The model could not be called with model_args, model_kwargs and, as keyword arguments, the covariates "
            f"({listing(layout.covariates)}): {failure}. A function of (event, hyper) goes inside Density(...)."
        ) from failure
    raise failure


def _all_events(name: str, layout: Layout) -> Node:
    column = layout.column(name)
    return placeholder("catalog", name, (layout.size, *column.shape), column.dtype)


def _as_site(column: Node, site: Site, axis: int | None, alone: bool = False) -> Node:
    """A column in a site's shape. ``alone`` is one event's row, still as a float, for its own log probability."""
    dtype = float if alone else site.dtype
    if axis is None:
        return apply(lambda x: x.reshape(site.shape).astype(dtype), column)
    others = site.shape[:axis] + site.shape[axis + 1 :]
    return apply(lambda x: jnp.moveaxis(x.reshape(-1, *others), 0, axis).astype(dtype), column)


def _trace_sites(
    call: Callable[..., Any],
    covariates: dict[str, Node],
    sites: dict[str, Site],
    posterior: dict[str, Form] | None,
    values: dict[str, Node],
    own: dict[str, Node],
) -> tuple[dict[str, Node], dict[str, Term]]:
    """Every site's value, and every sample site's term."""
    inputs = {
        name: values.get(name) or placeholder("hyper", name, site.shape, site.dtype)
        for name, site in sites.items()
        if site.kind == "latent"
        # What LocScaleReparam learns changes no density, and MCMC leaves it out of the posterior.
        or (site.kind == "param" and (posterior is None or name in posterior or not name.endswith("_centered")))
    }
    for name, site in sites.items():
        if site.kind == "constant" and name in (posterior or ()):
            inputs[name] = placeholder("hyper", name, site.shape, float)

    def run(inputs: dict[str, Any], covariates: dict[str, Any], own: dict[str, Any]) -> Any:
        traced, terms = run_model(call, inputs, covariates), {}
        for name, site in sites.items():
            fn, value = traced[name].get("fn"), traced[name]["value"]
            if site.kind == "latent":
                while isinstance(fn, dist.Independent):  # It may sum over events.
                    fn = fn.base_dist
                with about(f"Site {name!r}"):
                    terms[name] = log_prob_and_support(fn, own.get(name, value))
            elif site.kind in ("observed", "factor"):
                terms[name] = jnp.asarray(fn.log_prob(value)), jnp.asarray(True)
        return {name: jnp.asarray(traced[name]["value"]) for name in sites}, terms

    return trace(run, inputs, covariates, own)


def _centre(
    name: str, latent: str, value: Node, nodes: dict[str, Node], terms: dict[str, Term]
) -> tuple[dict[str, Node], dict[str, Term]]:
    """Rewrite the model so that a non-centred site is given, and its latent follows from it."""
    inverse = invert(nodes[name], nodes[latent], value)
    if inverse is None:
        raise InputError(
            f"Site {name!r} is computed from {latent!r} in a way that cannot be inverted. "
            f"Sample it directly: numpyro.sample({name!r}, its_distribution)."
        )
    nodes, terms = replace((nodes, terms), {nodes[name]: value, nodes[latent]: inverse[0]})
    log_prob, inside = terms[latent]
    log_prob = apply(lambda x, jacobian: x + jacobian.reshape(*x.shape, -1).sum(-1), log_prob, inverse[1])
    return nodes, terms | {latent: (log_prob, inside)}


def _own_term(
    name: str, term: Term, axis: int | None, size: int, position: Node, rows: dict[Node, tuple[int, Node]]
) -> Term:
    """One event's share of a site's term."""
    if axis is None:
        return apply(lambda log_prob, inside: (log_prob.sum(), inside.all()), *term)

    def by_event(x: Any) -> Any:
        x = jnp.moveaxis(x, axis, 0)
        return jnp.broadcast_to(x, (size, *x.shape[1:])), tuple(range(1, x.ndim))

    if axis < len(term[0].shape):
        sums = apply(lambda log_prob, inside: (jnp.sum(*by_event(log_prob)), jnp.all(*by_event(inside))), *term)
        log_prob, inside = (element_of(open_calls(x), (position,), rows) for x in sums)
        if "catalog" not in log_prob.kinds | inside.kinds:
            return log_prob, inside
    raise InputError(
        f"Site {name!r} cannot be split by event: its distribution ties events together, or treats their parameters "
        "in a way that cannot be followed. Events must be independent given the hyperparameters. If they are, write "
        "the model for one event, without the plate, and pass per-event inputs as the catalog's covariates."
    )


def _total(terms: list[Any]) -> Any:
    log_probs, insides = zip(*terms, strict=True)
    # One mask for all, because a value outside its support can make the next site's distribution NaN.
    return jnp.where(reduce(jnp.logical_and, insides), reduce(jnp.add, log_probs), -jnp.inf)
