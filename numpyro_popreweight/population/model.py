"""A population with its arguments, as the user gives it to any verb."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..catalog.catalog import Catalog, as_names
from ..catalog.events import Form
from ..catalog.tables import Table
from ..compiler.tracing import precision
from ..errors import InputError
from ..kernel.agreement import Probe, disagreement, sweep_disagreement
from ..kernel.interface import LogDensity
from ..kernel.slabs import suits
from ..kernel.sweeper import Sweeper
from ..kernel.workers import Portable
from .core import Population
from .crosscheck import checked, with_trial_draws
from .density import Density, read_density
from .layout import Layout
from .numpyro_model import read_model
from .script import probe_draws, read_script, script_sites
from .sites import Site

ModelFunction = Callable[..., Any] | Density


class Ready(NamedTuple):
    """A population, and its sweep over a posterior's draws."""

    portable: Portable[Population]
    sweeper: Sweeper

    @property
    def population(self) -> Population:
        return self.portable.value


@dataclass(frozen=True)
class Model:
    """A NumPyro model or a `Density`, its arguments, and the event parameters if they were named."""

    function: ModelFunction
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    parameters: Sequence[str] | None = None

    @property
    def name(self) -> str:
        function = self.function.log_density if isinstance(self.function, Density) else self.function
        return getattr(function, "__qualname__", type(function).__name__)

    def read(self, layout: Layout, posterior: dict[str, Form] | None) -> Population:
        """Trace it at the current precision. ``posterior`` describes a fit's variables, if there is a fit."""
        function, args, kwargs = self.function, tuple(self.args), dict(self.kwargs or {})
        parameters = None if self.parameters is None else as_names(self.parameters)
        with _tracing():
            if isinstance(function, Density):
                return read_density(function, layout, posterior, args, kwargs, parameters)
            if callable(function):
                return read_model(function, layout, posterior, args, kwargs, parameters)
        raise InputError(f"The population must be a NumPyro model or a Density, not a {type(function).__name__}.")

    def names(self, catalog: Catalog, hyper: Table) -> frozenset[str]:
        """The names that mean something to it."""
        with precision("float64"):
            return (
                frozenset(self.script_sites())
                if catalog._in_model
                else self.read(Layout.of(catalog), _forms(hyper)).names
            )

    def script_sites(self) -> dict[str, Site]:
        """Its sites, if it is a script."""
        with _tracing():
            return script_sites(self._script())

    def for_posterior(self, catalog: Catalog, hyper: Table) -> Population:
        """The population at the current precision, checked at a posterior's draws."""
        if catalog._in_model:
            return self._read_script(catalog, _probes(hyper))
        population = with_trial_draws(self.read(Layout.of(catalog), _forms(hyper)), hyper)
        return checked(population, catalog._settled(population.names), hyper, partial(disagreement, gradients=False))

    def for_sweep(
        self, catalog: Catalog, hyper: Table, count: int, dtype: str, calls: int, follows_fit: bool
    ) -> Portable[Ready]:
        """The population and its sweep, checked. A remote worker can prepare them for itself."""
        fixed = {name: np.array(x[0]) for name, x in hyper.items() if (x[0] == x[-1]).all() and (x == x[0]).all()}
        if catalog._in_model:
            read = partial(self._read_script, catalog, _probes(hyper))
        else:
            read = partial(self.read, Layout.of(catalog), _forms(hyper))
        population = replace(with_trial_draws(_decided(read, fixed, dtype, {}), hyper), follows_fit=follows_fit)
        used, sizes = {name: hyper[name] for name in population.plain.hyper}, [x.size for x in catalog.events.values()]
        sweeper = cache(lambda density: Sweeper(density, used, count, sizes, calls))

        def compare(fast: LogDensity, plain: LogDensity, probe: Probe) -> str:
            return (
                disagreement(fast, plain, probe, False)
                if suits(fast, sizes)
                else sweep_disagreement(sweeper(fast), plain, probe)
            )

        with precision(dtype):
            population = population if catalog._in_model else checked(population, catalog, hyper, compare)
        decided: dict[str, Any] = {"trial_draws": population.trial_draws, "follows_fit": follows_fit}
        decided |= {"ranges": population.ranges}
        decided |= {"graph": None} if population.graph is None else {}
        again = partial(_decided, read, fixed, dtype, decided, tuple(population.pinned))
        portable = Portable(again, population)
        return Portable(
            partial(_ready, portable, used, count, sizes, calls), Ready(portable, sweeper(population.density))
        )

    def _script(self) -> Callable[[], Any]:
        if not callable(self.function):
            raise InputError(
                "IN_MODEL is for a NumPyro model that sums over the samples itself. With a Density, say what the "
                "catalog's default prior is."
            )
        return partial(self.function, *self.args, **(self.kwargs or {}))

    def _read_script(self, catalog: Catalog, probes: list[Table]) -> Population:
        with _tracing():
            return read_script(
                self._script(), catalog, probes, None if self.parameters is None else as_names(self.parameters)
            )


@contextmanager
def _tracing() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "The population cannot be traced by JAX. Use jax.numpy in place of NumPy and SciPy, and jnp.where in "
            "place of `if` or boolean indexing, and turn off any cache that compares values, as with bilby's "
            f"Model(cache=False). JAX said: {str(error).splitlines()[0]}"
        ) from error


def _probes(hyper: Table) -> list[Table]:
    count = max(map(len, hyper.values()), default=1)
    return [{name: np.array(x[draw]) for name, x in hyper.items()} for draw in probe_draws(count)]


def _decided(
    read: Callable[[], Population], fixed: Table, dtype: str, decided: dict[str, Any], pinned: Sequence[str] = ()
) -> Population:
    with precision(dtype):
        return replace(read().holding(fixed).pinning(pinned), **decided)


def _ready(population: Portable[Population], hyper: Table, count: int, sizes: list[int], calls: int) -> Ready:
    return Ready(population, Sweeper(population.value.density, hyper, count, sizes, calls))


def _forms(hyper: Table) -> dict[str, Form]:
    return {name: Form(x.shape[1:], x.dtype) for name, x in hyper.items()}
