"""What the rest of the package needs to know of a population."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.events import Event, Form, Samples
from ..catalog.tables import Table
from ..compiler import graph
from ..compiler.graph import Node, evaluate, placeholder, placeholders
from ..compiler.stages import Stages
from ..errors import InputError, about, listing
from ..kernel.executables import run

POSITION = "position in the catalog"
"""The covariate that picks an event out of a joint model's plate."""


class Layout(NamedTuple):
    """A catalog without its samples."""

    size: int
    forms: dict[str, Form]
    covariates: dict[str, np.ndarray]
    covers: tuple[str, ...]
    """The parameters that the default priors serve separately."""
    assumptions: list[Mapping[str, Any]]

    @classmethod
    def of(cls, catalog: Catalog) -> "Layout":
        priors = {id(event.prior): event.prior for event in catalog.events.values()}.values()
        covers = tuple(dict.fromkeys(name for prior in priors for name in prior.covers))
        return cls(len(catalog), catalog.forms, catalog.covariates, covers, [prior.assumptions for prior in priors])

    def assumed_by(self, model: Callable[..., Any]) -> dict[str, Any]:
        """The priors' assumptions that a model has arguments for."""
        shared: dict[str, Any] = {}
        for name, value in (item for assumptions in self.assumptions for item in assumptions.items()):
            if name in inspect.signature(model).parameters and shared.setdefault(name, value) != value:
                raise InputError(
                    f"The events differ in their {name}: {shared[name]} and {value}. Read them all with one."
                )
        return shared

    def column(self, name: str) -> Node:
        """The input for one sample of a column."""
        if name not in self.forms:
            raise InputError(f"The parameter {name!r} is not a numeric column. The catalog has {listing(self.forms)}.")
        return placeholder("sample", name, *self.forms[name])

    def covariate_inputs(self) -> dict[str, Node]:
        """The inputs for one event's covariates."""
        return {name: placeholder("event", name, x.shape[1:], x.dtype) for name, x in self.covariates.items()}


@dataclass(frozen=True)
class Population:
    """The density of one event's parameters given the hyperparameters."""

    parameters: tuple[str, ...]
    log_density: Node
    hyperprior: Callable[[], dict[str, Any]] | None
    """A NumPyro model of the hyperparameters alone, which returns them."""
    derived: dict[str, Node] = field(default_factory=dict)
    joint: bool = False
    """Whether the derived sites are computed from all events at once."""
    catalog_wide: frozenset[str] = frozenset()
    """The derived sites that have no event axis."""
    discrete: frozenset[str] = frozenset()
    simulate: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None
    """From a key and one hyper draw, new parameters for every event. A `Density` has no way to."""
    check_table: Callable[[Table], None] = lambda table: None
    """The model's attribute of this name, if it has one. It may refuse an event's table."""

    @cached_property
    def stages(self) -> Stages:
        """The density, ready for the kernel."""
        return Stages(self.log_density)

    def holding(self, fixed: dict[str, np.ndarray]) -> "Population":
        """With some hyperparameters constant, which lets more of the work leave the inner loop."""
        inputs = placeholders(self.log_density, "hyper")
        constants = {x: Node(x, value=fixed[name].astype(x.dtype)) for name, x in inputs.items() if name in fixed}
        # With none left there is nothing to gain, and each new value would be compiled anew.
        return (
            self
            if len(constants) == len(inputs)
            else replace(self, log_density=graph.replace(self.log_density, constants))
        )

    def samples(self, event: Event) -> Samples:
        """An event's columns and base weights, as this population needs them."""
        if event.total is not None and self.stages.covariates:
            raise InputError(
                f"The population differs between events (by {listing(self.stages.covariates)}), so one set of "
                "injections cannot give ξ. Make the covariate a column of both, or pass a function as selection=."
            )
        samples = event.samples(self.parameters, {name: node.dtype for name, node in self.stages.columns.items()})
        with about(event.label):
            self.check_table(samples.table)
        return samples

    def covariates(self, event: Event, position: int) -> dict[str, np.ndarray]:
        """What else the density needs to know of an event."""
        known = event.covariates | {POSITION: position}
        return {name: np.asarray(known[name], node.dtype) for name, node in self.stages.covariates.items()}

    def is_enumerated(self, event: Event) -> bool:
        """Whether the rows list discrete values with their probabilities, so that sums over them are exact."""
        whole = (name in self.discrete or event.forms[name].dtype.kind != "f" for name in self.parameters)
        return event.weights is not None and event.total is None and all(whole)

    def derive(self, draws: dict[str, Any], hyper: dict[str, Any], covariates: dict[str, Any]) -> dict[str, np.ndarray]:
        """The derived sites, from columns of shape ``(draw, event, ...)`` and hyperparameters by draw."""
        given = {"catalog" if self.joint else "sample": draws, "hyper": hyper, "event": covariates}
        inputs = {
            kind: {name: np.asarray(values[name], x.dtype) for name, x in placeholders(self.derived, kind).items()}
            for kind, values in given.items()
        }
        values = run(_derive, inputs.pop("event"), inputs, outputs=tuple(self.derived.values()), joint=self.joint)
        return dict(zip(self.derived, map(np.array, values), strict=True))


def _derive(covariates: dict[str, Any], by_draw: dict[str, Any], *, outputs: tuple[Node, ...], joint: bool) -> Any:
    def at_draw(draw: dict[str, Any]) -> Any:
        if joint:
            return evaluate(outputs, **draw)
        at_event = jax.vmap(lambda sample, event: evaluate(outputs, sample=sample, event=event, hyper=draw["hyper"]))
        return at_event(draw["sample"], covariates)

    return jax.lax.map(at_draw, by_draw)
