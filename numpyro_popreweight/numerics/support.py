"""The log density of a NumPyro distribution, zero outside its support whether or not validation is on."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import distributions as dist

from ..errors import InputError


def log_prob_and_support(fn: dist.Distribution, value: Array) -> tuple[Array, Array]:
    """``fn.log_prob(value)``, and where it holds: elsewhere it may be finite or NaN, but the density is zero."""
    if isinstance(fn, dist.ExpandedDistribution):
        parts = log_prob_and_support(fn.base_dist, value)
        return tuple(jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, fn.batch_shape)) for x in parts)  # type: ignore[return-value]
    if isinstance(fn, dist.Independent):
        log_prob, inside = log_prob_and_support(fn.base_dist, value)
        axes = tuple(range(-fn.reinterpreted_batch_ndims, 0))
        return log_prob.sum(axes), inside.all(axes)
    if isinstance(fn, dist.MixtureGeneral):
        # NumPyro gives the whole mixture its first component's support unless told otherwise.
        shares = jax.nn.log_softmax(fn.mixing_distribution.logits)
        terms = [shares[..., k] + log_density(part, value) for k, part in enumerate(fn.component_distributions)]
        total = log_sum(terms)
        return total, jnp.broadcast_to(True if _lacks_support(fn) else fn.support(value), total.shape)
    if any(isinstance(part, dist.MixtureGeneral) and _lacks_support(part) for part in _wrapped(fn)):
        raise InputError("it wraps a MixtureGeneral that would take its first component's bounds. Pass it support=.")
    log_prob = jnp.asarray(fn.log_prob(value.astype(int) if is_discrete(fn) else value))
    log_prob, inside = jnp.broadcast_arrays(log_prob, True if fn.support is None else fn.support(value))
    return log_prob, inside


def log_density(fn: dist.Distribution, value: Array) -> Array:
    """``fn.log_prob(value)``, with -inf outside the support."""
    log_prob, inside = log_prob_and_support(fn, value)
    return jnp.where(inside, log_prob, -jnp.inf)


def log_sum(terms: list[Array]) -> Array:
    """``log(sum(exp(terms)))``, with the fewest exponentials."""
    return jnp.logaddexp(*terms) if len(terms) == 2 else jax.nn.logsumexp(jnp.stack(jnp.broadcast_arrays(*terms)), 0)


def is_discrete(fn: dist.Distribution) -> bool:
    """Whether the values are integers. A distribution that declares no support is taken as continuous."""
    return bool(getattr(fn.support, "is_discrete", False))


def _lacks_support(mixture: dist.MixtureGeneral) -> bool:
    first = mixture.component_distributions[0].support
    return getattr(mixture, "_support", None) is None and bool(jax.tree.leaves(first))


def _wrapped(fn: Any) -> Iterator[dist.Distribution]:
    while (fn := getattr(fn, "base_dist", None)) is not None:
        yield fn
