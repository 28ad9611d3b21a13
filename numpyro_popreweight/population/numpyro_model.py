"""Reading a NumPyro model: one event's model, or a joint fit's with its plate and data."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..catalog.events import Form
from ..compiler.calls import open_calls
from ..compiler.elements import element_of
from ..compiler.graph import Node, apply, placeholder, placeholders, replace
from ..compiler.stages import Arrays
from ..compiler.tracing import trace
from ..errors import InputError, listing
from ..kernel.plain import Plain
from .alignment import Alignment, align
from .core import Population
from .derived import event_axis, events_first
from .independence import check_independence, tied
from .layout import POSITION, Layout
from .noncentred import invert
from .plain_model import PlainModel, total
from .roles import check_hyperparameters, check_namesakes, check_one_event, check_other_sites, latent_behind
from .sites import run_model, site_term, site_values, without_sites

Term = tuple[Node, Node]
"""A site's log probability, and whether its value is in its support."""


def read_model(
    function: Callable[..., Any],
    layout: Layout,
    posterior: dict[str, Form] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: list[str] | None,
) -> Population:
    """Trace a model, and keep the terms that make one event's density."""
    kwargs = layout.assumed_by(function) | getattr(function, "keywords", {}) | kwargs
    model = align(partial(function, *args, **kwargs), layout, parameters)
    sites, hyper_inputs = model.sites, _hyper_inputs(model, posterior)
    nodes, terms = _trace_sites(model, hyper_inputs)
    if not model.joint:
        check_one_event(model.axes, nodes, terms, sites, posterior or {}, layout, asked=parameters is not None)

    carriers = {name: name for name in model.axes if sites[name].kind == "latent"}
    for name in [name for name in model.axes if name not in carriers]:
        if latent := latent_behind(name, nodes, sites, posterior, model.joint, asked=parameters is not None):
            nodes, terms = _centre(model, name, latent, nodes, terms)
            carriers[name] = latent
    if not carriers:
        raise InputError(f"No sample site is an event parameter. The catalog's columns are {listing(layout.forms)}.")
    model = dataclasses.replace(model, axes={name: axis for name, axis in model.axes.items() if name in carriers})

    on_events = set(carriers.values())
    on_events |= {name for name in sites if (terms[name][0] if name in terms else nodes[name]).kinds - {"hyper"}}
    derived = {name: nodes[name] for name in sites if name in on_events - {*carriers, *terms}}
    plates = {
        x for name, site in carriers.items() for axis, x in sites[site].plates.items() if axis == model.axes[name]
    }
    check_other_sites(sites, terms, set(carriers.values()), on_events, plates)

    check_namesakes(sites, nodes, terms, carriers, layout, model.joint)

    own_terms = [_by_event(model, name, terms[site]) for name, site in carriers.items()]
    log_density = _one_event(model, own_terms if posterior is None else open_calls(own_terms))
    hyper = [site for name, site in sites.items() if name not in on_events]
    check_hyperparameters(hyper, [own_terms, derived], terms, posterior, plates, layout)

    as_written = PlainModel(model, carriers, {site: nodes[site] for name, site in carriers.items() if site != name})
    plain = _plain(as_written, own_terms, {name: x for name, x in hyper_inputs.items() if name not in on_events})
    axes = {name: event_axis(model, name, node, plates) for name, node in derived.items() if model.joint}
    first_event = {name: layout.covariates[name][0] for name in model.covariates}
    return Population(
        parameters=tuple(model.axes),
        num_events=layout.size,
        graph=log_density,
        plain=plain,
        varies_by=tuple(plain.covariates if log_density is None else placeholders(log_density, "event")),
        hyperprior=without_sites(partial(model.call, **first_event), on_events | plates),
        for_fit=posterior is None,
        sites=frozenset(sites),
        derived={name: events_first(node, axes.get(name)) for name, node in derived.items()},
        joint=model.joint,
        catalog_wide=frozenset(name for name, axis in axes.items() if axis is None),
        discrete=frozenset(name for name in carriers if sites[name].dtype.kind != "f"),
        circular=frozenset(name for name in carriers if sites[name].circular),
        constants={name: site.value for name, site in sites.items() if site.value is not None and name in layout.forms},
        simulate=partial(model.simulate, [site.name for site in hyper if site.kind != "deterministic"]),
        check_table=getattr(getattr(function, "func", function), "check_table", Population.check_table),
        check_independence=partial(check_independence, dict(zip(carriers, own_terms, strict=True))),
    )


def _hyper_inputs(model: Alignment, posterior: dict[str, Form] | None) -> dict[str, Node]:
    """An input for each site that takes its value from a hyper draw."""
    inputs = {}
    for name, site in model.sites.items():
        # What LocScaleReparam learns changes no density, and MCMC leaves it out of the posterior.
        learned = site.kind == "param" and (posterior is None or name in posterior or not name.endswith("_centered"))
        if learned or (site.kind == "latent" and name not in model.axes):
            inputs[name] = placeholder("hyper", name, site.shape, site.dtype)
        elif site.kind == "constant" and name in (posterior or ()):
            inputs[name] = placeholder("hyper", name, site.shape, float)
    return inputs


def _trace_sites(model: Alignment, hyper: dict[str, Node]) -> tuple[dict[str, Node], dict[str, Term]]:
    """Every site's value, and every sample site's term."""
    measured = [name for name in model.axes if model.sites[name].kind == "latent"]

    def run(columns: Arrays, rows: Arrays, covariates: Arrays, hyper: Arrays) -> tuple[Arrays, Arrays]:
        values = hyper | {name: model.as_site(name, x) for name, x in columns.items()}
        traced, terms = run_model(model.call, values, covariates), {}
        values = site_values(traced)
        for name, site in model.sites.items():
            # A parameter's own term is taken at one event's row, which stays a float so that a fraction shows.
            value = model.as_site(name, rows[name], float) if name in rows else values[name]
            if site.kind == "latent":
                terms[name] = site_term(traced[name], value)
            elif site.kind in ("observed", "factor"):
                terms[name] = jnp.asarray(traced[name]["fn"].log_prob(value)), jnp.asarray(True)
        return {name: jnp.asarray(values[name]) for name in model.sites}, terms

    columns, rows = ({name: read(name) for name in measured} for read in (model.input, model.layout.column))
    return trace(run, columns, rows, model.covariates, hyper)


def _centre(
    model: Alignment, name: str, latent: str, nodes: dict[str, Node], terms: dict[str, Term]
) -> tuple[dict[str, Node], dict[str, Term]]:
    """Rewrite the model so that a non-centred site is given, and its latent follows from it."""
    value = apply(partial(model.as_site, name), model.input(name))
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


def _by_event(model: Alignment, name: str, term: Term) -> Term:
    if (axis := model.axes[name]) is not None and axis >= len(term[0].shape):
        raise tied(name)
    return apply(partial(model.by_event, name), *term)


def _one_event(model: Alignment, terms: list[Term]) -> Node | None:
    """One event's log density, or None if the compiler cannot take that event out of the plate."""
    if model.joint:
        rows = {model.input(name): (0, model.layout.column(name)) for name in model.axes}
        terms = jax.tree.map(lambda x: element_of(x, (_position(),), rows), terms)
    log_density = apply(total, terms)
    return None if "catalog" in log_density.kinds else log_density


def _plain(function: PlainModel, terms: list[Term], hyper: dict[str, Node]) -> Plain:
    model = function.model
    columns = {name: model.layout.column(name) for name in model.axes}
    position = {POSITION: _position()} if model.joint else {}
    return Plain(function, (columns, model.covariates | position, hyper), tuple(jax.tree.leaves((terms, position))))


def _position() -> Node:
    return placeholder("event", POSITION, (), int)
