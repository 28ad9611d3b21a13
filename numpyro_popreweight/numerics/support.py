"""The log density of a NumPyro distribution, zero outside its support whether or not validation is on."""

import copy
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import distributions as dist
from numpyro.distributions.transforms import AffineTransform

from ..errors import InputError
from .snapping import can_snap, is_circular, snapped


def log_density(fn: dist.Distribution, value: Array) -> Array:
    """``fn.log_prob(value)``, with -inf outside the support."""
    return jnp.where(inside(fn, value), log_prob(fn, value), -jnp.inf)


def log_prob(fn: dist.Distribution, value: Array) -> Array:
    """The log density where `inside` holds. Elsewhere it may be finite or NaN."""
    if isinstance(fn, dist.MixtureGeneral):
        shares = jax.nn.log_softmax(fn.mixing_distribution.logits)
        density = _in_either_turn if any(is_circular(part.support) for part in parts(fn)) else log_density
        return log_sum([shares[..., k] + density(part, value) for k, part in enumerate(fn.component_distributions)])
    # These two add up several densities, each of which holds in its own support only.
    if isinstance(fn, dist.MixtureSameFamily):
        return _with_part(fn, "_component_distribution", log_density).log_prob(value)
    if isinstance(fn, dist.FoldedDistribution):
        return _with_part(fn, "base_dist", log_density).log_prob(value)
    if isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution) or _has_bases_support(fn):
        return _with_part(fn, "base_dist", log_prob).log_prob(value)
    if any(_lacks_support(part) and jax.tree.leaves(part.support) for part in parts(fn)):
        raise InputError("it wraps a MixtureGeneral that would take its first component's bounds. Pass it support=.")
    return jnp.asarray(fn.log_prob(value.astype(int) if is_discrete(fn) else snapped(fn.support, value)))


def inside(fn: dist.Distribution, value: Array) -> Array:
    """Where the density is not zero, or else where `log_prob` knows that it is."""
    shape = jnp.broadcast_shapes(value.shape[: value.ndim - fn.event_dim], fn.batch_shape)
    if isinstance(fn, dist.ExpandedDistribution | dist.Independent):
        found = inside(fn.base_dist, value)
    elif isinstance(fn, dist.MaskedDistribution):
        found = inside(fn.base_dist, value) | ~jnp.asarray(fn._mask, bool)
    elif _has_bases_support(fn):
        found = jnp.asarray(True)
        for transform in reversed(fn.transforms):
            # An affine map has no bounds of its own, and NumPyro takes a fitted scale to be positive.
            if not isinstance(transform, AffineTransform):
                found &= _all_beyond(jnp.asarray(transform.codomain(snapped(transform.codomain, value))), len(shape))
            value = transform.inv(value)
        found &= _all_beyond(inside(fn.base_dist, value), len(shape))
    elif isinstance(fn, dist.MixtureSameFamily) or fn.support is None or _lacks_support(fn):
        found = jnp.asarray(True)
    else:
        found = jnp.asarray(fn.support(snapped(fn.support, value)))
    return jnp.broadcast_to(_all_beyond(found, len(shape)), shape)


def is_as_numpyro_has_it(fn: dist.Distribution) -> bool:
    """Whether `log_prob` must equal ``fn.log_prob`` inside the support."""
    sums = dist.MixtureGeneral | dist.MixtureSameFamily | dist.FoldedDistribution
    transforms = [x for part in parts(fn) if _has_bases_support(part) for x in part.transforms]
    if any(isinstance(x, AffineTransform) and x.domain is not dist.constraints.real for x in transforms):
        return False
    return not any(isinstance(part, sums) or can_snap(part.support) for part in parts(fn))


def mixes_atoms_with_a_density(fn: dist.Distribution) -> bool:
    """Whether some values have a probability and others a density, or all of it is at one point."""
    innermost = [part for part in parts(fn) if len(list(parts(part))) == 1]
    is_a_point = len(innermost) == 1 and isinstance(innermost[0], dist.Delta) and not hasattr(fn, "mixture_size")
    return is_a_point or len({isinstance(part, dist.Delta) or is_discrete(part) for part in innermost}) > 1


def parts(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """A distribution, and all that it is made of."""
    yield fn
    single = (getattr(fn, name, None) for name in ("base_dist", "component_distribution"))
    for part in (*single, *getattr(fn, "component_distributions", ())):
        if isinstance(part, dist.Distribution):
            yield from parts(part)


def log_sum(terms: list[Array]) -> Array:
    """``log(sum(exp(terms)))``, with the fewest exponentials."""
    return jnp.logaddexp(*terms) if len(terms) == 2 else jax.nn.logsumexp(jnp.stack(jnp.broadcast_arrays(*terms)), 0)


def is_discrete(fn: dist.Distribution) -> bool:
    """Whether the values are integers. A distribution that declares no support is taken as continuous."""
    return bool(getattr(fn.support, "is_discrete", False))


def _in_either_turn(fn: dist.Distribution, angle: Array) -> Array:
    """For a component such as a uniform background, which covers one turn and perhaps not the samples'."""
    return log_density(fn, jnp.where(inside(fn, angle), angle, angle - 2 * jnp.pi * jnp.sign(angle)))


def _with_part(fn: dist.Distribution, name: str, ours: Callable[..., Array]) -> dist.Distribution:
    """A copy that does not validate, and in which one part's ``log_prob`` is ours."""
    whole, part = copy.copy(fn), copy.copy(getattr(fn, name))
    part.log_prob = lambda value, *_: ours(getattr(fn, name), value)
    setattr(whole, name, part)
    whole._validate_args = False
    return whole


def _has_bases_support(fn: dist.Distribution) -> bool:
    """NumPyro gives such a distribution its last transform's range, whatever the bounds of its base."""
    return getattr(type(fn), "support", None) is dist.TransformedDistribution.support


def _lacks_support(fn: dist.Distribution) -> bool:
    """NumPyro gives such a mixture its first component's support."""
    return isinstance(fn, dist.MixtureGeneral) and getattr(fn, "_support", None) is None


def _all_beyond(flags: Array, ndim: int) -> Array:
    return flags.all(tuple(range(ndim, flags.ndim))) if flags.ndim > ndim else flags
