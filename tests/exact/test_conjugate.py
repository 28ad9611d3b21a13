import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_weights, few_samples
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import numpyro_popreweight as pr
from numpyro_popreweight import conjugate

DATA = np.array([0.3, 1.9, 1.1])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def mixing():
    return dist.Categorical(np.array([0.3, 0.7]))


CASES = [
    (conjugate.beta_binomial, lambda a, b: dist.Beta(a, b), (3, 10), (0, 1), lambda p: stats.binom.logpmf(3, 10, p)),
    (
        conjugate.poisson_gamma,
        dist.Gamma,
        ([2, 5], [1, 3]),
        (0, 40),
        lambda r: stats.poisson.logpmf([2, 5], r[:, None] * [1, 3]).sum(1),
    ),
    (
        conjugate.normal_normal,
        dist.Normal,
        (DATA, [1, 2, 3]),
        (-30, 30),
        lambda m: stats.norm.logpdf(DATA, m[:, None], [1, 2, 3]).sum(1),
    ),
    (
        conjugate.normal_precision,
        dist.Gamma,
        (DATA, 1),
        (0, 40),
        lambda t: stats.norm.logpdf(DATA, 1, t[:, None] ** -0.5).sum(1),
    ),
]
PRIORS = [
    lambda family: family(2.0, 3.0),
    lambda family: dist.MixtureSameFamily(mixing(), family(np.array([2.0, 6.0]), 3.0)),
    lambda family: dist.MixtureGeneral(mixing(), [family(2.0, 3.0), family(6.0, 2.0)]),
]


@pytest.mark.parametrize("make_prior", PRIORS)
@pytest.mark.parametrize(("update", "family", "data", "span", "log_likelihood"), CASES)
def test_posterior_and_evidence_match_quadrature(update, family, data, span, log_likelihood, make_prior):
    step = np.ptp(span) / 20_000
    prior, grid = make_prior(family), span[0] + step * (np.arange(20_000) + 0.5)
    joint = np.exp(prior.log_prob(grid) + log_likelihood(grid))
    posterior = update(prior, *data)
    assert type(posterior) is type(prior)
    assert conjugate.log_evidence(update, prior, *data) == pytest.approx(np.log(joint.sum() * step), abs=1e-5)
    np.testing.assert_allclose(np.exp(posterior.log_prob(grid)), joint / joint.sum() / step, rtol=1e-4, atol=1e-200)


@given(st.lists(st.floats(-9, 9), min_size=4, max_size=4), st.floats(-3, 3), st.floats(0.1, 5))
def test_normal_gamma_obeys_bayes_theorem_at_any_point(data, mean, precision):
    prior, point = conjugate.NormalGamma(0.5, 2.0, 3.0, 1.5), np.array([mean, precision])
    log_prior = stats.gamma.logpdf(precision, 3, scale=1 / 1.5) + stats.norm.logpdf(mean, 0.5, (2 * precision) ** -0.5)
    right = conjugate.normal_gamma(prior, data).log_prob(point) + conjugate.log_evidence(
        conjugate.normal_gamma, prior, data
    )
    assert log_prior + stats.norm.logpdf(data, mean, precision**-0.5).sum() == pytest.approx(float(right))


def test_normal_gamma_samples_its_marginals():
    prior = conjugate.NormalGamma(0.5, 2.0, 3.0, 1.5)
    draws = np.asarray(prior.sample(jax.random.key(0), (5000,)))
    assert stats.kstest(draws[:, 0], stats.t(6, 0.5, 0.5).cdf).pvalue > 1e-3
    assert stats.kstest(draws[:, 1], stats.gamma(3, scale=1 / 1.5).cdf).pvalue > 1e-3


def test_batches():
    posterior = conjugate.poisson_gamma(dist.Gamma(2, 1).expand([2]), [[1, 2, 3], [0, 0, 1]])
    np.testing.assert_allclose(posterior.mean, [8 / 4, 3 / 4])
    mixture = conjugate.beta_binomial(PRIORS[1](dist.Beta), np.array([0, 3, 9]), 10)
    assert mixture.mean[1] == pytest.approx(conjugate.beta_binomial(PRIORS[1](dist.Beta), 3, 10).mean)


def test_elicitation():
    posterior = conjugate.beta_binomial(conjugate.beta_from_moments(0.4, 0.01), 15, 20)
    np.testing.assert_allclose([posterior.concentration1, posterior.concentration0], [24.2, 18.8])
    gamma = conjugate.gamma_from_moments(3, 2)
    np.testing.assert_allclose([gamma.mean, gamma.variance], [3, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda: conjugate.beta_binomial(dist.Normal(), 1, 2),
        lambda: conjugate.beta_binomial(dist.Beta(5, 5), 3, 2),
        lambda: conjugate.poisson_gamma(dist.Gamma(5), [-1]),
        lambda: conjugate.normal_normal(dist.Normal(), [np.nan], 1),
        lambda: conjugate.beta_from_moments(0.5, 0.3),
        lambda: pr.jeffreys(lambda top: dist.Uniform(0, top))(1.0),
    ],
)
def test_bad_input(call):
    with pytest.raises(pr.InputError):
        call()


X = np.array([1e-3, 0.2, 0.9])


@pytest.mark.parametrize(
    ("likelihood", "theta", "information"),
    [
        (dist.Poisson, [X * 1e4], 1e-4 / X),
        (lambda p: dist.Binomial(12, p), [X], 12 / X / (1 - X)),
        (lambda p: dist.Bernoulli(p).expand([3]).to_event(1), [X], 3 / X / (1 - X)),
        (lambda p: dist.Geometric(p), [X], 1 / X**2 / (1 - X)),
        (lambda m: dist.NegativeBinomial2(m, 3.0), [X * 1e3], 1 / (X * 1e3 + (X * 1e3) ** 2 / 3)),
        (dist.Exponential, [X], X**-2),
        (lambda s: dist.Cauchy(5, s), [X], X**-2 / 2),
        (lambda m: dist.Normal(m * np.array([1, 2]), 3), [X * 1e4], np.full(3, 5 / 9)),
        (dist.Normal, [X + 100, X], 2 * X**-4),
        (lambda theta: dist.Normal(theta[0], theta[1]), [np.stack([X, X], 1)], 2 * X**-4),
        (dist.Gamma, [X + 1, X], ((X + 1) * special.polygamma(1, X + 1) - 1) / X**2),
        (lambda s: dist.MultivariateNormal(jnp.zeros(2), s * np.eye(2)), [X], X**-2),
    ],
)
def test_jeffreys(likelihood, theta, information):
    np.testing.assert_allclose(jax.jit(pr.jeffreys(likelihood))(*theta), np.log(information) / 2, atol=1e-3)


@few_samples
@pytest.mark.parametrize("as_prior", [lambda f: {"prior": {"rate": f}}, lambda f: {"log_prior": f}])
def test_jeffreys_as_a_default_prior(as_prior, rng):
    rate = rng.gamma(3.5, size=50)
    catalog = pr.Catalog([{"rate": rate, "other": rate + 1}], **as_prior(pr.jeffreys(lambda rate: dist.Poisson(rate))))
    idata = pr.reweight({"b": [2.0]}, pr.Density(lambda e, h: -h["b"] * e["rate"]), catalog)
    assert_weights(idata, "0", (-2 * rate + np.log(rate) / 2)[None])


def test_jeffreys_has_the_gradient_that_a_model_needs():
    assert jax.grad(pr.jeffreys(lambda p: dist.Binomial(5, p)))(0.2) == pytest.approx(-0.5 / 0.2 + 0.5 / 0.8)
    assert jax.grad(pr.jeffreys(lambda s: dist.Normal(0, s)))(2.0) == pytest.approx(-0.5, rel=1e-4)
