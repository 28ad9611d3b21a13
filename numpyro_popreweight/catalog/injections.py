"""Selection effects: the fraction ξ(Λ) of a population that would be detected."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, listing
from .events import Event
from .priors import as_prior


class Injections:
    """Simulated signals that were found, from which ξ is estimated.

    ``ξ(Λ) = Σ weight · p(θ|Λ) / prior(θ) / total``, summed over the rows.

    Parameters
    ----------
    table
        The found injections, with the same columns as the events, in any form that `Catalog` takes for one event.
    total
        The number generated, found or not.
    prior, log_prior
        The normalised density that they were drawn from, as in `Catalog`.
    weights
        The name of a column of weights, which are not normalised.
    """

    def __init__(
        self, table: Any, *, total: float, prior: Any = None, log_prior: Any = None, weights: str | None = None
    ) -> None:
        if np.size(total) != 1 or np.asarray(total).dtype.kind not in "iuf" or not 0 < total < np.inf:
            raise InputError(f"total= must be the number of injections generated, not {total!r}.")
        self.total: float = float(np.ravel(total)[0])
        self.event: Event = Event.describe("injections", table, as_prior(prior, log_prior), weights, self.total)
        if total < len(self):
            raise InputError(f"total={total} is below the {len(self)} found. It counts the missed injections too.")

    def __len__(self) -> int:
        return self.event.size

    def __repr__(self) -> str:
        return f"Injections: {len(self):,} found of {self.total:,.0f}, drawn from {self.event.prior!r}"


Selection = Injections | Callable[[dict[str, Any]], Any] | bool | None


def check_selection(selection: Any) -> None:
    """Refuse what is none of the forms that ``selection=`` takes."""
    if not (selection is None or selection is False or isinstance(selection, Injections) or callable(selection)):
        raise InputError(f"selection= takes Injections, a function from hyper to log ξ, or False; not {selection!r}.")


def log_detected(function: Any, hyper: dict[str, Any]) -> jax.Array:
    """The user's log ξ at one hyper draw."""
    try:
        value = jnp.asarray(function(hyper), float)
    except KeyError as error:
        raise InputError(f"The selection function asks for {error}, but `hyper` holds {listing(hyper, 30)}.") from error
    except jax.errors.JAXTypeError as error:
        raise InputError("The selection function must use jax.numpy and jax.scipy, not NumPy or SciPy.") from error
    if value.size != 1:
        raise InputError(f"The selection function must return one number, log ξ; it returned shape {value.shape}.")
    return value.reshape(())
