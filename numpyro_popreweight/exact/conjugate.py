"""The updates of `numpyro_popreweight.conjugate`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..errors import InputError

Update = tuple[dist.Distribution, Array]
"""A posterior and its log evidence."""


class NormalGamma(dist.Distribution):
    """``(mean, precision)``, where precision ~ Gamma(concentration, rate), mean ~ N(loc, 1 / (count precision))."""

    arg_constraints = {"loc": constraints.real} | dict.fromkeys(
        ("count", "concentration", "rate"), constraints.positive
    )
    support = constraints.independent(constraints.greater_than(np.array([-np.inf, 0])), 1)

    def __init__(self, loc: Any, count: Any, concentration: Any, rate: Any) -> None:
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

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        precision = self.marginals()[1].expand(self.batch_shape).sample(first, sample_shape)
        return jnp.stack([dist.Normal(self.loc, (self.count * precision) ** -0.5).sample(second), precision], -1)


def _conjugate_to(family: type) -> Callable[[Callable[..., Update]], Callable[..., dist.Distribution]]:
    """Extend an update to mixtures, whose weights are multiplied by their components' evidences."""

    def extend(update: Callable[..., Update]) -> Callable[..., dist.Distribution]:
        def with_evidence(prior: Any, *data: Any, **named: Any) -> Update:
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
        def posterior(prior: Any, *data: Any, **named: Any) -> dist.Distribution:
            return with_evidence(prior, *data, **named)[0]

        posterior.with_evidence = with_evidence  # type: ignore[attr-defined]
        return posterior

    return extend


def log_evidence(update: Any, prior: dist.Distribution, *data: Any, **named: Any) -> Array:
    """The log probability of the data under the prior, as in ``log_evidence(beta_binomial, prior, 15, 20)``."""
    return update.with_evidence(prior, *data, **named)[1]


@_conjugate_to(dist.Beta)
def beta_binomial(prior: Any, successes: Any, trials: Any) -> Update:
    """The Beta posterior of a probability, given ``successes`` out of ``trials``, element by element."""
    successes, failures = jnp.asarray(successes), jnp.asarray(trials) - jnp.asarray(successes)
    _require((successes >= 0) & (failures >= 0), "successes must lie between 0 and trials.")
    posterior = dist.Beta(prior.concentration1 + successes, prior.concentration0 + failures)
    log_ways = -jnp.log1p(successes + failures) - _log_beta(successes + 1, failures + 1)
    before, after = (_log_beta(x.concentration1, x.concentration0) for x in (prior, posterior))
    return posterior, log_ways + after - before


@_conjugate_to(dist.Gamma)
def poisson_gamma(prior: Any, counts: Any, exposure: Any = 1.0) -> Update:
    """The Gamma posterior of a rate, given ``counts ~ Poisson(rate * exposure)``."""
    counts, exposure = _observations(counts, exposure)
    _require((counts >= 0) & (exposure > 0), "counts must not be negative, and exposure must be positive.")
    posterior, log_ratio = _update_gamma(prior, counts.sum(-1), exposure.sum(-1))
    return posterior, log_ratio + (xlogy(counts, exposure) - gammaln(counts + 1)).sum(-1)


@_conjugate_to(dist.Normal)
def normal_normal(prior: Any, data: Any, sd: Any) -> Update:
    """The Normal posterior of a mean, given ``data ~ Normal(mean, sd)``."""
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
def normal_precision(prior: Any, data: Any, mean: Any) -> Update:
    """The Gamma posterior of a precision, given ``data ~ Normal(mean, precision ** -0.5)``."""
    data, mean = _observations(data, mean)
    half = data.shape[-1] / 2
    posterior, log_ratio = _update_gamma(prior, half, ((data - mean) ** 2).sum(-1) / 2)
    return posterior, log_ratio - half * jnp.log(2 * jnp.pi)


@_conjugate_to(NormalGamma)
def normal_gamma(prior: Any, data: Any) -> Update:
    """The `NormalGamma` posterior of a mean and a precision, given ``data ~ Normal(mean, precision ** -0.5)``."""
    (data,) = _observations(data)
    size = data.shape[-1]
    count = prior.count + size
    loc = (prior.count * prior.loc + data.sum(-1)) / count
    squares = ((data - loc[..., None]) ** 2).sum(-1) + prior.count * (prior.loc - loc) ** 2
    precision, log_ratio = _update_gamma(prior, size / 2, squares / 2)
    posterior = NormalGamma(loc, count, precision.concentration, precision.rate)
    return posterior, log_ratio + (jnp.log(prior.count / count) - size * jnp.log(2 * jnp.pi)) / 2


def beta_from_moments(mean: Any, variance: Any) -> dist.Beta:
    """The Beta distribution with this mean and variance."""
    mean, variance = jnp.asarray(mean), jnp.asarray(variance)
    _require((variance > 0) & (variance < mean * (1 - mean)), "A Beta's variance lies between 0 and mean * (1 - mean).")
    size = mean * (1 - mean) / variance - 1
    return dist.Beta(mean * size, (1 - mean) * size)


def gamma_from_moments(mean: Any, variance: Any) -> dist.Gamma:
    """The Gamma distribution with this mean and variance."""
    mean, variance = jnp.asarray(mean), jnp.asarray(variance)
    _require((mean > 0) & (variance > 0), "A Gamma's mean and variance are positive.")
    return dist.Gamma(mean**2 / variance, mean / variance)


def _update_gamma(prior: Any, concentration: Any, rate: Any) -> tuple[dist.Gamma, Array]:
    """Add to a Gamma's parameters, and give the log ratio of the normalisations."""
    posterior = dist.Gamma(prior.concentration + concentration, prior.rate + rate)
    before, after = (gammaln(x.concentration) - x.concentration * jnp.log(x.rate) for x in (prior, posterior))
    return posterior, after - before


def _log_beta(a: Any, b: Any) -> Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def _observations(*arrays: Any) -> list[Array]:
    arrays = jnp.broadcast_arrays(*(jnp.atleast_1d(jnp.asarray(x, float)) for x in arrays))
    _require(jnp.isfinite(jnp.stack(arrays)), "The data hold NaN or infinity.")
    return list(arrays)


def _components(mixture: Any) -> list[dist.Distribution]:
    if isinstance(mixture, dist.MixtureGeneral):
        return mixture.component_distributions
    parts = mixture.component_distribution
    return [
        _map_parameters(lambda x, k=k: jnp.broadcast_to(x, parts.batch_shape)[..., k], parts)
        for k in range(mixture.mixture_size)
    ]


def _map_parameters(function: Callable[..., Any], *alike: Any) -> dist.Distribution:
    return type(alike[0])(**{name: function(*(getattr(x, name) for x in alike)) for name in alike[0].arg_constraints})


def _require(holds: Array, message: str) -> None:
    if not isinstance(holds, jax.core.Tracer) and not holds.all():
        raise InputError(message)
