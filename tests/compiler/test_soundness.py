"""Densities on which a careless rewrite changes a value or a gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import log_ndtr
from numpyro.infer.util import log_density
from scipy import special, stats

import numpyro_popreweight as pr

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_popreweight.ReweightingWarning")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def flat_hyperprior():
    return numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))


def as_density(function):
    """The population whose log density is ``function(x, a)``, for a column x and a hyperparameter a."""
    return pr.Density(lambda event, hyper: function(event["x"], hyper["a"]), hyperprior=flat_hyperprior)


def one_event(x):
    return pr.Catalog({"A": {"x": x}}, prior=pr.FLAT)


def assert_matches(result, log_weights, event="A"):
    """Compare an event's log Z and marginal weights with those that follow from log weights by (hyper draw, row)."""
    got = result["sample_stats_posterior_reweighted"]["log_evidence"].sel(event=event).values.ravel()
    expected = special.logsumexp(log_weights, axis=1) - np.log(log_weights.shape[1])
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-8, err_msg="log Z")
    expected = special.softmax(log_weights, axis=1).mean(0)
    np.testing.assert_allclose(pr.weights(result)[event], expected, rtol=0, atol=1e-8, err_msg="weights")


def log_likelihood(model, x):
    """One event's log Z as a function of a, through `marginalize`."""
    marginal = pr.marginalize(model, one_event(x))
    return lambda a: log_density(marginal, (), {}, {"a": a})[0]


def slope(model, x, at):
    return float(jax.grad(log_likelihood(model, x))(at))


# Values


def test_a_custom_jvp_named_logaddexp_keeps_its_own_meaning():
    @jax.custom_jvp
    def logaddexp(common, rare):
        return jnp.log(0.99 * jnp.exp(common) + 0.01 * jnp.exp(rare))

    logaddexp.defjvp(lambda values, tangents: jax.jvp(logaddexp.fun, values, tangents))

    x, a = np.random.default_rng(0).normal(2, 1, 500), np.linspace(-0.3, 0.3, 8)
    density = as_density(lambda x, a: logaddexp(-((x - a) ** 2) / 2, -((x - 3) ** 2) / 2))
    expected = np.log(0.99 * np.exp(-((x - a[:, None]) ** 2) / 2) + 0.01 * np.exp(-((x - 3) ** 2) / 2))
    assert_matches(pr.reweight({"a": a}, density, one_event(x)), expected)


def test_callbacks_that_differ_only_inside_a_large_array_are_told_apart():
    x, a, grid = np.random.default_rng(0).uniform(0, 4, 500), np.linspace(0, 0.5, 8), np.linspace(0, 4, 2001)

    def tabulated(look_up):
        def function(x, a):
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return jnp.log(jax.pure_callback(look_up, shape, x, vmap_method="expand_dims")) - a * x

        return as_density(function)

    for centre in (1.0, 3.0):
        look_up = partial(np.interp, xp=grid, fp=np.where(np.abs(grid - centre) < 0.5, 1.0, 0.01))
        result = pr.reweight({"a": a}, tabulated(look_up), one_event(x))
        assert_matches(result, np.log(look_up(x)) - a[:, None] * x)


def test_a_gather_in_a_plate_keeps_its_fill_value():
    def joint():
        a = numpyro.sample("a", dist.Normal(0, 1))
        with numpyro.plate("events", 2):
            kind = numpyro.sample("kind", dist.Poisson(2.0))
            is_high = jnp.array([True, False]).at[kind].get(mode="fill", fill_value=False)
            numpyro.sample("x", dist.Normal(jnp.where(is_high, a, -a), 1))

    rng, a = np.random.default_rng(0), np.linspace(1, 2, 8)
    events = {name: {"kind": rng.integers(0, 5, 500), "x": rng.normal(size=500)} for name in "AB"}
    result = pr.reweight({"a": a}, joint, pr.Catalog(events, prior=pr.FLAT))
    for name, event in events.items():
        centre = np.where(event["kind"] == 0, 1, -1) * a[:, None]
        assert_matches(result, stats.poisson.logpmf(event["kind"], 2) + stats.norm.logpdf(event["x"], centre), name)


def test_the_log_of_softplus_is_accurate_far_in_the_tail():
    x, a = np.random.default_rng(0).uniform(0, 2, 500), np.linspace(5, 5.5, 8)
    density = as_density(lambda x, a: jnp.log(jax.nn.softplus(10 * (x - a))))
    expected = np.log(np.log1p(np.exp(10 * (x - a[:, None]))))
    assert_matches(pr.reweight({"a": a}, density, one_event(x)), expected)


def test_the_floor_of_a_whole_power_is_exact():
    x, a = np.arange(1.0, 41), np.array([1.0, 2, 3])
    density = as_density(lambda x, a: -(jnp.floor(x**a) % 3))
    assert_matches(pr.reweight({"a": a}, density, one_event(x)), -(x.astype(int) ** a.astype(int)[:, None] % 3.0))


def test_the_floor_of_a_whole_quotient_is_exact():
    x, a = 49 * np.arange(1.0, 41), np.array([7.0, 49, 98])
    density = as_density(lambda x, a: -jnp.floor(x / a))
    assert_matches(pr.reweight({"a": a}, density, one_event(x)), -(x // a[:, None]))


# Derivatives


def test_the_gradient_of_a_power_is_right_at_exponent_zero():
    x = np.random.default_rng(0).uniform(0, 1, 500)
    got = slope(as_density(lambda x, a: jnp.log((a + 1) * x**a)), x, 0.0)
    assert got == pytest.approx(1 + np.log(x).mean(), abs=1e-6)


def test_the_gradient_of_log_ndtr_is_right_at_zero():
    x = np.random.default_rng(0).normal(1, 0.5, 500)
    got = slope(as_density(lambda x, a: log_ndtr(a * x) - x**2 / 2), x, 0.0)
    assert got == pytest.approx(np.sqrt(2 / np.pi) * np.average(x, weights=stats.norm.pdf(x)), abs=1e-6)


def test_the_gradient_of_a_truncated_power_law_is_right_at_index_minus_one():
    def population():
        numpyro.sample("x", dist.DoublyTruncatedPowerLaw(flat_hyperprior(), 5.0, 80.0))

    # At index -1, the derivative of log p is log x less its mean, which is the middle of the log bounds.
    x = np.array([8.0, 20, 45, 70])
    expected = np.average(np.log(x), weights=1 / x) - np.log(5 * 80) / 2
    assert slope(population, x, -1.0) == pytest.approx(expected, abs=1e-3)


def test_a_mixture_with_a_guarded_square_root_has_no_finite_wrong_gradient():
    def mixture(x, a):
        return jnp.log(0.5 * jnp.where(x > a, jnp.sqrt(x - a), 0) + 0.5 * jax.scipy.stats.norm.pdf(x, a))

    x, at, step = np.random.default_rng(0).uniform(0, 4, 100), 2.1, 1e-6
    above, below = (special.logsumexp(mixture(x, a)) for a in (at + step, at - step))
    got = slope(as_density(mixture), x, at)
    if not np.isnan(got):  # Plain JAX gives NaN, which is also an honest answer.
        assert got == pytest.approx((above - below) / (2 * step), abs=1e-4)


def test_marginalize_can_be_differentiated_in_forward_mode():
    def population():
        numpyro.sample("x", dist.Normal(flat_hyperprior(), 1))

    x, at = np.random.default_rng(0).normal(2, 1, 500), 0.1
    got = float(jax.jacfwd(log_likelihood(population, x))(at))
    assert got == pytest.approx(np.average(x - at, weights=stats.norm.pdf(x, at)), abs=1e-6)


@pytest.mark.filterwarnings("error::numpyro_popreweight.ReweightingWarning")
def test_a_custom_derivative_is_kept_in_a_plate():
    def joint():
        a = flat_hyperprior()
        with numpyro.plate("events", 2):
            x = numpyro.sample("x", dist.Normal())
            numpyro.sample("y", dist.Normal(log_ndtr(a * x)))

    x, y = np.random.default_rng(0).normal(1, 0.5, (2, 2, 300))
    marginal = pr.marginalize(joint, pr.Catalog([{"x": x[i], "y": y[i]} for i in (0, 1)], prior=pr.FLAT))

    def exact(a):
        return special.logsumexp(stats.norm.logpdf(x) + stats.norm.logpdf(y, special.log_ndtr(a * x)), axis=1).sum()

    def at(a):
        return log_density(marginal, (), {}, {"a": a})[0]

    assert float(jax.grad(at)(0.0)) == pytest.approx((exact(1e-6) - exact(-1e-6)) / 2e-6, abs=1e-6)
    assert float(jax.hessian(at)(0.5)) == pytest.approx((exact(0.501) - 2 * exact(0.5) + exact(0.499)) / 1e-6, abs=1e-4)


def test_a_guarded_square_root_in_a_mixture_has_its_gradient():
    def mixture(x, a):
        return jnp.log(jnp.where(x > a, jnp.sqrt(x - a), 0) + jnp.sqrt(jnp.maximum(a - 1 - x, 0)) + 0.1)

    x = np.random.default_rng(0).uniform(0, 4, 100)
    above, below = (special.logsumexp(mixture(x, a)) for a in (2.1 + 1e-6, 2.1 - 1e-6))
    at = log_likelihood(as_density(mixture), x)
    assert float(jax.grad(at)(2.1)) == pytest.approx((above - below) / 2e-6, abs=1e-6)
