"""How a NumPyro model lines up with a catalog: as the model of one event, or of all in a plate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from ..compiler.graph import Node, placeholder
from ..compiler.stages import Arrays
from ..errors import InputError, listing
from .layout import Layout
from .roles import SHARED, parameter_sites
from .sites import Site, given, run_model, survey


@dataclass(frozen=True)
class Alignment:
    """A model, and where the events are in its sites."""

    call: Callable[..., Any]
    """The model with its arguments, other than one event's covariates."""
    layout: Layout
    covariates: dict[str, Node]
    """What a model of one event takes as keyword arguments."""
    sites: dict[str, Site]
    axes: dict[str, int | None]
    """Each event parameter's axis of events, or None in a model of one event."""

    @property
    def joint(self) -> bool:
        """Whether the sites hold all events."""
        return None not in self.axes.values()

    def input(self, name: str) -> Node:
        """The column that a site takes: one sample, or in a joint model one for each event."""
        column = self.layout.column(name)
        return placeholder("catalog", name, (self.layout.size, *column.shape), column.dtype) if self.joint else column

    def as_site(self, name: str, column: Array, dtype: Any = None) -> Array:
        """A column in its site's shape, and by default its type. A single row gives an event axis of length 1."""
        site, axis = self.sites[name], self.axes[name]
        if axis is None:
            return column.reshape(site.shape).astype(dtype or site.dtype)
        others = site.shape[:axis] + site.shape[axis + 1 :]
        return jnp.moveaxis(column.reshape(-1, *others), 0, axis).astype(dtype or site.dtype)

    def by_event(self, name: str, log_prob: Array, inside: Array) -> tuple[Array, Array]:
        """The term of a parameter's site, summed over all axes but that of the events."""
        if (axis := self.axes[name]) is None:
            return log_prob.sum(), inside.all()
        log_prob, inside = (jnp.moveaxis(x, axis, 0) for x in (log_prob, inside))
        shape, others = (self.layout.size, *log_prob.shape[1:]), tuple(range(1, log_prob.ndim))
        return jnp.broadcast_to(log_prob, shape).sum(others), jnp.broadcast_to(inside, shape).all(others)

    def simulate(self, hyper_names: list[str], key: Array, hyper: Arrays) -> Arrays:
        """New parameters for every event, at one hyper draw."""
        layout = self.layout
        model = given(self.call, {name: hyper[name] for name in hyper_names if name in hyper})

        def run(key: Array, covariates: Arrays) -> Arrays:
            traced = run_model(handlers.seed(model, key), {}, covariates)
            values = {name: jnp.atleast_1d(traced[name]["value"]) for name in self.axes}
            return {name: jnp.moveaxis(values[name], axis or 0, 0) for name, axis in self.axes.items()}

        covariates = {name: layout.covariates[name] for name in self.covariates}
        drawn = run(key, {}) if self.joint else jax.vmap(run)(jax.random.split(key, layout.size), covariates)
        return {name: x.reshape(layout.size, *layout.forms[name].shape) for name, x in drawn.items()}


def align(call: Callable[..., Any], layout: Layout, parameters: list[str] | None) -> Alignment:
    """Find out whether the model is of one event, and takes one event's covariates, or of all, and takes all."""
    attempt = partial(_attempt, layout, parameters)
    if not layout.covariates:
        return _or_refusal([attempt(call, {})], layout)
    with_one = attempt(call, layout.covariate_inputs())
    if isinstance(with_one, Alignment) and not with_one.joint:
        return with_one
    with_all = attempt(partial(call, **layout.covariates), {})
    if isinstance(with_all, Alignment) and (with_all.joint or layout.size == 1):
        return with_all
    return _or_refusal([x for x in (with_one, with_all) if isinstance(x, Exception)], layout)


def _attempt(
    layout: Layout, parameters: list[str] | None, call: Callable[..., Any], covariates: dict[str, Node]
) -> Alignment | Exception:
    try:
        sites = survey(call, covariates)
        names = parameter_sites(sites, layout, parameters)
        axes = {name: sites[name].event_axis(layout.forms[name], layout.size) for name in names}
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        return error
    outside = [name for name, axis in axes.items() if axis is None]
    if 0 < len(outside) < len(axes):
        return InputError(
            f"Site {listing(outside)} is named like a column but is outside the events' plate. If it is a "
            "hyperparameter, and the column is something else of that name, pass "
            f"parameters={[name for name in axes if name not in outside]}. {SHARED}"
        )
    return Alignment(call, layout, covariates, sites, axes)


def _or_refusal(outcomes: list[Any], layout: Layout) -> Alignment:
    """The alignment among these, or else the most telling of the errors."""
    outcome = min(outcomes, key=lambda error: not isinstance(error, InputError), default=None)
    if isinstance(outcome, Alignment):
        return outcome
    if outcome is None or (type(outcome) is TypeError and "argument" in str(outcome)):
        raise InputError(
            f"The model could not be called with model_args, model_kwargs and, as keyword arguments, the covariates "
            f"({listing(layout.covariates)}): {outcome}. A function of (event, hyper) goes inside Density(...)."
        ) from outcome
    raise outcome
