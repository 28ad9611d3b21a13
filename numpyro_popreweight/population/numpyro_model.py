"""Reading a NumPyro model: one event's model, or a joint fit's with its plate and data."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..catalog.events import Form
from ..compiler.calls import open_calls
from ..compiler.graph import Node, apply, placeholder, placeholders, replace
from ..compiler.stages import Arrays
from ..compiler.tracing import trace
from ..errors import InputError, listing
from ..kernel.plain import Plain
from .alignment import Alignment, align
from .atoms import WHICH
from .axes import Axes
from .core import Population
from .derived import by_event
from .fixed import fixed_columns, from_stored_draws, with_atoms_split
from .independence import check_independence, tied
from .labels import Labels, all_cases
from .latents import latent_behind
from .layout import POSITION, Layout
from .noncentred import Carrier
from .plain_model import PlainModel, total
from .roles import (
    check_hyperparameters,
    check_labels,
    check_namesakes,
    check_one_event,
    check_other_sites,
    is_stored,
    label_sites,
    pooled_sites,
    with_shared_as_columns,
)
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
    model = align(with_arguments(function, layout, args, kwargs), layout, parameters)
    check_table = getattr(getattr(function, "func", function), "check_table", Population.check_table)
    simulate, model = model.simulate, with_atoms_split(model)
    read = partial(_read, model, posterior, parameters is not None, check_table, simulate)
    labels = label_sites(model.sites, model.layout, posterior or {}, model.joint)
    missing = {name: axes for name, axes in labels.items() if not is_stored(model.sites[name], posterior or {})}
    if missing != labels:
        # Labels that may be tied together, as in a Markov chain, are taken from the posterior like hyperparameters.
        with suppress(InputError):
            population = read(labels)
            if population.labels and population.labels.followed:
                return population
    return read(missing)


def with_arguments(
    function: Callable[..., Any], layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """The model with its arguments, other than the covariates."""
    return partial(function, *args, **(layout.assumed_by(function) | getattr(function, "keywords", {}) | kwargs))


def _read(
    model: Alignment,
    posterior: dict[str, Form] | None,
    asked: bool,
    check_table: Callable[..., None],
    simulate: Callable[..., Arrays],
    labels: dict[str, Axes],
) -> Population:
    """Read the model as if the labels were columns, and then sum over them."""
    as_given, layout, sites, model = model, model.layout, model.sites, model.with_columns(labels)
    cases = all_cases({name: sites[name].choices or range(0) for name in labels}, model.layout.forms)
    hyper_inputs = _hyper_inputs(model, posterior)
    nodes, terms = _trace_sites(model, hyper_inputs)
    named = [name for name in model.axes if name not in labels]
    carriers, nodes, terms, log_jacobians = _centre(model, nodes, terms, posterior, asked)
    if not model.joint and pooled_sites(nodes, terms, sites, layout, bool(posterior)):
        pooled = dataclasses.replace(as_given, axes={}, shared=tuple(named))
        return _read(pooled, posterior, asked, check_table, pooled.simulate, {})
    if not model.joint:
        check_one_event(named, terms, sites, posterior or {}, layout, asked)
    terms = with_shared_as_columns(model.shared, nodes, terms, sites, layout)
    site_of = {column: name for name, carrier in carriers.items() for column in carrier.columns}
    measured = {name: axes for name, axes in model.axes.items() if name in site_of and name not in labels}
    pinned, namesakes, atoms = fixed_columns(model, nodes, site_of, bool(labels))
    if not (measured or pinned):
        raise InputError(f"No sample site is an event parameter. The catalog's columns are {listing(layout.forms)}.")
    model = dataclasses.replace(model, axes=measured | labels)

    on_events = set(carriers)
    on_events |= {name for name in sites if (terms[name][0] if name in terms else nodes[name]).kinds - {"hyper"}}
    derived = {name: nodes[name] for name in sites if name in on_events - {*site_of, *terms}}
    plates = {names for name, carrier in carriers.items() if (names := sites[name].plates_at(carrier.axes))}
    check_labels(labels, sites, terms, derived, layout)
    check_other_sites(sites, terms, carriers, on_events, plates)
    check_namesakes(sites, nodes, terms, site_of | {name: name for name in pinned}, layout, model.joint)
    derived = from_stored_draws(model, {name: x for name, x in derived.items() if name not in pinned}, atoms)

    own_terms = [_by_event(model, name, x, terms[name], log_jacobians.get(name)) for name, x in carriers.items()]
    one_event = _one_event(model, own_terms if posterior is None else open_calls(own_terms))
    graph = None if "catalog" in one_event.kinds else one_event
    hyper = [site for name, site in sites.items() if name not in on_events]
    check_hyperparameters(hyper, [own_terms, derived, pinned], terms, posterior, plates, layout)

    as_written = PlainModel(model, carriers, {name: nodes[name] for name in log_jacobians})
    hyper_inputs = {name: x for name, x in hyper_inputs.items() if name not in on_events}
    plain, summed = _plain(as_written, model, own_terms, hyper_inputs), None
    of_events = {name: by_event(model, name, x, plates) for name, x in derived.items() if model.joint}
    derived = {name: of_events.get(name) or x for name, x in derived.items()} | {x: model.input(x) for x in labels}
    model = dataclasses.replace(model, axes=measured)
    parameters = [name for name in (*measured, *pinned) if not name.endswith(WHICH)]
    if labels:
        summed = Labels(cases, graph, plain, not labels.keys() & placeholders(one_event, "catalog").keys())
        graph, plain = summed.summed_graph(), _plain(summed.summed_plainly, model, own_terms, hyper_inputs)

    first_event = {name: layout.covariates[name][0] for name in model.covariates}
    hyper_plates = {name for site in hyper if site.name in terms for name in site.plates.values()}
    return Population(
        parameters=tuple(dict.fromkeys(parameters)),
        num_events=layout.size,
        graph=graph,
        plain=plain,
        varies_by=tuple(
            placeholders(pinned, "event") | (plain.covariates if graph is None else placeholders(graph, "event"))
        ),
        hyperprior=without_sites(partial(model.call, **first_event), on_events.union(*plates) - hyper_plates),
        for_fit=posterior is None,
        sites=frozenset(sites),
        derived=derived,
        joint=model.joint,
        catalog_wide=frozenset(name for name, x in of_events.items() if x is None),
        discrete=frozenset(name for name in parameters if sites[name].dtype.kind != "f"),
        circular=frozenset(name for name in measured if sites[name].circular),
        constants={name: site.value for name, site in sites.items() if site.value is not None and name in layout.forms},
        simulate=partial(simulate, [site.name for site in hyper if site.kind != "deterministic"]),
        check_table=check_table,
        check_independence=partial(
            check_independence, {x.columns[0]: t for x, t in zip(carriers.values(), own_terms, strict=True)}, cases
        ),
        labels=summed,
        event_axes=measured,
        pinned=pinned,
        atoms=atoms,
        namesakes=namesakes,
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
        traced, terms = run_model(model.given(values), {}, covariates), {}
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
    model: Alignment, nodes: dict[str, Node], terms: dict[str, Term], posterior: dict[str, Form] | None, asked: bool
) -> tuple[dict[str, Carrier], dict[str, Node], dict[str, Term], dict[str, Node]]:
    """Rewrite the model so that non-centred sites are given, and their latents follow. The last are log Jacobians."""
    carriers = {name: Carrier((name,), axes) for name, axes in model.axes.items() if model.sites[name].kind == "latent"}
    pending = [name for name in model.axes if name not in carriers]
    log_jacobians: dict[str, Node] = {}
    while pending:
        settled: tuple[str, ...] = (pending[0],)
        if found := latent_behind(pending, model, nodes, terms, posterior, asked):
            latent, solution = found
            carriers[latent], settled = solution.carrier, solution.carrier.columns
            nodes, terms, log_jacobians = replace((nodes, terms, log_jacobians), solution.values)
            log_jacobians[latent] = solution.log_jacobian
        pending = [name for name in pending if name not in settled]
    return carriers, nodes, terms, log_jacobians


def _by_event(model: Alignment, name: str, carrier: Carrier, term: Term, log_jacobian: Node | None) -> Term:
    if any(axis >= len(term[0].shape) for axis in carrier.axes):
        raise tied(carrier.columns[0])
    log_prob, inside = apply(partial(model.by_event, name, carrier.axes), *term)
    return apply(jnp.add, log_prob, log_jacobian) if log_jacobian else log_prob, inside


def _one_event(model: Alignment, terms: list[Term]) -> Node:
    """One event's log density. It still reads the whole catalog if the compiler cannot take it out of the plate."""
    return apply(total, jax.tree.map(model.own_element, terms) if model.joint else terms)


def _plain(function: Callable[..., Any], model: Alignment, terms: list[Term], hyper: dict[str, Node]) -> Plain:
    columns = {name: model.layout.column(name) for name in model.axes}
    position = {POSITION: model.position} if model.joint else {}
    return Plain(function, (columns, model.covariates | position, hyper), tuple(jax.tree.leaves((terms, position))))
