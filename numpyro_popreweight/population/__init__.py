"""A user's population, in either form, read as the density of one event given the hyperparameters."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ..catalog.catalog import as_names
from ..catalog.events import Form
from ..errors import InputError
from .core import Layout, Population
from .density import Density, read_density
from .numpyro_model import read_model

__all__ = ["Density", "Layout", "Population", "read_population"]

_HANDLERS = threading.RLock()  # All threads share NumPyro's stack of handlers.


def read_population(
    model: Any,
    layout: Layout,
    posterior: dict[str, Form] | None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> Population:
    """Trace a population at the current precision. ``posterior`` describes a fit's variables, if there is a fit."""
    if not (callable(model) or isinstance(model, Density)):
        raise InputError(f"The population must be a NumPyro model or a Density, not a {type(model).__name__}.")
    read = read_density if isinstance(model, Density) else read_model
    named = None if parameters is None else as_names(parameters)
    try:
        with _HANDLERS:
            return read(model, layout, posterior, tuple(model_args), dict(model_kwargs or {}), named)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "The population cannot be traced by JAX. Use jax.numpy in place of NumPy and SciPy, and jnp.where in "
            f"place of `if` or boolean indexing. JAX said: {str(error).splitlines()[0]}"
        ) from error
