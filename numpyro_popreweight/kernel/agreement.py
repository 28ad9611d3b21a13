"""Holding the compiled density to the plain one, on a few samples and hyper draws."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from ..compiler.stages import Arrays
from .executables import compiled
from .interface import LogDensity, log_density_at
from .sweeper import Sweeper

EVENTS, ROWS, DRAWS = 4, 32, 16
"""The size of every probe, so that one compilation serves all catalogs."""


class Probe(NamedTuple):
    """Columns by event and row, covariates by event, and hyperparameters by draw."""

    columns: Arrays
    covariates: Arrays
    hyper: Arrays
    draws: np.ndarray
    """Which hyper draws those are."""


def sweep_disagreement(sweeper: Sweeper, plain: LogDensity, probe: Probe) -> str:
    """How the sweep's evidences and weights differ from the plain ones beyond rounding; nothing if they do not."""

    def weigh(event: int) -> tuple[np.ndarray, np.ndarray]:
        columns = {name: probe.columns[name][event] for name in sweeper.density.columns}
        covariates = {name: probe.covariates[name][event] for name in sweeper.density.covariates}
        weighed = sweeper.weigh(columns, np.zeros(ROWS), covariates, draws=probe.draws)
        return weighed.log_evidence, weighed.marginal.sum(0)

    # The three compilations overlap, and the first two are needed anyway.
    with ThreadPoolExecutor(2) as threads:
        threads.submit(sweeper.warm_up)
        swept = threads.submit(lambda: [weigh(event) for event in range(EVENTS)])
        ((log_weights, _),) = _run((plain,), probe, gradients=False)
        log_evidence, marginal = map(np.array, zip(*swept.result(), strict=True))
    with np.errstate(all="ignore"):
        expected = logsumexp(log_weights.astype(float), axis=2)
        weights = np.where(np.isfinite(expected)[..., None], np.exp(log_weights - expected[..., None]), 0).mean(0)
        # Both +inf and NaN are refused later, with their cause.
        broken, tolerance = ~(expected < np.inf) & ~(np.inf > log_evidence.T), rounding(plain.dtype)
        # A weight is as exact as its logarithm, whose size is about that of the evidence's.
        scale = np.abs(expected).max(initial=1, where=np.isfinite(expected))
        floor, sound = np.finfo(plain.dtype).tiny ** 0.5, ~broken.any(0)
        return _difference("log evidence", log_evidence.T[~broken], expected[~broken], tolerance) or _difference(
            "log weight", np.log(marginal[sound] + floor), np.log(weights[sound] + floor), tolerance * scale
        )


def disagreement(fast: LogDensity, plain: LogDensity, probe: Probe, gradients: bool = True) -> str:
    """How two densities differ by more than rounding, in value or in gradient; nothing if they do not."""
    (values, slopes), (plain_values, plain_slopes) = _run((fast, plain), probe, gradients)
    tolerance = rounding(plain.dtype)
    if difference := _difference("log density", values, plain_values, tolerance):
        return difference
    inside = np.isfinite(plain_values)
    for name, expected in plain_slopes.items():
        # The plain gradient is NaN wherever that of a branch not taken is, and then there is nothing to compare.
        known = np.isfinite(expected[inside])
        ours, theirs = slopes[name][inside][known], expected[inside][known]
        if difference := _difference(f"gradient in {name!r}", ours, theirs, 10 * tolerance):
            return difference
    return ""


def rounding(dtype: np.dtype) -> float:
    """The most that rounding is taken to explain, in absolute and in relative terms. Large terms may cancel."""
    return 10 * float(np.finfo(dtype).eps) ** 0.5


def on_probe(probe: Probe, *, densities: tuple[LogDensity, ...], gradients: bool) -> list[tuple[Array, Arrays]]:
    """Each log density by hyper draw, event and row, and its gradient in each hyperparameter if that is wanted."""

    def at_pair(hyper: Arrays, sample: Arrays, event: Arrays) -> list[tuple[Array, Arrays]]:
        free = {name: x for name, x in hyper.items() if gradients and jnp.issubdtype(x.dtype, jnp.floating)}

        def at(free: Arrays, density: LogDensity) -> Array:
            return log_density_at(density, sample, event, hyper | free, for_gradient=gradients)

        return [jax.value_and_grad(at)(free, density) if free else (at({}, density), {}) for density in densities]

    at_event = jax.vmap(at_pair, (None, 0, None), axis_size=ROWS)
    at_draw = jax.vmap(at_event, (None, 0, 0), axis_size=EVENTS)
    return jax.lax.map(lambda draw: at_draw(draw[0], probe.columns, probe.covariates), (probe.hyper, probe.draws))


def _run(densities: tuple[LogDensity, ...], probe: Probe, gradients: bool) -> list[tuple[np.ndarray, Arrays]]:
    kernel = compiled(on_probe, probe, optimise=False, strict=True, densities=densities, gradients=gradients)
    return jax.tree.map(np.asarray, kernel(probe))


def _difference(what: str, ours: np.ndarray, plain: np.ndarray, tolerance: float) -> str:
    wrong = ~np.isclose(ours, plain, rtol=tolerance, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return ""
    return f"on some of your samples the compiled {what} is {ours[wrong][0]:.9g}, not {plain[wrong][0]:.9g}"
