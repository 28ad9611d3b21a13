"""Pinned columns: those that a population fixes, as a curve or a shared parameter does, wholly or at a point mass.

No sample lies there, so the event's smooth likelihood becomes a factor of the density, with its fit as covariates.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ..catalog.tables import Table
from ..compiler.graph import Node, apply, evaluate, placeholder, placeholders
from ..compiler.stages import Arrays
from ..kernel.plain import Plain
from ..smoothing.likelihood import Fitted, SmoothLikelihood
from .core import Population


def as_covariates(fitted: Fitted, components: int) -> Table:
    """A fit's arrays, padded to this many components."""
    arrays = *fitted.warps[:2], fitted.log_factors, fitted.warps.bounds, *fitted.mixture.terms(components)
    return {f"array {i} of the smooth likelihood": x for i, x in enumerate(arrays)}


def with_likelihood(population: Population, like: SmoothLikelihood, components: int) -> Population:
    """The population times the likelihood of any event that has the same columns as this one."""
    arrays = {n: placeholder("event", n, x.shape, float) for n, x in as_covariates(like.best, components).items()}
    columns = [population.pinned.get(name) or placeholder("sample", name, *form) for name, form in like.forms.items()]
    factor = apply(_log_likelihood, columns, *arrays.values())
    inputs = zip(population.plain.inputs, ("sample", "event", "hyper"), strict=True)
    sample, event, hyper = (known | placeholders(factor, kind) for known, kind in inputs)
    plain = Plain(partial(_times, population.plain, factor), (sample, event, hyper), (*population.plain.traced, factor))
    return replace(population, plain=plain, graph=population.graph and apply(jnp.add, population.graph, factor))


def _times(plain: Plain, factor: Node, sample: Arrays, event: Arrays, hyper: Arrays) -> Array:
    own = ({name: x[name] for name in inputs} for x, inputs in zip((sample, event, hyper), plain.inputs, strict=True))
    return plain.function(*own) + evaluate(factor, sample=sample, event=event, hyper=hyper)


def _log_likelihood(columns: list[Array], *arrays: Array) -> Array:
    """`Fitted.log_likelihood`, number by number, so that the compiler can do each one's work as seldom as possible."""
    knots, images, log_factors, bounds, log_peaks, whiteners, offsets = arrays
    whitened, total = -offsets, jnp.zeros(())
    for i, x in enumerate(x for column in columns for x in column.astype(float).ravel()):
        whitened += whiteners[..., i] * jnp.interp(x, knots[i], images[i])
        total += jnp.where((x >= bounds[i, 0]) & (x <= bounds[i, 1]), jnp.interp(x, knots[i], log_factors[i]), -jnp.inf)
    return total + jax.nn.logsumexp(log_peaks - (whitened**2).sum(-1) / 2)
