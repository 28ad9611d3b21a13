"""Smoothed events whose parameters the sampler draws along with the hyperparameters.

In several dimensions that is far cheaper than a sum over fresh rows. Each event's parameters are sampled in
coordinates in which they would be a standard normal if the population were normal, so a small spread makes no funnel.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.graph import evaluate
from ..compiler.stages import Arrays
from ..kernel.executables import compile_now
from ..numerics.streams import stream
from ..population.core import Population
from ..population.smoother import Smoothed
from ..smoothing.mixtures import blend, normal

LATENTS = "the smoothed events' parameters"
_POINTS = 128


class _Arrays(NamedTuple):
    """One event's, or all of theirs stacked."""

    covariates: Arrays
    knots: np.ndarray
    images: np.ndarray
    log_prior: np.ndarray
    terms: tuple[np.ndarray, ...]
    """The mixture's."""
    mean: np.ndarray
    root: np.ndarray
    """Of the event's own covariance."""
    focus: np.ndarray


def suits(population: Population, fewest_numbers: int = 2) -> bool:
    """A sampler cannot cross a fitted bound or jump to a point."""
    numbers = sum(x.size for x in population.plain.columns.values())
    return numbers >= fewest_numbers and not (population.has_edges or population.pinned)


class Joint:
    """The log weights of some events, as a function of their latents and the hyperparameters."""

    def __init__(self, population: Population, events: dict[int, Smoothed]) -> None:
        self._population, self._likelihood = population, next(iter(events.values())).likelihood
        self.positions, self.shape = np.array(list(events)), (len(events), len(self._likelihood.columns))
        components = max(len(x.likelihood.best.mixture.shares) for x in events.values())
        self._arrays = jax.tree.map(lambda *x: np.stack(x), *(_arrays(x, components) for x in events.values()))

    def log_weights(self, latents: Array, hyper: Arrays) -> Array:
        """For each event, what integrates over its latents to its Z."""
        return jax.vmap(self._log_weight, (0, 0, None))(self._arrays, latents, hyper)

    def evidences(self, hyper: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Each event's log Z and its variance, by hyper draw, from importance sampling of the latents."""
        size = self.shape[1]
        proposal = blend(
            [(0.75, normal(np.zeros(size), np.eye(size))), (0.25, normal(np.zeros(size), 4 * np.eye(size)))]
        )
        proposal, points = proposal.spread_out(_POINTS, stream((), "latents"))
        log_volumes = -proposal.log_density(points)[:, None] - np.log(_POINTS)

        def at_draw(draw: Arrays) -> tuple[Array, Array]:
            log_weights = jax.vmap(lambda x: self.log_weights(jnp.broadcast_to(x, self.shape), draw))(points)
            log_weights += log_volumes
            return jax.nn.logsumexp(log_weights, 0), (jax.nn.softmax(log_weights, 0) ** 2).sum(0)

        return jax.tree.map(np.asarray, compile_now(partial(jax.lax.map, at_draw), hyper)(hyper))

    def _log_weight(self, event: _Arrays, latent: Array, hyper: Arrays) -> Array:
        def log_ratio(white: Array) -> Array:
            return self._log_ratio(event, event.mean + event.root @ white, hyper)

        def slope(white: Array) -> tuple[Array, Array]:
            return (jax.grad(log_ratio)(white),) * 2

        # One Newton step from the focus. It need only be roughly right, since any invertible map leaves Z as it is.
        curvature, gradient = jax.jacfwd(slope, has_aux=True)(event.focus)
        apart = np.diag(np.arange(len(latent)) / 1000)  # Equal eigenvalues have no gradient.
        values, vectors = jnp.linalg.eigh(apart - curvature)
        precisions = jnp.sqrt((1 + values) ** 2 + 0.25)
        step = vectors.T @ (gradient - event.focus) / precisions + vectors.T @ latent / jnp.sqrt(precisions)
        white = event.focus + vectors @ step

        log_peaks, whiteners, offsets = event.terms
        squares = ((whiteners @ (event.mean + event.root @ white) - offsets) ** 2).sum(-1)
        log_volume = jnp.log(jnp.diag(event.root)).sum() - jnp.log(precisions).sum() / 2
        return jax.nn.logsumexp(log_peaks - squares / 2) + log_ratio(white) + log_volume

    def _log_ratio(self, event: _Arrays, images: Array, hyper: Arrays) -> Array:
        """The population over the default prior."""
        look_up, population = jax.vmap(jnp.interp), self._population
        values = look_up(images, event.images, event.knots)
        sample = {name: x[0] for name, x in self._likelihood.as_columns(values[None]).items()}
        sample = {name: sample[name].astype(x.dtype) for name, x in population.plain.columns.items()}
        if population.graph is None:
            terms = population.plain.per_sample(sample, {}), event.covariates, population.plain.per_draw(hyper)
            log_density = population.plain.per_pair(*terms)[0]
        else:
            log_density = evaluate(population.graph, sample=sample, event=event.covariates, hyper=hyper)
        return log_density - look_up(images, event.images, event.log_prior).sum()


def _arrays(event: Smoothed, components: int) -> _Arrays:
    warps, mixture, log_factors, _ = event.likelihood.best
    mean, covariance = mixture.moments()
    root = np.linalg.cholesky(covariance)
    focus = np.linalg.solve(root, (event.focus.mean if event.focus else mean) - mean)
    tables = warps.knots, warps.images, warps.log_slopes - log_factors
    return _Arrays(event.covariates, *tables, mixture.terms(components), mean, root, focus)
