"""The default prior under which an event was measured, in each form that users have it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from ..compiler.graph import Node, placeholder
from ..compiler.tracing import precision, trace_per_sample
from ..errors import InputError, about, listing
from ..kernel.executables import for_each_row
from ..numerics.support import log_density
from .tables import Table, is_numeric, numeric_column


class Prior(ABC):
    """A default prior. Subclass it for a prior that depends on which parameters the population models."""

    columns: tuple[str, ...] = ()
    """The columns that hold the prior itself. They are not parameters."""
    covers: tuple[str, ...] = ()
    """The parameters that it can serve separately. Empty if it does not say."""
    assumptions: Mapping[str, Any] = {}
    """Choices that the population must share, such as a cosmology. A model with such an argument is given them."""

    @abstractmethod
    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        """The log prior of each row, up to a constant, as a density in ``parameters``."""


class Flat(Prior):
    """A prior that is constant in whichever parameters the population models."""

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        return np.zeros(len(table[parameters[0]]))

    def __repr__(self) -> str:
        return "FLAT"


FLAT = Flat()


@dataclass
class Column(Prior):
    """A column that holds the prior's density, or its logarithm."""

    name: str
    is_log: bool

    def __post_init__(self) -> None:
        self.columns = (self.name,)

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        values = numeric_column(table, self.name, "the prior")
        with np.errstate(divide="ignore", invalid="ignore"):
            return values if self.is_log else np.log(values)

    def __repr__(self) -> str:
        return f"{'log_prior' if self.is_log else 'prior'} column {self.name!r}"


@dataclass
class Function(Prior):
    """A function from a dict of columns to the log prior."""

    function: Callable[[Table], Any]

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        try:
            return _on_rows(self.function, table)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"the log_prior function failed with {error!r}. It takes one dict, with the columns {listing(table)}."
            ) from error

    def __repr__(self) -> str:
        return f"log_prior function {getattr(self.function, '__name__', type(self.function).__name__)}"


class Factors(Prior):
    """Independent priors by parameter. Only those that the population replaces are divided out."""

    def __init__(self, factors: Mapping[str, Any]) -> None:
        self.covers = tuple(factors)
        self._factors = dict(factors)
        self._functions = {name: partial(_factor, name, factor) for name, factor in factors.items()}
        for name, factor in factors.items():
            if isinstance(factor, type) or not (
                isinstance(factor, Flat) or callable(getattr(factor, "logpdf", factor))
            ):
                raise InputError(
                    f"The prior of {name!r} is {factor!r}. Give a distribution, such as dist.Normal(0, 1)."
                )

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        if missing := [name for name in parameters if name not in self.covers]:
            raise InputError(
                f"the population models {listing(missing)}, but the prior covers only {listing(self.covers)}. "
                "Add what is missing to prior=, as FLAT if it was flat."
            )
        total = FLAT.log_density(table, parameters)
        for name in parameters:
            if not isinstance(self._factors[name], Flat):
                with about(f"the prior of {name!r}"):
                    total = total + _on_rows(self._functions[name], {name: table[name]})
        return total

    def __repr__(self) -> str:
        return ", ".join(f"{name} ~ {type(factor).__name__}" for name, factor in self._factors.items())


def as_prior(prior: Any, log_prior: Any) -> Prior:
    """The prior that the two keyword arguments describe."""
    if (prior is None) == (log_prior is None):
        raise InputError(
            "Say which prior the samples were drawn under, in exactly one way: prior={'theta': distribution}, "
            "prior='column', log_prior='column', log_prior=function_of_columns or prior=FLAT."
        )
    if isinstance(prior, Prior):
        return prior
    if isinstance(prior, Mapping):
        return Factors(prior)
    if isinstance(prior, str) or isinstance(log_prior, str):
        return Column(prior or log_prior, is_log=prior is None)
    if callable(log_prior) and not isinstance(log_prior, Distribution):
        return Function(log_prior)
    raise InputError(
        f"A {type(log_prior if prior is None else prior).__name__} cannot be the prior here. Distributions go in "
        "prior={'theta': distribution}, functions in log_prior=, and arrays in a column that either one names."
    )


def _factor(name: str, factor: Any, columns: Table) -> Any:
    values = columns[name]
    if isinstance(factor, Distribution):
        if jax.numpy.broadcast_shapes(factor.shape(), values.shape[1:]) != values.shape[1:]:
            raise InputError(f"it has shape {factor.shape()}, but a sample has shape {values.shape[1:]}.")
        terms = log_density(factor, jax.numpy.asarray(values, float))
    else:
        terms = getattr(factor, "logpdf", factor)(values)
    return terms.reshape(len(values), -1).sum(1)


def _on_rows(function: Callable[[Table], Any], table: Table) -> np.ndarray:
    size = len(next(iter(table.values())))
    with precision("float64"):
        traced = _traced(function, tuple((n, x.shape[1:], x.dtype) for n, x in table.items() if is_numeric(x)))
        if traced is not None:
            return for_each_row((traced,), "sample", table, size)[0]
        with np.errstate(all="ignore"):
            wide = {name: x.astype(float) if x.dtype.kind == "f" else x.copy() for name, x in table.items()}
            values = np.asarray(function(wide), float)
    if values.shape not in ((), (size,)):
        raise InputError(f"the prior must give one number per row, so shape {(size,)}, not {values.shape}.")
    return np.broadcast_to(values, size)


@lru_cache(maxsize=64)
def _traced(function: Callable[[Table], Any], layout: tuple[Any, ...]) -> Node | None:
    """A function written in JAX, as a graph: called directly, it would compile anew for each length of event."""
    try:
        return trace_per_sample(function, {name: placeholder("sample", name, *form) for name, *form in layout}, {})
    except Exception:  # NumPy or SciPy code, or a fault that the direct call will show.
        return None
