"""How a NumPyro model lines up with a catalog: as the model of one event, or of all in a plate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from ..catalog.events import Form
from ..compiler.elements import element_of
from ..compiler.graph import Node, placeholder
from ..compiler.stages import Arrays
from ..errors import InputError, listing
from .axes import Axes, events_first, in_place, one_events
from .layout import POSITION, Layout
from .roles import parameter_sites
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
    axes: dict[str, Axes]
    """Each event parameter's axes of events."""
    shared: tuple[str, ...] = ()
    """The sites that are named like columns, and that all events of a joint model share."""

    @property
    def joint(self) -> bool:
        """Whether the sites hold all events."""
        return all(self.axes.values())

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape of an array with one number for each event that the model has."""
        return (self.layout.size,) if self.joint else ()

    @property
    def position(self) -> Node:
        """The input that picks an event out of a joint model."""
        return placeholder("event", POSITION, (), int)

    def with_columns(self, axes: dict[str, Axes]) -> "Alignment":
        """As if the catalog had a column for each of these sites."""
        forms = {n: Form(one_events(self.sites[n].shape, x), self.sites[n].dtype) for n, x in axes.items()}
        return replace(self, layout=self.layout._replace(forms=self.layout.forms | forms), axes=self.axes | axes)

    def given(self, values: Arrays) -> Callable[..., Any]:
        """The model with these values in place."""
        return given(self.call, values, dict(x.tree for x in self.sites.values() if x.tree and x.name in values))

    def input(self, name: str) -> Node:
        """The column that a site takes: one sample, or in a joint model one for each event."""
        column = self.layout.column(name)
        return placeholder("catalog", name, (self.layout.size, *column.shape), column.dtype) if self.joint else column

    def as_site(self, name: str, column: Array, dtype: Any = None) -> Array:
        """A column in its site's shape, and by default its type. A single row gives an event axis of length 1."""
        site = self.sites[name]
        return in_place(column, site.shape, self.axes[name]).astype(dtype or site.dtype)

    def by_event(self, name: str, axes: Axes, log_prob: Array, inside: Array) -> tuple[Array, Array]:
        """The term of a site, summed over all axes but those of the events."""
        shape = [self.sites[name].shape[axis] if axis in axes else n for axis, n in enumerate(log_prob.shape)]
        log_prob, inside = (events_first(jnp.broadcast_to(x, shape), axes) for x in (log_prob, inside))
        others = tuple(range(len(self.batch), log_prob.ndim))
        return log_prob.sum(others), inside.all(others)

    def own_element(self, array: Node, index: tuple[int, ...] = (), rows: Mapping[Node, Node] | None = None) -> Node:
        """One event's element of an array by event. ``rows`` has its row of any input that is not a column."""
        rows = {self.input(name): self.layout.column(name) for name in self.axes} | dict(rows or {})
        return element_of(array, (self.position, *index), {whole: (0, row) for whole, row in rows.items()})

    def simulate(self, hyper_names: list[str], key: Array, hyper: Arrays) -> Arrays:
        """New parameters for every event, at one hyper draw."""
        layout = self.layout
        model = self.given({name: hyper[name] for name in hyper_names if name in hyper})

        def run(key: Array, covariates: Arrays) -> Arrays:
            traced = run_model(handlers.seed(model, key), {}, covariates)
            own = {name: events_first(jnp.asarray(traced[name]["value"]), axes) for name, axes in self.axes.items()}
            return own | {name: jnp.stack([traced[name]["value"]] * layout.size) for name in self.shared}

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
        axes = {name: sites[name].event_axes(layout.forms[name], layout.size) for name in names}
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        return error
    if any(axes.values()):
        shared = tuple(name for name in axes if not axes[name])
        return Alignment(call, layout, covariates, sites, {name: x for name, x in axes.items() if x}, shared)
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
