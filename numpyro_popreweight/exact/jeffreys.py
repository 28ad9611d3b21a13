"""The Jeffreys prior, from the Fisher information by automatic differentiation."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import distributions as dist
from numpyro.distributions import biject_to
from numpyro.ops.provenance import eval_provenance

from ..errors import InputError, listing

_REACH = 3.2  # Of the sinh rule: it spans sinh(π/2 sinh 3.2), or 1e8, widths.
_NODES = 257
_COUNTS = 512


def jeffreys(likelihood: Callable[..., dist.Distribution]) -> Callable[..., Array]:
    """The function ``theta → ½ log det I(theta)``, for ``likelihood(theta) → distribution`` of the data.

    For several parameters, give the likelihood several arguments, or one vector that it indexes. The result takes
    the same arguments, with any leading axes, or one dict of them by name. So it serves as a catalog's
    ``log_prior=``, as a value in its ``prior={...}``, and in a model through ``numpyro.factor``.

    The data's support must not depend on the parameters. The information is exact for Poisson, binomial,
    multinomial, geometric and multivariate normal data, and otherwise a quadrature over one-dimensional data.

    Parameters
    ----------
    likelihood
        A function from the parameters to a NumPyro distribution of the data, or a distribution's class.

    Returns
    -------
    callable
        The log prior, up to a constant.

    Examples
    --------
    >>> import numpyro.distributions as dist, numpyro_popreweight as pr
    >>> log_prior = pr.jeffreys(dist.Poisson)
    >>> round(float(log_prior(4.0) - log_prior(1.0)), 3)  # The prior is rate ** -0.5.
    -0.693
    """

    def at_point(*theta: Array) -> Array:
        flat, unravel = ravel_pytree(theta)
        return jnp.linalg.slogdet(_information(lambda x: likelihood(*unravel(x)), flat))[1] / 2

    def log_prior(*theta: Any) -> Array:
        if isinstance(theta[0], Mapping):
            theta = _by_name(likelihood, theta[0])
        arrays = [jnp.asarray(x, float) for x in theta]
        core = len(arrays) == 1 and _takes_vector(likelihood)
        return jnp.vectorize(at_point, signature=",".join(["(k)" if core else "()"] * len(arrays)) + "->()")(*arrays)

    return log_prior


def _by_name(likelihood: Callable[..., dist.Distribution], columns: Mapping[str, Any]) -> tuple[Any, ...]:
    names = [name for name, x in inspect.signature(likelihood).parameters.items() if x.default is x.empty]
    if len(names) == len(columns) == 1:
        return tuple(columns.values())
    if not set(names) <= set(columns):
        raise InputError(
            f"The likelihood's arguments ({listing(names)}) must be named like columns ({listing(columns)})."
        )
    return tuple(columns[name] for name in names)


def _takes_vector(likelihood: Callable[..., dist.Distribution]) -> bool:
    try:
        jax.eval_shape(lambda x: likelihood(x).batch_shape, 1.0)
    except (IndexError, TypeError, ValueError):
        return True
    return False


def _information(likelihood: Callable[[Array], dist.Distribution], theta: Array) -> Array:
    """Minus the expected Hessian of the log-likelihood, summed over a batch of independent data."""
    fn = _bare(likelihood(theta))
    _refuse_moving_support(likelihood, theta)
    if isinstance(fn, dist.MultivariateNormal):
        cross_entropy = lambda x: dist.kl_divergence(fn, _bare(likelihood(x)))  # noqa: E731
    elif isinstance(fn, _LINEAR_IN_DATA):
        # The log probability is linear in the data, so its expectation is its value at the mean.
        cross_entropy = lambda x: -_unchecked(_bare(likelihood(x))).log_prob(fn.mean)  # noqa: E731
    else:
        data, weights = _expectation_rule(fn)
        scores = jax.jacfwd(lambda x: _unchecked(_bare(likelihood(x))).log_prob(data))(theta)
        scores = jnp.where((weights > 0)[..., None] & jnp.isfinite(scores), scores, 0).reshape(-1, len(theta))
        return scores.T * weights.ravel() @ scores * _copies(likelihood(theta))
    return jax.hessian(lambda x: cross_entropy(x).sum())(theta) * _copies(likelihood(theta))


def _refuse_moving_support(likelihood: Callable[[Array], dist.Distribution], theta: Array) -> None:
    def bounds(theta: Array) -> list[Array]:
        return [jnp.asarray(bound) for bound in jax.tree.leaves(_bare(likelihood(theta)).support)]

    if any(eval_provenance(bounds, theta=jax.ShapeDtypeStruct(theta.shape, theta.dtype))):
        raise InputError("The data's support depends on the parameters, so there is no Fisher information to take.")


_LINEAR_IN_DATA = (
    dist.Poisson,
    *(
        getattr(dist, f"{family}{form}")
        for family in ("Binomial", "Multinomial", "Geometric")
        for form in ("Probs", "Logits")
    ),
)


def _expectation_rule(fn: dist.Distribution) -> tuple[Array, Array]:
    """Values of the data, on a new first axis, and their probabilities."""
    if fn.event_shape:
        raise InputError(f"jeffreys cannot integrate over a {type(fn).__name__}'s vectors. Write the prior by hand.")
    along = (-1, *[1] * len(fn.batch_shape))
    if fn.has_enumerate_support:
        data, log_measure = fn.enumerate_support(), jnp.zeros(())
    elif fn.is_discrete:
        # Every count near zero, then steps that grow with the count, out to 40 standard deviations.
        reach = jnp.log1p((fn.mean + 40 * jnp.sqrt(fn.variance)) / _COUNTS * 16)
        steps = np.arange(_COUNTS + 1).reshape(along)
        edges = jnp.maximum(steps, jnp.round(jnp.expm1(steps / _COUNTS * reach) * _COUNTS / 16))
        data, log_measure = (edges[:-1] + edges[1:] - 1) / 2, jnp.log(jnp.diff(edges, axis=0))
    else:
        transform, (centre, width) = biject_to(fn.support), _bulk(fn)
        t = np.linspace(-_REACH, _REACH, _NODES).reshape(along)
        stretch = np.pi / 2 * np.sinh(t)
        free = centre + width * np.sinh(stretch)
        data = transform(free)
        slope = np.cosh(stretch) * np.pi / 2 * np.cosh(t) * 2 * _REACH / (_NODES - 1)
        log_measure = transform.log_abs_det_jacobian(free, data) + jnp.log(width * slope)
    weights = jnp.exp(_unchecked(fn).log_prob(data) + log_measure)
    return data, jnp.where(jnp.isfinite(weights) & fn.support(jnp.round(data) if fn.is_discrete else data), weights, 0)


def _bulk(fn: dist.Distribution) -> tuple[Array, Array]:
    """Roughly where the data lie on the unconstrained scale. Only the quadrature's efficiency depends on it."""
    free = biject_to(fn.support).inv(fn.sample(jax.random.key(0), (32,)))
    low, centre, high = jax.lax.stop_gradient(jnp.sort(free, axis=0))[np.array([6, 16, 25])]
    return centre, (high - low) / 2


def _bare(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _copies(fn: dist.Distribution) -> float:
    return float(np.prod(fn.shape()) / np.prod(_bare(fn).shape()))


def _unchecked(fn: dist.Distribution) -> dist.Distribution:
    fn._validate_args = False
    return fn
