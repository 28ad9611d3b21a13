"""Selection effects: the fraction ξ(Λ) of a population that would be detected, in each form that users have it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..catalog.events import Samples
from ..catalog.injections import Injections
from ..catalog.tables import Table
from ..compiler.graph import ancestry, largest, placeholder
from ..compiler.stages import Arrays
from ..compiler.tracing import precision, trace
from ..errors import InputError, about, listing
from ..kernel.rows import node_by_row
from ..kernel.sweeper import Sweeper, Weighed
from ..kernel.workers import cores, in_order
from ..results.fit_record import log_evidence_variance
from ..scripts.lifting import NotSeparable
from .core import Population
from .failures import check_evidence
from .layout import POSITION
from .script import Script, check_evidences, probe_draws

SelectionArgument = Injections | Callable[[Arrays], ArrayLike] | Literal[False] | None
_WORTH_A_SWEEP = 5 * 10**7  # Weights. Fewer take less time than to compile it.


class Detected(NamedTuple):
    """ξ at one hyper draw."""

    log_fraction: Array
    variance: Array | None = None
    """The Monte Carlo variance of that, if it has any."""


class Selection:
    """Every event is detected. The subclasses say otherwise."""

    @staticmethod
    def of(selection: SelectionArgument) -> "Selection":
        """What ``selection=`` stands for."""
        if selection is None or selection is False:
            return Selection()
        if isinstance(selection, Injections):
            return ByInjections(selection)
        if callable(selection):
            return ByFunction(selection)
        raise InputError(f"selection= takes Injections, a function from hyper to log ξ, or False; not {selection!r}.")

    def samples(self, population: Population) -> list[tuple[Samples, Table]]:
        """Any samples, with their covariates, that a fit weighs along with the events."""
        return []

    def in_fit(self, hyper: Arrays, log_evidence: Array, ess: Array) -> Detected:
        """ξ at one hyper draw, given the evidence and ESS of each of those."""
        return Detected(jnp.zeros(()))

    def at_draws(self, population: Population, hyper: Table, count: int) -> np.ndarray:
        """log ξ at each hyper draw."""
        return np.zeros(count)

    def detect(
        self, population: Population, hyper: Table, size: int, rng: np.random.Generator, only: str | None
    ) -> Table:
        """``size`` new events at each hyper draw, a whole number of catalogs. ``only`` spares the other parameters."""
        if isinstance(population, Script):
            raise InputError(
                "A script cannot be sampled, so pass its own injections as selection=Injections(found, total=total, "
                "prior=IN_MODEL). If it has none, give the population as a NumPyro model of one event."
            )
        if (simulate := population.simulate) is None:
            raise InputError(
                "A Density cannot be sampled, so pass Injections as selection=. If every event is detected, any points "
                "that cover the population will do: Injections({'theta': grid}, total=len(grid), prior=FLAT)."
            )
        count = len(next(iter(hyper.values())))

        def at_draw(pair: tuple[Array, Arrays]) -> Arrays:
            drawn = jax.vmap(simulate, (0, None))(*pair)
            return {only: drawn[only]} if only in drawn else drawn

        keys = jax.random.split(jax.random.key(rng.integers(2**63)), (count, size // population.num_events))
        simulated = jax.jit(partial(jax.lax.map, at_draw))((keys, hyper))
        return {name: np.asarray(x).reshape(count, size, *x.shape[3:]) for name, x in simulated.items()}


@dataclass(frozen=True)
class ByFunction(Selection):
    """ξ from the user's formula."""

    function: Callable[[Arrays], ArrayLike]

    def in_fit(self, hyper: Arrays, log_evidence: Array, ess: Array) -> Detected:
        return Detected(self._at(hyper))

    def at_draws(self, population: Population, hyper: Table, count: int) -> np.ndarray:
        with precision("float64"):
            inputs = {name: placeholder("hyper", name, x.shape[1:], x.dtype) for name, x in hyper.items()}
            values = node_by_row(trace(self._at, inputs), "hyper", hyper, count)
        if not np.isfinite(values).all():
            draw = np.flatnonzero(~np.isfinite(values))[0]
            raise InputError(
                f"log ξ is {values[draw]} at hyper draw {draw}. The selection must cover every fitted population."
            )
        return values

    def detect(
        self, population: Population, hyper: Table, size: int, rng: np.random.Generator, only: str | None
    ) -> Table:
        raise needs_injections()

    def _at(self, hyper: Arrays) -> Array:
        try:
            value = jnp.asarray(self.function(hyper), float)
        except KeyError as error:
            raise InputError(
                f"The selection function asks for {error}, but `hyper` holds {listing(hyper, 30)}."
            ) from error
        except jax.errors.JAXTypeError as error:
            raise InputError("The selection function must use jax.numpy and jax.scipy, not NumPy or SciPy.") from error
        if value.size != 1:
            raise InputError(f"The selection function must return one number, log ξ; it returned shape {value.shape}.")
        return value.reshape(())


class ByScript(Selection):
    """ξ as a script has it: all that its likelihood counts once for each event."""

    def at_draws(self, population: Population, hyper: Table, count: int) -> np.ndarray:
        assert isinstance(population, Script)
        if (node := population.log_selection) is None:
            raise InputError("The script's selection term cannot be shared out among its events. Pass selection=.")
        with precision(population.plain.dtype):
            if not node.kinds:
                return np.full(count, population.reader.probes[0]([node])[0], float)
            with suppress(InputError, NotSeparable):
                if largest(ancestry(node)) * count > _WORTH_A_SWEEP and (sums := population.of_injections()):
                    return _swept(sums, hyper, count)
            return node_by_row(node, "hyper", hyper, count).astype(float)


@dataclass(frozen=True)
class ByInjections(Selection):
    """ξ as the evidence of the found injections."""

    injections: Injections

    def samples(self, population: Population) -> list[tuple[Samples, Table]]:
        if isinstance(population, Script):
            return [(population.samples(self.injections.found, {}), {})]
        if population.pinned:
            raise InputError(
                f"The model fixes the column {listing(population.pinned)} where no injection lies, so they cannot give "
                "ξ. Pass a function as selection=, or give that site a spread."
            )
        if POSITION in population.varies_by:
            raise InputError(
                "The joint model may treat its events differently, so one set of injections cannot give ξ. Write it "
                "for one event, without the plate and with any covariate as a column, or pass a function as selection=."
            )
        if population.varies_by:
            raise InputError(
                f"The population differs between events (by {listing(population.varies_by)}), so one set of "
                "injections cannot give ξ. Make the covariate a column of both, or pass a function as selection=."
            )
        covariates, injections = population.covariates({}), self.injections._settled(population.names)
        samples = population.samples(injections.found, covariates)
        return [(samples._replace(log_base=samples.log_base + injections.log_fraction), covariates)]

    def in_fit(self, hyper: Arrays, log_evidence: Array, ess: Array) -> Detected:
        return Detected(log_evidence[0], log_evidence_variance(ess[0], self.injections.total))

    def at_draws(self, population: Population, hyper: Table, count: int) -> np.ndarray:
        return self._weigh(population, hyper, count, None)[1].log_evidence

    def detect(
        self, population: Population, hyper: Table, size: int, rng: np.random.Generator, only: str | None
    ) -> Table:
        count = len(next(iter(hyper.values())))
        table, weighed = self._weigh(population, hyper, count, rng.random(count * size), size)
        return {name: table[name][weighed.row.reshape(count, size)] for name in self.injections.found.forms}

    def _weigh(
        self, population: Population, hyper: Table, count: int, uniforms: np.ndarray | None, repeats: int = 1
    ) -> tuple[Table, Weighed]:
        if isinstance(population, Script):
            if (own := population.of_injections(self.injections.found)) is None:
                raise InputError("The script has no sum over injections, so it cannot weigh these. Use a Density.")
            population = own
        ((samples, covariates),) = self.samples(population)
        sweeper = Sweeper(population.density, hyper, count, [len(self.injections)], 2 * cores(), repeats)
        with ThreadPoolExecutor(cores()) as threads, about(self.injections.found.label):
            in_threads = partial(in_order, threads, ahead=2 * cores())
            weighed = sweeper.weigh(samples.columns, samples.log_base, covariates, uniforms, map_calls=in_threads)
            log_detected = weighed.log_evidence[::repeats]
            check_evidence(sweeper, samples, covariates, log_detected, may_be_empty=True)
            if (empty := log_detected == -np.inf).any():
                raise InputError(
                    f"none has any weight at {empty.sum()} of {count} hyper draws. "
                    "They must cover every fitted population."
                )
        return samples.table, weighed


def _swept(sums: Script, hyper: Table, count: int) -> np.ndarray:
    arrays = {name: sums.arrays[""][name].astype(x.dtype) for name, x in sums.density.columns.items()}
    size = max(map(len, sums.arrays[""].values()), default=1)
    sweeper = Sweeper(sums.density, hyper, count, [size], 2 * cores())
    with ThreadPoolExecutor(cores()) as threads:
        in_threads = partial(in_order, threads, ahead=2 * cores())
        log_evidence = sweeper.weigh(arrays, np.zeros(size), {}, map_calls=in_threads).log_evidence
    check_evidences(sums, "", log_evidence[probe_draws(count)])
    return log_evidence


def needs_injections() -> InputError:
    """The refusal to predict detected events without knowing which ones are."""
    return InputError("With selection effects, predicted events are drawn from Injections. Pass them as selection=.")
