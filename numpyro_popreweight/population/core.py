"""What the rest of the package needs to know of a population."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.events import Event, Samples, SampleTable
from ..catalog.priors import Prior
from ..catalog.tables import Table
from ..compiler import graph
from ..compiler.graph import Node, ancestry, evaluate, placeholders
from ..compiler.stages import Stages
from ..compiler.tracing import precision
from ..errors import about
from ..kernel.executables import run
from ..kernel.interface import LogDensity
from ..kernel.plain import Plain
from ..kernel.rows import RowFunction
from .atoms import WHICH
from .axes import Axes, events_first, possible_axes
from .bounds import log_densities, off_bounds
from .labels import Labels
from .layout import POSITION


@dataclass(frozen=True)
class Population:
    """The density of one event's parameters given the hyperparameters."""

    parameters: tuple[str, ...]
    num_events: int
    graph: Node | None
    """The log density for the compiler, or None if the plain path does the work."""
    plain: Plain
    varies_by: tuple[str, ...]
    """The covariates that make it differ between events."""
    hyperprior: Callable[[], dict[str, Any]] | None
    """A NumPyro model of the hyperparameters alone, which returns them."""
    for_fit: bool
    sites: frozenset[str] = frozenset()
    derived: dict[str, Node] = field(default_factory=dict)
    joint: bool = False
    """Whether the derived sites are computed from all events at once."""
    catalog_wide: frozenset[str] = frozenset()
    """The derived sites that have no event axis."""
    discrete: frozenset[str] = frozenset()
    circular: frozenset[str] = frozenset()
    constants: Table = field(default_factory=dict)
    """The deterministic sites that are plain numbers and are named like columns."""
    simulate: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None
    """From a key and one hyper draw, new parameters for every event. A `Density` has no way to."""
    check_table: Callable[[Table], None] = lambda table: None
    """The model's attribute of this name, if it has one. It may refuse an event's table."""
    check_independence: Callable[[Catalog, Table], None] = lambda catalog, hyper: None
    """Refuses events that prove to be tied together, where the graph could not tell."""
    trial_draws: Table = field(default_factory=dict)
    """Some hyper draws, at which to find out how the density behaves at a bound."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and greatest value of each column in a few events."""
    follows_fit: bool = False
    """Whether the posterior is a result of `fit`, whose treatment of the samples must be kept."""
    labels: Labels | None = None
    """The discrete latents that the density is summed over. They are also among the derived sites."""
    event_axes: dict[str, Axes] = field(default_factory=dict)
    """Where the events are in each parameter's site."""
    pinned: dict[str, Node] = field(default_factory=dict)
    """The parameters that no sample can match, as functions of the others and of the hyperparameters."""
    atoms: dict[str, int] = field(default_factory=dict)
    """Those of them that are pinned only at point masses, and how many they have."""
    namesakes: dict[str, Node] = field(default_factory=dict)
    """The derived sites that are named like columns, for one event. The samples tell whether they are pinned."""
    _priors: dict[int, tuple[Prior, Prior]] = field(default_factory=dict)

    @cached_property
    def density(self) -> LogDensity:
        """The density, ready for the kernel."""
        with precision(self.plain.dtype):
            return self.plain if self.graph is None else Stages(self.graph, self.for_fit)

    @property
    def names(self) -> frozenset[str]:
        """The names that mean something to the model, and so never stand for weights."""
        return self.sites.union(self.parameters, self.plain.columns, self.plain.hyper)

    @property
    def has_edges(self) -> bool:
        """Whether a column is compared with a hyperparameter, as at a bound of the support."""
        comparisons = (
            node for node in ancestry(self.graph or self.plain.traced) if node.op in ("lt", "le", "gt", "ge")
        )
        return any(node.mixed and not any(x.mixed for x in node.operands) for node in comparisons)

    @property
    def knows_bounds(self) -> bool:
        """Whether the density is sure to be zero wherever a parameter cannot be, as a NumPyro model's is."""
        return self.simulate is not None

    def holding(self, fixed: Table) -> "Population":
        """With some hyperparameters constant, which lets more of the work leave the inner loop."""
        inputs = placeholders(self.graph, "hyper")
        constants = {x: Node(x, value=fixed[name].astype(x.dtype)) for name, x in inputs.items() if name in fixed}
        # With none left there is nothing to gain, and each new value would be compiled anew.
        return self if len(constants) == len(inputs) else replace(self, graph=graph.replace(self.graph, constants))

    def pinning(self, names: Collection[str]) -> "Population":
        """With any of these namesakes as pinned parameters."""
        if not (moved := {name: node for name, node in self.namesakes.items() if name in names}):
            return self
        derived = {name: node for name, node in self.derived.items() if name not in moved}
        return replace(self, parameters=(*self.parameters, *moved), pinned=self.pinned | moved, derived=derived)

    def samples(self, source: SampleTable, covariates: Table, density: LogDensity | None = None) -> Samples:
        """A table's columns and base weights, as this population's density needs them."""
        density = density or self.density
        if id(source.prior) not in self._priors:  # The prior is kept too, so that no other can take its id.
            self._priors[id(source.prior)] = source.prior, source.prior._wrapping(RowFunction)
        prior = self._priors[id(source.prior)][1]
        atoms = {name + WHICH: count for name, count in self.atoms.items()}
        adjust = partial(
            off_bounds,
            parameters=self.parameters,
            bounds=self._bounds,
            log_prior=lambda table: prior.log_density(table, self.parameters),
            log_population=lambda table: log_densities(
                density, table | _on_atoms(table, atoms), covariates, self.trial_draws
            ),
            vanishing_too=self.for_fit or self.follows_fit,
        )
        dtypes = {name: x.dtype for name, x in density.columns.items() if name not in atoms}
        samples = source.samples(self.parameters, dtypes, prior, adjust)
        with about(source.label):
            self.check_table(samples.table)
        return samples._replace(columns=samples.columns | _on_atoms(samples.table, atoms))

    @cached_property
    def _bounds(self) -> np.ndarray:
        """The numbers that may be bounds: the usual ones, and all that the model holds."""
        held = [node.value for node in ancestry(self.plain.traced) if node.value is not None and node.is_float]
        numbers = np.concatenate([[0.0, 1.0, -1.0], *(x.ravel() for x in held if x.size <= 16)])
        return numbers[abs(numbers) < 1e30]

    def covariates(self, known: Mapping[str, Any], position: int = 0, density: LogDensity | None = None) -> Table:
        """What else the density needs to know of an event."""
        known = {**known, POSITION: position}
        return {
            name: np.asarray(known[name], node.dtype) for name, node in (density or self.density).covariates.items()
        }

    def pinned_covariates(self, known: Mapping[str, Any], position: int) -> Table:
        """The same for the pinned parameters."""
        known = {**known, POSITION: position}
        return {name: np.asarray(known[name], x.dtype) for name, x in placeholders(self.pinned, "event").items()}

    def is_enumerated(self, event: Event) -> bool:
        """Whether the rows list discrete values with their probabilities, so that sums over them are exact."""
        whole = (name in self.discrete or event.forms[name].dtype.kind != "f" for name in self.parameters)
        return event.weights is not None and all(whole)

    def by_event(self, name: str, fitted: np.ndarray) -> np.ndarray:
        """A joint fit's own draws of a parameter, by draw and event."""
        axes = self.event_axes.get(name, ())
        if axes not in possible_axes(fitted.shape[1:], self.num_events):
            return fitted
        return events_first(fitted, tuple(axis + 1 for axis in axes)).swapaxes(0, 1)

    def derive(self, draws: dict[str, Any], hyper: dict[str, Any], covariates: dict[str, Any]) -> dict[str, np.ndarray]:
        """The derived sites, from columns of shape ``(draw, event, ...)`` and hyperparameters by draw."""
        given = {"catalog" if self.joint else "sample": draws, "hyper": hyper, "event": covariates}
        inputs = {
            kind: {name: np.asarray(values[name], x.dtype) for name, x in placeholders(self.derived, kind).items()}
            for kind, values in given.items()
        }
        values = run(_derive, inputs.pop("event"), inputs, outputs=tuple(self.derived.values()), joint=self.joint)
        return dict(zip(self.derived, map(np.array, values), strict=True))


def _on_atoms(table: Table, atoms: dict[str, int]) -> Table:
    """Stand-ins for the columns that say which point a row is on, for trying the density on the samples."""
    size = len(next(iter(table.values())))
    return {name: np.arange(size, dtype=np.int32) % (count + 1) for name, count in atoms.items()}


def _derive(covariates: dict[str, Any], by_draw: dict[str, Any], *, outputs: tuple[Node, ...], joint: bool) -> Any:
    def at_draw(draw: dict[str, Any]) -> Any:
        if joint:
            return evaluate(outputs, **draw)
        at_event = partial(evaluate, outputs, hyper=draw["hyper"])
        size = max(map(len, (*draw["sample"].values(), *covariates.values())), default=1)
        return jax.vmap(at_event, axis_size=size)(sample=draw["sample"], event=covariates)

    return jax.lax.map(at_draw, by_draw)
