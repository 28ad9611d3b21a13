"""The updates of `numpyro_popreweight.conjugate`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..errors import InputError

Update = tuple[dist.Distribution, Array]
"""A posterior and its log evidence."""


class NormalGamma(dist.Distribution):
    """``(mean, precision)``, where precision ~ Gamma(concentration, rate), mean ~ N(loc, 1 / (count precision)).

    Parameters
    ----------
    loc, count
        The centre of the mean, and the number of observations that this guess is worth.
    concentration, rate
        Of the precision's Gamma distribution.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> mean, precision = pr.conjugate.NormalGamma(loc=1.0, count=2.0, concentration=4.0, rate=2.0).marginals()
    >>> float(mean.df), float(mean.scale), float(precision.mean)  # Student's t, and a Gamma.
    (8.0, 0.5, 2.0)
    """

    arg_constraints = {"loc": constraints.real} | dict.fromkeys(
        ("count", "concentration", "rate"), constraints.positive
    )
    support = constraints.independent(constraints.greater_than(np.array([-np.inf, 0])), 1)

    def __init__(self, loc: ArrayLike, count: ArrayLike, concentration: ArrayLike, rate: ArrayLike) -> None:
        self.loc, self.count, self.concentration, self.rate = loc, count, concentration, rate
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, (loc, count, concentration, rate))), (2,))

    def marginals(self) -> tuple[dist.StudentT, dist.Gamma]:
        """The distributions of the mean and of the precision."""
        scale = (self.rate / (self.concentration * self.count)) ** 0.5
        return dist.StudentT(2 * self.concentration, self.loc, scale), dist.Gamma(self.concentration, self.rate)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(
            jnp.stack(jnp.broadcast_arrays(self.loc, self.concentration / self.rate), -1), self.shape()
        )

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        given = dist.Normal(self.loc, (self.count * value[..., 1]) ** -0.5)
        return given.log_prob(value[..., 0]) + self.marginals()[1].log_prob(value[..., 1])

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        precision = self.marginals()[1].expand(self.batch_shape).sample(first, sample_shape)
        return jnp.stack([dist.Normal(self.loc, (self.count * precision) ** -0.5).sample(second), precision], -1)


def _conjugate_to(family: type) -> Callable[[Callable[..., Update]], Callable[..., dist.Distribution]]:
    """Extend an update to mixtures, whose weights are multiplied by their components' evidences."""

    def extend(update: Callable[..., Update]) -> Callable[..., dist.Distribution]:
        def with_evidence(prior: dist.Distribution, *data: Any, **named: Any) -> Update:
            if isinstance(prior, dist.ExpandedDistribution) and isinstance(prior.base_dist, family):
                prior = _map_parameters(lambda x: jnp.broadcast_to(x, prior.batch_shape), prior.base_dist)
            if isinstance(prior, family):
                return update(prior, *data, **named)
            if not isinstance(prior, dist.MixtureSameFamily | dist.MixtureGeneral):
                raise InputError(f"{update.__name__} needs a {family.__name__} prior, not a {type(prior).__name__}.")
            parts, evidences = zip(*(with_evidence(part, *data, **named) for part in _components(prior)), strict=True)
            logits = jax.nn.log_softmax(prior.mixing_distribution.logits) + jnp.stack(
                jnp.broadcast_arrays(*evidences), -1
            )
            mixing, total = dist.Categorical(jax.nn.softmax(logits)), jax.nn.logsumexp(logits, -1)
            if isinstance(prior, dist.MixtureGeneral):
                return dist.MixtureGeneral(mixing, list(parts)), total
            stack = lambda *x: jnp.stack([jnp.broadcast_to(one, total.shape) for one in x], -1)  # noqa: E731
            return dist.MixtureSameFamily(mixing, _map_parameters(stack, *parts)), total

        @wraps(update)
        def posterior(prior: dist.Distribution, *data: Any, **named: Any) -> dist.Distribution:
            return with_evidence(prior, *data, **named)[0]

        posterior.with_evidence = with_evidence  # type: ignore[attr-defined]
        return posterior

    return extend


def log_evidence(update: Any, prior: dist.Distribution, *data: Any, **named: Any) -> Array:
    """The log probability of the data under the prior.

    Parameters
    ----------
    update
        One of this module's updates, such as `beta_binomial`.
    prior, *data, **named
        Its arguments.

    Returns
    -------
    Array
        The log evidence, with the posterior's batch shape.

    Examples
    --------
    >>> import numpy as np, numpyro.distributions as dist, numpyro_popreweight as pr
    >>> log_z = pr.conjugate.log_evidence(pr.conjugate.beta_binomial, dist.Beta(1, 1), 3, 9)
    >>> round(float(np.exp(log_z)), 3)  # Under a flat prior, 0 to 9 successes are equally likely.
    0.1
    """
    return update.with_evidence(prior, *data, **named)[1]


@_conjugate_to(dist.Beta)
def beta_binomial(prior: dist.Distribution, successes: ArrayLike, trials: ArrayLike) -> Update:
    """The Beta posterior of a probability, given ``successes`` out of ``trials``, element by element.

    Parameters
    ----------
    prior
        A Beta, or a mixture of them.
    successes, trials
        Counts, which broadcast with the prior.

    Returns
    -------
    Distribution
        The posterior, a mixture if the prior is.

    Examples
    --------
    >>> import numpyro.distributions as dist, numpyro_popreweight as pr
    >>> posterior = pr.conjugate.beta_binomial(dist.Beta(2, 2), successes=15, trials=20)
    >>> float(posterior.concentration1), float(posterior.concentration0)
    (17.0, 7.0)
    """
    successes, failures = jnp.asarray(successes), jnp.asarray(trials) - jnp.asarray(successes)
    _require((successes >= 0) & (failures >= 0), "successes must lie between 0 and trials.")
    posterior = dist.Beta(prior.concentration1 + successes, prior.concentration0 + failures)
    log_ways = -jnp.log1p(successes + failures) - _log_beta(successes + 1, failures + 1)
    before, after = (_log_beta(x.concentration1, x.concentration0) for x in (prior, posterior))
    return posterior, log_ways + after - before


@_conjugate_to(dist.Gamma)
def poisson_gamma(prior: dist.Distribution, counts: ArrayLike, exposure: ArrayLike = 1.0) -> Update:
    """The Gamma posterior of a rate, given ``counts ~ Poisson(rate * exposure)``.

    Parameters
    ----------
    prior
        A Gamma, or a mixture of them.
    counts
        The observations, along the last axis.
    exposure
        One for each count, or one for all.

    Returns
    -------
    Distribution
        The posterior, a mixture if the prior is.

    Examples
    --------
    >>> import numpyro.distributions as dist, numpyro_popreweight as pr
    >>> posterior = pr.conjugate.poisson_gamma(dist.Gamma(2, 1), counts=[3, 5], exposure=[1, 2])
    >>> float(posterior.concentration), float(posterior.rate)
    (10.0, 4.0)
    """
    counts, exposure = _observations(counts, exposure)
    _require((counts >= 0) & (exposure > 0), "counts must not be negative, and exposure must be positive.")
    posterior, log_ratio = _update_gamma(prior, counts.sum(-1), exposure.sum(-1))
    return posterior, log_ratio + (xlogy(counts, exposure) - gammaln(counts + 1)).sum(-1)


@_conjugate_to(dist.Normal)
def normal_normal(prior: dist.Distribution, data: ArrayLike, sd: ArrayLike) -> Update:
    """The Normal posterior of a mean, given ``data ~ Normal(mean, sd)``.

    Parameters
    ----------
    prior
        A Normal, or a mixture of them.
    data
        The observations, along the last axis.
    sd
        The known error of each, or one for all.

    Returns
    -------
    Distribution
        The posterior, a mixture if the prior is.

    Examples
    --------
    >>> import numpyro.distributions as dist, numpyro_popreweight as pr
    >>> posterior = pr.conjugate.normal_normal(dist.Normal(0, 1), data=[1, 2, 3], sd=1)
    >>> round(float(posterior.loc), 3), round(float(posterior.scale), 3)
    (1.5, 0.5)
    """
    data, sd = _observations(data, sd)
    _require(sd > 0, "sd must be positive.")
    before = 1 / prior.scale**2
    precision = before + (1 / sd**2).sum(-1)
    posterior = dist.Normal((prior.loc * before + (data / sd**2).sum(-1)) / precision, precision**-0.5)
    # Bayes' theorem, solved for the evidence at one point.
    at = posterior.loc
    return posterior, dist.Normal(at[..., None], sd).log_prob(data).sum(-1) + prior.log_prob(at) - posterior.log_prob(
        at
    )


@_conjugate_to(dist.Gamma)
def normal_precision(prior: dist.Distribution, data: ArrayLike, mean: ArrayLike) -> Update:
    """The Gamma posterior of a precision, given ``data ~ Normal(mean, precision ** -0.5)``.

    Parameters
    ----------
    prior
        A Gamma, or a mixture of them.
    data
        The observations, along the last axis.
    mean
        The known mean of each, or one for all.

    Returns
    -------
    Distribution
        The posterior, a mixture if the prior is.

    Examples
    --------
    >>> import numpyro.distributions as dist, numpyro_popreweight as pr
    >>> posterior = pr.conjugate.normal_precision(dist.Gamma(1, 1), data=[-1, 3], mean=0)
    >>> float(posterior.concentration), float(posterior.rate)
    (2.0, 6.0)
    """
    data, mean = _observations(data, mean)
    half = data.shape[-1] / 2
    posterior, log_ratio = _update_gamma(prior, half, ((data - mean) ** 2).sum(-1) / 2)
    return posterior, log_ratio - half * jnp.log(2 * jnp.pi)


@_conjugate_to(NormalGamma)
def normal_gamma(prior: dist.Distribution, data: ArrayLike) -> Update:
    """The `NormalGamma` posterior of a mean and a precision, given ``data ~ Normal(mean, precision ** -0.5)``.

    Parameters
    ----------
    prior
        A `NormalGamma`, or a mixture of them.
    data
        The observations, along the last axis.

    Returns
    -------
    Distribution
        The posterior, a mixture if the prior is.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> posterior = pr.conjugate.normal_gamma(pr.conjugate.NormalGamma(0, 1, 1, 1), data=[1, 2, 3])
    >>> [float(x) for x in (posterior.loc, posterior.count, posterior.concentration, posterior.rate)]
    [1.5, 4.0, 2.5, 3.5]
    """
    (data,) = _observations(data)
    size = data.shape[-1]
    count = prior.count + size
    loc = (prior.count * prior.loc + data.sum(-1)) / count
    squares = ((data - loc[..., None]) ** 2).sum(-1) + prior.count * (prior.loc - loc) ** 2
    precision, log_ratio = _update_gamma(prior, size / 2, squares / 2)
    posterior = NormalGamma(loc, count, precision.concentration, precision.rate)
    return posterior, log_ratio + (jnp.log(prior.count / count) - size * jnp.log(2 * jnp.pi)) / 2


def beta_from_moments(mean: ArrayLike, variance: ArrayLike) -> dist.Beta:
    """The Beta distribution with this mean and variance.

    Parameters
    ----------
    mean, variance
        The variance must lie between 0 and ``mean * (1 - mean)``.

    Returns
    -------
    Beta
        Batched, if the moments are arrays.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> prior = pr.conjugate.beta_from_moments(0.4, 0.01)
    >>> round(float(prior.concentration1), 3), round(float(prior.concentration0), 3)
    (9.2, 13.8)
    """
    mean, variance = jnp.asarray(mean), jnp.asarray(variance)
    _require((variance > 0) & (variance < mean * (1 - mean)), "A Beta's variance lies between 0 and mean * (1 - mean).")
    size = mean * (1 - mean) / variance - 1
    return dist.Beta(mean * size, (1 - mean) * size)


def gamma_from_moments(mean: ArrayLike, variance: ArrayLike) -> dist.Gamma:
    """The Gamma distribution with this mean and variance.

    Parameters
    ----------
    mean, variance
        Both must be positive.

    Returns
    -------
    Gamma
        Batched, if the moments are arrays.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> prior = pr.conjugate.gamma_from_moments(4.0, 2.0)
    >>> float(prior.concentration), float(prior.rate)
    (8.0, 2.0)
    """
    mean, variance = jnp.asarray(mean), jnp.asarray(variance)
    _require((mean > 0) & (variance > 0), "A Gamma's mean and variance are positive.")
    return dist.Gamma(mean**2 / variance, mean / variance)


def _update_gamma(prior: dist.Distribution, concentration: ArrayLike, rate: ArrayLike) -> tuple[dist.Gamma, Array]:
    """Add to a Gamma's parameters, and give the log ratio of the normalisations."""
    posterior = dist.Gamma(prior.concentration + concentration, prior.rate + rate)
    before, after = (gammaln(x.concentration) - x.concentration * jnp.log(x.rate) for x in (prior, posterior))
    return posterior, after - before


def _log_beta(a: ArrayLike, b: ArrayLike) -> Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def _observations(*arrays: ArrayLike) -> list[Array]:
    arrays = jnp.broadcast_arrays(*(jnp.atleast_1d(jnp.asarray(x, float)) for x in arrays))
    _require(jnp.isfinite(jnp.stack(arrays)), "The data hold NaN or infinity.")
    return list(arrays)


def _components(mixture: dist.MixtureSameFamily | dist.MixtureGeneral) -> list[dist.Distribution]:
    if isinstance(mixture, dist.MixtureGeneral):
        return mixture.component_distributions
    parts = mixture.component_distribution
    return [
        _map_parameters(lambda x, k=k: jnp.broadcast_to(x, parts.batch_shape)[..., k], parts)
        for k in range(mixture.mixture_size)
    ]


def _map_parameters(function: Callable[..., Array], *alike: dist.Distribution) -> dist.Distribution:
    return type(alike[0])(**{name: function(*(getattr(x, name) for x in alike)) for name in alike[0].arg_constraints})


def _require(holds: Array, message: str) -> None:
    if not isinstance(holds, jax.core.Tracer) and not holds.all():
        raise InputError(message)
