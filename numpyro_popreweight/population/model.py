"""A population with its arguments, as the user gives it to any verb."""

from collections.abc import Callable, Mapping, Sequence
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
from ..kernel.agreement import disagreement, sweep_disagreement
from ..kernel.sweeper import Sweeper
from ..kernel.workers import Portable
from .core import Population
from .crosscheck import checked, with_trial_draws
from .density import Density, read_density
from .layout import Layout
from .numpyro_model import read_model

ModelFunction = Callable[..., Any] | Density


class Ready(NamedTuple):
    """A population, and its sweep over a posterior's draws."""

    population: Population
    sweeper: Sweeper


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
        try:
            if isinstance(function, Density):
                return read_density(function, layout, posterior, args, kwargs, parameters)
            if callable(function):
                return read_model(function, layout, posterior, args, kwargs, parameters)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise InputError(
                "The population cannot be traced by JAX. Use jax.numpy in place of NumPy and SciPy, and jnp.where in "
                f"place of `if` or boolean indexing. JAX said: {str(error).splitlines()[0]}"
            ) from error
        raise InputError(f"The population must be a NumPyro model or a Density, not a {type(function).__name__}.")

    def names(self, catalog: Catalog, hyper: Table) -> frozenset[str]:
        """The names that mean something to it."""
        return self._read_at(Layout.of(catalog), _forms(hyper), {}, "float64").names

    def for_posterior(self, catalog: Catalog, hyper: Table) -> Population:
        """The population at the current precision, checked at a posterior's draws."""
        population = with_trial_draws(self.read(Layout.of(catalog), _forms(hyper)), hyper)
        return checked(population, catalog._settled(population.names), hyper, partial(disagreement, gradients=False))

    def for_sweep(
        self, catalog: Catalog, hyper: Table, count: int, dtype: str, calls: int, follows_fit: bool
    ) -> Portable[Ready]:
        """The population and its sweep, checked. A remote worker can prepare them for itself."""
        fixed = {name: np.array(x[0]) for name, x in hyper.items() if (x == x[0]).all()}
        read = partial(self._read_at, Layout.of(catalog), _forms(hyper), fixed, dtype)
        population = replace(with_trial_draws(read(), hyper), follows_fit=follows_fit)
        used, sizes = {name: hyper[name] for name in population.plain.hyper}, [x.size for x in catalog.events.values()]
        sweeper = cache(lambda density: Sweeper(density, used, count, sizes, calls))
        with precision(dtype):
            population = checked(
                population, catalog, hyper, lambda fast, *rest: sweep_disagreement(sweeper(fast), *rest)
            )
        decided = {"trial_draws": population.trial_draws, "follows_fit": follows_fit}
        again = partial(
            _ready, read, decided | ({"graph": None} if population.graph is None else {}), used, count, sizes, calls
        )
        return Portable(again, Ready(population, sweeper(population.density)))

    def _read_at(self, layout: Layout, forms: dict[str, Form], fixed: Table, dtype: str) -> Population:
        with precision(dtype):
            return self.read(layout, forms).holding(fixed)


def _ready(
    read: Callable[[], Population], decided: dict[str, Any], hyper: Table, count: int, sizes: list[int], calls: int
) -> Ready:
    population = replace(read(), **decided)
    return Ready(population, Sweeper(population.density, hyper, count, sizes, calls))


def _forms(hyper: Table) -> dict[str, Form]:
    return {name: Form(x.shape[1:], x.dtype) for name, x in hyper.items()}
