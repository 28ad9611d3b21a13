"""The default prior under which an event was measured, in each form that users have it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from ..errors import InputError, about, listing
from ..numerics.support import log_density
from .tables import Table, numeric_column

OfTable = Callable[[Table], Any]


class Prior(ABC):
    """A default prior. Subclass it for a prior that depends on which parameters the population models.

    Examples
    --------
    >>> import numpy as np
    >>> import numpyro_popreweight as pr
    >>> class LogUniform(pr.Prior):
    ...     def log_density(self, table, parameters):
    ...         return -sum(np.log(table[name]) for name in parameters)
    >>> pr.Catalog([{"mass": [10.0, 20.0]}], prior=LogUniform()).names
    ['0']
    """

    columns: tuple[str, ...] = ()
    """The columns that hold the prior itself. They are not parameters."""
    covers: tuple[str, ...] = ()
    """The parameters that it can serve separately. Empty if it does not say."""
    assumptions: Mapping[str, Any] = {}
    """Choices that the population must share, such as a cosmology. A model with such an argument is given them."""

    @abstractmethod
    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        """The log prior of each row, up to a constant.

        Parameters
        ----------
        table
            All of an event's columns.
        parameters
            The columns that the population models, and so those that this must be a density in.

        Returns
        -------
        ndarray
            One number for each row.

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> pr.FLAT.log_density({"mass": [10.0, 20.0]}, ["mass"])
        array([0., 0.])
        """

    def _wrapping(self, wrap: Callable[[OfTable], OfTable]) -> "Prior":
        """The same prior, with any function that the user gave passed through ``wrap``."""
        return self

    def _stated_bounds(self, name: str) -> list[float]:
        """Where it says that a parameter ends."""
        return []


class Flat(Prior):
    """A prior that is constant in whichever parameters the population models."""

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        return np.zeros(len(table[parameters[0]]))

    def __repr__(self) -> str:
        return "FLAT"


class InModel(Prior):
    """The model is a script which sums over the samples, and divides their default prior out itself."""

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        raise InputError("IN_MODEL is for a script that sums over the samples. Here, say what the default prior is.")

    def __repr__(self) -> str:
        return "IN_MODEL"


FLAT, IN_MODEL = Flat(), InModel()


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

    function: OfTable
    name: str

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        try:
            return _on_rows(self.function, table)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"the log_prior function failed with {error!r}. It takes one dict, with the columns {listing(table)}."
            ) from error

    def __repr__(self) -> str:
        return f"log_prior function {self.name}"

    def _wrapping(self, wrap: Callable[[OfTable], OfTable]) -> Prior:
        return Function(wrap(self.function), self.name)


class Factors(Prior):
    """Independent priors by parameter. Only those that the population replaces are divided out."""

    def __init__(self, factors: Mapping[str, Any]) -> None:
        self.covers = tuple(factors)
        self._factors = dict(factors)
        self._functions: dict[str, OfTable] = {name: partial(_factor, name, factor) for name, factor in factors.items()}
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

    def _wrapping(self, wrap: Callable[[OfTable], OfTable]) -> Prior:
        twin = copy.copy(self)
        twin._functions = {name: wrap(function) for name, function in self._functions.items()}
        return twin

    def _stated_bounds(self, name: str) -> list[float]:
        support = getattr(self._factors.get(name), "support", None)
        if isinstance(self._factors.get(name), Distribution):
            return [x for end in ("lower_bound", "upper_bound") for x in np.ravel(getattr(support, end, []))]
        return list(np.ravel(support())) if callable(support) else []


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
        return Function(log_prior, getattr(log_prior, "__name__", type(log_prior).__name__))
    raise InputError(
        f"A {type(log_prior if prior is None else prior).__name__} cannot be the prior here. Distributions go in "
        "prior={'theta': distribution}, functions in log_prior=, and arrays in a column that either one names."
    )


def _factor(name: str, factor: Any, columns: Table) -> Any:
    values = columns[name]
    if isinstance(factor, Distribution):
        if jax.numpy.broadcast_shapes(factor.shape(), values.shape[1:]) != values.shape[1:]:
            raise InputError(f"it has shape {factor.shape()}, but a sample has shape {values.shape[1:]}.")
        # A copy, since JAX remembers a NumPy array at the precision of the fit that first used it.
        terms = log_density(copy.deepcopy(factor), jax.numpy.asarray(values, float))
    else:
        terms = getattr(factor, "logpdf", factor)(values)
    return terms.reshape(len(values), -1).sum(1)


def _on_rows(function: OfTable, table: Table) -> np.ndarray:
    size = len(next(iter(table.values())))
    # Copies, since a function in NumPy may write to its argument.
    wide = {name: x.astype(float) if x.dtype.kind == "f" else x.copy() for name, x in table.items()}
    with jax.enable_x64(True), np.errstate(all="ignore"):
        values = np.asarray(function(wide), float)
    if values.shape not in ((), (size,)):
        raise InputError(f"the prior must give one number per row, so shape {(size,)}, not {values.shape}.")
    return np.broadcast_to(values, size)
