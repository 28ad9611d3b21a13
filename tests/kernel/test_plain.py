"""The plain path: it agrees with the compiled one, and takes over when that cannot be trusted."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, assert_weights, few_samples, group, normal_draws, normal_model
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import log_ndtr, xlogy
from numpyro.infer.util import log_density
from scipy import special, stats
from test_models import CASES, EVENTS, HYPER

import numpyro_popreweight as pr
from numpyro_popreweight.compiler import stages
from numpyro_popreweight.compiler.graph import apply, rewrite
from numpyro_popreweight.kernel import executables
from numpyro_popreweight.population import model as model_module

EXAMPLES = int(os.environ.get("POPREWEIGHT_EXAMPLES", 6))
SLOWER = "right but slower"


@pytest.fixture(autouse=True)
def no_compiled_code():
    executables._slot.cache_clear()
    yield
    executables._slot.cache_clear()


def break_rewrites(monkeypatch, spoil):
    def rule(node):
        return apply(spoil, node) if node.op == "sub" and node.mixed and not node.operands[0].mixed else node

    monkeypatch.setattr(stages, "cheapen", lambda output: rewrite(output, rule))


def expected_normal(catalog, name):
    draws = normal_draws()
    return stats.norm(draws["mu"][:, None], draws["tau"][:, None]).logpdf(catalog[name]["theta"])


@pytest.mark.parametrize(
    "spoil", [lambda x: x * (1 + 1e-5), lambda x: jnp.minimum(x, 4.5)], ids=["slightly", "in the far tail"]
)
def test_a_wrong_rewrite_is_caught(spoil, catalog, monkeypatch):
    break_rewrites(monkeypatch, spoil)
    with pytest.warns(pr.ReweightingWarning, match=f"{SLOWER}.*compiled log"):
        idata = pr.reweight(normal_draws(), normal_model, catalog)
    assert_weights(idata, "A", expected_normal(catalog, "A"))


def test_a_remote_worker_follows_the_choice(catalog, result, monkeypatch):
    break_rewrites(monkeypatch, lambda x: 2 * x)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        pytest.warns(pr.ReweightingWarning, match=SLOWER),
    ):
        model = pr.Density(lambda e, h: dist.Normal(h["mu"], h["tau"]).log_prob(e["theta"]))
        assert group(pr.reweight(normal_draws(), model, catalog, executor=executor)).equals(group(result))


def test_a_wrong_gradient_is_caught(catalog, monkeypatch):
    break_rewrites(monkeypatch, jax.lax.stop_gradient)
    with jax.enable_x64(True), pytest.warns(pr.ReweightingWarning, match=f"{SLOWER}.*gradient in 'mu'"):
        model = pr.marginalize(normal_model, catalog.select("A"))
        slope = jax.grad(lambda mu: log_density(model, (), {}, {"mu": mu, "tau": 1.0})[0])(0.0)
    theta = catalog["A"]["theta"]
    assert slope == pytest.approx(np.average(theta, weights=stats.norm.pdf(theta)), 1e-10)


def test_an_unknown_xla_option_costs_time_only(catalog, monkeypatch):
    def model():
        numpyro.sample("theta", dist.TruncatedNormal(numpyro.sample("mu", dist.Normal(0, 2)), 1, low=-1.0))

    monkeypatch.setattr(executables, "compiler_options", lambda optimise: {"xla_no_such_option": 1})
    with pytest.warns(pr.ReweightingWarning, match=f"{SLOWER}.*xla_no_such_option"):
        assert_weights(pr.reweight(normal_draws(), normal_model, catalog), "B", expected_normal(catalog, "B"))
    with pytest.warns(pr.ReweightingWarning, match=SLOWER):
        fitted = pr.fit(model, catalog, num_warmup=200, num_chains=1)
    mu = np.linspace(-9, 6, 300)[:, None]
    log_evidence = [
        special.logsumexp(stats.truncnorm(-1 - mu, np.inf, mu).logpdf(catalog[x]["theta"]), 1) for x in catalog
    ]
    assert_mean(
        group(fitted, "posterior")["mu"].values, special.softmax(sum(log_evidence) - mu[:, 0] ** 2 / 8) @ mu[:, 0]
    )


def sorted_in_a_plate(axis):
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("event", 3):
            v = numpyro.sample("v", dist.Normal(mu).expand([2]).to_event(1))
            numpyro.sample("theta", dist.Normal(jnp.sort(v, axis)[:, 0]))

    return model


@few_samples
def test_an_unknown_primitive_in_a_plate():
    catalog, mu = pr.Catalog(EVENTS, prior=pr.FLAT), HYPER["mu"][:, None]
    with pytest.warns(pr.ReweightingWarning, match=f"{SLOWER}.*plate"):
        idata = pr.reweight(HYPER, sorted_in_a_plate(1), catalog)
    for name, t in EVENTS.items():
        assert_weights(
            idata, name, stats.norm(mu[..., None]).logpdf(t["v"]).sum(-1) + stats.norm(t["v"].min(1)).logpdf(t["theta"])
        )
    with pytest.raises(pr.InputError, match="'theta' cannot be split"):
        pr.reweight(HYPER, sorted_in_a_plate(0), catalog)


@few_samples
@pytest.mark.parametrize(
    "case", ["dependent, joint", "vector", "discrete, joint", "covariate", "non-centred by hand", "density for arrays"]
)
def test_the_plain_path_gives_scipys_weights(case, monkeypatch):
    monkeypatch.setattr(model_module, "sweep_disagreement", lambda *_: "it is told to")
    model, catalog, expected = CASES[case]
    with pytest.warns(pr.ReweightingWarning, match=SLOWER):
        idata = pr.reweight(HYPER, model, catalog)
    for position, name in enumerate(catalog):
        assert_weights(idata, name, expected(EVENTS[name], position))


# In these, a disagreement between the two paths is a warning, which the suite makes an error.

UNARY = [
    jnp.tanh, jnp.abs, jnp.square, jax.nn.softplus, jax.nn.sigmoid, jax.nn.relu, log_ndtr, jnp.floor,
    lambda a: jnp.log(0.1 + abs(a)),
    lambda a: jnp.log1p(a * a), lambda a: jnp.exp(-abs(a)), lambda a: jnp.sqrt(abs(a)),
]  # fmt: skip
BINARY = [
    jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp,
    lambda a, b: a / (1 + abs(b)), lambda a, b: (0.5 + abs(a)) ** jnp.tanh(b), lambda a, b: xlogy(a, 1 + abs(b)),
    lambda a, b: jnp.where(a > b, jnp.sqrt(a - b), 0.0), lambda a, b: jnp.stack([a, b]).cumsum().prod(),
]  # fmt: skip
EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "y", "a", "b", "c"]),
    lambda inner: st.tuples(st.sampled_from(UNARY), inner) | st.tuples(st.sampled_from(BINARY), inner, inner),
    max_leaves=5,
)


def value_of(expression, names):
    if isinstance(expression, str):
        return names[expression]
    return expression[0](*(value_of(part, names) for part in expression[1:]))


def both_verbs(model, catalog, hyper):
    with jax.enable_x64(True):
        pr.marginalize(model, catalog)
    return pr.reweight(hyper, model, catalog, on_empty="nan")


@pytest.mark.filterwarnings("ignore:Too few")
@settings(max_examples=EXAMPLES)
@given(st.sampled_from(BINARY), EXPRESSIONS, EXPRESSIONS, st.sampled_from(UNARY))
def test_random_densities(join, first, second, outer):
    def function(event, hyper):
        names = event | hyper
        body = outer(join(value_of(first, names) + names["x"], value_of(second, names) * names["a"]))
        return jnp.where(names["y"] > names["b"] - 2, jnp.log(1e-3 + abs(body)) - jnp.tanh(body), -jnp.inf)

    def hyperprior():
        return [numpyro.sample(name, dist.Uniform(-1, 1)) for name in "ab"]

    rng = np.random.default_rng(0)
    table, hyper = {name: rng.normal(size=40) for name in "xy"}, {name: rng.uniform(-1, 1, 16) for name in "ab"}
    catalog = pr.Catalog({"A": table}, prior=pr.FLAT, covariates={"c": [0.7]})
    idata = both_verbs(pr.Density(function, hyperprior=hyperprior), catalog, hyper)
    with jax.enable_x64(True):
        at_row = jax.vmap(lambda row, draw: function(row | {"c": 0.7}, draw), (0, None))
        assert_weights(idata, "A", np.asarray(jax.jit(jax.vmap(at_row, (None, 0)))(table, hyper)))


def inside(distribution, rng):
    if distribution.is_discrete:
        return rng.integers(0, 9, 40)
    onto = dist.biject_to(distribution.support)
    return np.asarray(onto(rng.normal(size=(40, *onto.inverse_shape(distribution.event_shape)))))


FAMILIES = [
    dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel, dist.LogNormal, dist.Gamma, dist.InverseGamma,
    dist.Beta, dist.Kumaraswamy, dist.Weibull, dist.Pareto, dist.Gompertz, dist.VonMises, dist.SoftLaplace,
    dist.GammaPoisson, dist.NegativeBinomial2,
    lambda a, b: dist.StudentT(1 + b, a, b), lambda a, b: dist.AsymmetricLaplace(0.0, a, b),
    lambda a, b: dist.TruncatedNormal(a, b, low=0.0, high=3.0), lambda a, b: dist.LogUniform(a, a + 3 * b),
    lambda a, b: dist.BetaBinomial(a, b, 9), lambda a, b: dist.ZeroInflatedPoisson(a / 3, b),
    lambda a, b: dist.Dirichlet(jnp.stack([a, b, a + b])), lambda a, b: dist.FoldedDistribution(dist.Normal(a, b)),
    lambda a, b: dist.MultivariateStudentT(3 + a, jnp.zeros(2), b * jnp.eye(2)),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:Too few")
@settings(max_examples=EXAMPLES)
@given(st.sampled_from(FAMILIES), st.integers(0, 1000))
def test_numpyros_distributions(family, seed):
    def model():
        numpyro.sample("x", family(*(numpyro.sample(name, dist.Uniform(0.5, 2)) for name in "ab")))

    rng = np.random.default_rng(seed)
    hyper = {name: rng.uniform(0.5, 2, 16) for name in "ab"}
    with jax.enable_x64(True):
        x = inside(family(1.2, 1.5), rng)
        at_draw = jax.vmap(lambda a, b: jnp.where(family(a, b).support(x), family(a, b).log_prob(x), -jnp.inf))
        expected = np.asarray(jax.jit(at_draw)(*hyper.values()))
    assert_weights(both_verbs(model, pr.Catalog({"A": {"x": x}}, prior=pr.FLAT), hyper), "A", expected)
