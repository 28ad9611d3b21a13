"""Holding the compiled density to the plain one, on a few samples and hyper draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.stages import Arrays
from .executables import compiled
from .interface import LogDensity, log_density_at

ROWS, DRAWS = 64, 16
"""The size of every probe, so that one compilation serves all catalogs."""


class Probe(NamedTuple):
    """Rows, each with its event's covariates, and hyper draws to try them under."""

    columns: Arrays
    covariates: Arrays
    hyper: Arrays


def disagreement(fast: LogDensity, plain: LogDensity, probe: Probe, gradients: bool) -> str:
    """How the two differ by more than rounding, or nothing if they do not."""
    kernel = compiled(_on_probe, probe, optimise=False, strict=True, densities=(fast, plain), gradients=gradients)
    (values, slopes), (plain_values, plain_slopes) = jax.tree.map(np.asarray, kernel(probe))
    tolerance = rounding(plain.dtype)
    if difference := _difference("log density", values, plain_values, tolerance):
        return difference
    for name, expected in plain_slopes.items():
        # The plain gradient is NaN wherever that of a branch not taken is, and then there is nothing to compare.
        known = np.isfinite(expected) & np.isfinite(plain_values)[(..., *[None] * (expected.ndim - 2))]
        if difference := _difference(f"gradient in {name!r}", slopes[name][known], expected[known], 10 * tolerance):
            return difference
    return ""


def rounding(dtype: np.dtype) -> float:
    """The most that rounding is taken to explain, in absolute and in relative terms. Large terms may cancel."""
    return 10 * float(np.finfo(dtype).eps) ** 0.5


def on_probe(density: LogDensity, probe: Probe, gradients: bool) -> tuple[Array, Arrays]:
    """The log density by hyper draw and row, and its gradient in each hyperparameter if that is wanted."""

    def at_pair(hyper: Arrays, sample: Arrays, event: Arrays) -> tuple[Array, Arrays]:
        free = {name: x for name, x in hyper.items() if gradients and jnp.issubdtype(x.dtype, jnp.floating)}
        if not free:
            return log_density_at(density, sample, event, hyper), {}
        return jax.value_and_grad(lambda free: log_density_at(density, sample, event, hyper | free, True))(free)

    def at_draw(_: None, hyper: Arrays) -> tuple[None, tuple[Array, Arrays]]:
        return None, jax.vmap(at_pair, (None, 0, 0), axis_size=ROWS)(hyper, probe.columns, probe.covariates)

    return jax.lax.scan(at_draw, None, probe.hyper, length=DRAWS)[1]


def _on_probe(probe: Probe, *, densities: tuple[LogDensity, ...], gradients: bool) -> list[tuple[Array, Arrays]]:
    return [on_probe(density, probe, gradients) for density in densities]


def _difference(what: str, ours: np.ndarray, plain: np.ndarray, tolerance: float) -> str:
    wrong = ~np.isclose(ours, plain, rtol=tolerance, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return ""
    return f"the compiled {what} is {ours[wrong][0]:.9g} at a sample where yours is {plain[wrong][0]:.9g}"
