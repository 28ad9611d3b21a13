"""Models and default priors that are easy to misread."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from numpyro.infer import SVI, Trace_ELBO
from readings import judge_generated
from scipy import special, stats

import numpyro_popreweight as pr

SHORT_FIT = {"num_chains": 1, "num_warmup": 200, "num_samples": 400, "progress": False}
PRIOR_WIDTH = 100.0
GRID = np.linspace(-5, 5, 11)

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_popreweight.ReweightingWarning")


@contextmanager
def right_or_refused(*names):
    """Let an InputError pass in place of the right answer, if it names one of these."""
    try:
        yield
    except pr.InputError as error:
        assert any(re.search(rf"\b{name}\b", str(error)) for name in names), f"names none of {names}: {error}"


def one_event(**columns):
    return pr.Catalog({"A": columns}, prior=pr.FLAT)


def assert_weights(result, log_weights, event="A", tolerance=1e-6):
    """Compare an event's marginal weights with those that follow from log weights by (hyper draw, row)."""
    expected = special.softmax(log_weights, axis=1).mean(0)
    distance = np.abs(pr.weights(result)[event] - expected).sum() / 2
    assert distance < tolerance, f"the weights are off by {distance:.3g} in total variation"


def normal_population():
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1))


# Default priors given as functions


def log_prior_of_global_width(columns):
    return dist.Normal(0, PRIOR_WIDTH).log_prob(columns["theta"])


def test_a_new_catalog_sees_the_current_value_of_a_global_in_its_log_prior(monkeypatch):
    theta, mu = np.random.default_rng(0).normal(2, 1, 2000), np.linspace(-0.1, 0.1, 8)
    for width in (100.0, 1.5):
        monkeypatch.setitem(globals(), "PRIOR_WIDTH", width)
        catalog = pr.Catalog({"A": {"theta": theta}}, log_prior=log_prior_of_global_width)
        result = pr.reweight({"mu": mu}, normal_population, catalog)
        assert_weights(result, stats.norm.logpdf(theta, mu[:, None]) - stats.norm.logpdf(theta, 0, width))


def test_a_callable_dataclass_serves_as_log_prior():
    @dataclass
    class NormalPrior:
        width: float

        def __call__(self, columns):
            return -0.5 * (columns["theta"] / self.width) ** 2

    theta, mu = np.random.default_rng(0).normal(2, 1, 2000), np.linspace(-0.1, 0.1, 8)
    catalog = pr.Catalog({"A": {"theta": theta}}, log_prior=NormalPrior(2.0))
    result = pr.reweight({"mu": mu}, normal_population, catalog)
    assert_weights(result, stats.norm.logpdf(theta, mu[:, None]) - stats.norm.logpdf(theta, 0, 2))


# The roles of sites


def test_a_non_centred_parameter_in_the_middle_of_a_chain_is_inverted_or_refused():
    def population():
        spread = numpyro.sample("spread", dist.LogNormal(0, 0.5))
        first = numpyro.sample("first", dist.Normal(0, 1))
        middle = numpyro.deterministic("middle", first + spread * numpyro.sample("eta", dist.Normal(0, 1)))
        numpyro.sample("last", dist.Normal(middle, 1))

    rng, error = np.random.default_rng(0), 0.4
    measured = rng.normal(0, [1, 2, 1], (10, 3)).cumsum(1)
    events = [
        {name: rng.normal(value, error, 1000) for name, value in zip(("first", "middle", "last"), row, strict=True)}
        for row in measured
    ]
    catalog = pr.Catalog(events, prior=pr.FLAT)

    # Given the spread, everything is jointly normal.
    log_posterior, means, steps = [], [], np.tril(np.ones((3, 3)))
    for spread in np.linspace(0.05, 6, 200):
        covariance = steps @ np.diag([1, spread**2, 1]) @ steps.T
        total = covariance + error**2 * np.eye(3)
        log_likelihood = stats.multivariate_normal(cov=total).logpdf(measured).sum()
        log_posterior.append(stats.lognorm.logpdf(spread, 0.5) + log_likelihood)
        means.append(measured @ np.linalg.solve(total, covariance)[:, 1])
    expected = special.softmax(log_posterior) @ np.array(means)

    with right_or_refused("middle", "eta"):
        result = pr.reweight(pr.fit(population, catalog, **SHORT_FIT), population, catalog)
        got = result["posterior_reweighted"]["middle"].mean(("chain", "draw"))
        np.testing.assert_allclose(got, expected, atol=0.2)


def test_a_pooled_site_named_like_a_column_is_shared_by_all_events_or_refused(data):
    def fully_pooled(at_bats, hits):
        phi = numpyro.sample("phi", dist.Uniform(0, 1))
        with numpyro.plate("players", len(at_bats)):
            numpyro.sample("hits", dist.Binomial(at_bats, probs=phi), obs=hits)

    table, rng = pd.read_csv(data / "classic/baseball_efron_morris.csv"), np.random.default_rng(0)
    at_bats, hits = table["At-Bats"].to_numpy(), table["Hits"].to_numpy()
    events = [{"phi": rng.beta(1 + k, 1 + n - k, 4000)} for n, k in zip(at_bats, hits, strict=True)]
    pooled = stats.beta(1 + hits.sum(), 1 + (at_bats - hits).sum())
    draws = {"phi": pooled.rvs(500, random_state=rng)}

    with right_or_refused("phi"):
        result = pr.reweight(draws, fully_pooled, pr.Catalog(events, prior=pr.FLAT), model_args=(at_bats, hits))
        got = result["posterior_reweighted"]["phi"].mean(("chain", "draw"))
        np.testing.assert_allclose(got, pooled.mean(), atol=0.01)


def test_a_deterministic_site_named_like_a_measured_column_is_constrained_by_it_or_refused(data):
    def equation_of_state():
        typical = numpyro.sample("typical", dist.Uniform(9, 15))
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        mass = numpyro.sample("mass", dist.Uniform(1, 2.3))
        numpyro.deterministic("radius", typical + slope * (mass - 1.4))

    path = data / "nicer_pulsars/mass_radius_samples.csv"
    catalog = pr.read_catalog(path, event_column="pulsar", prior=pr.FLAT)

    # Each pulsar's likelihood is its posterior density along the curve, here smoothed by 0.15 km.
    typical, slope = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(9, 15, 61), np.linspace(-3, 3, 21)))
    posterior = stats.norm.pdf(slope[:, 0])
    for _, pulsar in pd.read_csv(path).query("1 < mass < 2.3").groupby("pulsar"):
        residual = pulsar["radius"].to_numpy() - typical - slope * (pulsar["mass"].to_numpy() - 1.4)
        posterior *= np.exp(-0.5 * (residual / 0.15) ** 2).sum(1)
    mean = np.average(typical[:, 0], weights=posterior)
    sd = np.average((typical[:, 0] - mean) ** 2, weights=posterior) ** 0.5

    with right_or_refused("radius"):
        got = pr.fit(equation_of_state, catalog, parameters=["mass"], **SHORT_FIT)["posterior"]["typical"].values
        np.testing.assert_allclose([got.mean(), got.std()], [mean, sd], atol=0.25)


# Densities that are infinite somewhere


def test_a_point_mass_in_a_mixture_shrinks_the_event_or_is_refused():
    def spike_and_slab():
        share = numpyro.sample("share", dist.Uniform(0, 1))
        mixing, parts = dist.Categorical(jnp.array([share, 1 - share])), [dist.Delta(0.0), dist.Normal(0.0, 3.0)]
        numpyro.sample("theta", dist.MixtureGeneral(mixing, parts, support=dist.constraints.real))

    measured, share = 1.5, np.linspace(0.75, 0.85, 1000)
    catalog = one_event(theta=np.random.default_rng(0).normal(measured, 1, 4000))
    spike, slab = share * stats.norm.pdf(measured), (1 - share) * stats.norm.pdf(measured, 0, 10**0.5)
    expected = np.mean(slab / (spike + slab)) * 0.9 * measured

    with right_or_refused("theta"):
        result = pr.reweight({"share": share}, spike_and_slab, catalog)
        assert result["posterior_reweighted"]["theta"].values.mean() == pytest.approx(expected, abs=0.15)


def test_one_sample_where_the_density_is_infinite_does_not_move_the_fit_or_is_refused():
    def population():
        numpyro.sample("eccentricity", dist.Beta(numpyro.sample("a", dist.Uniform(0.1, 4)), 3.0))

    # Each eccentricity is measured by a binomial count, so the likelihood of a is beta-binomial.
    rng, trials = np.random.default_rng(1), 30
    counts = rng.binomial(trials, rng.beta(0.7, 3, 40))
    samples = rng.beta(1 + counts[:, None], 1 + trials - counts[:, None], (40, 300))
    event, row = np.unravel_index(samples.argmin(), samples.shape)
    samples[event, row] = 0.0
    grid = np.linspace(0.1, 4, 400)
    expected = special.softmax(stats.betabinom.logpmf(counts, trials, grid[:, None], 3).sum(1)) @ grid

    with right_or_refused(f"planet_{event}"):
        catalog = pr.Catalog({f"planet_{i}": {"eccentricity": x} for i, x in enumerate(samples)}, prior=pr.FLAT)
        got = pr.fit(population, catalog, **SHORT_FIT)["posterior"]["a"].values.mean()
        assert got == pytest.approx(expected, abs=0.12)


# numpyro.param


def centre_in_a_pytree():
    return numpyro.param("network", {"layer": {"bias": 0.0}})["layer"]["bias"]


def test_svi_trains_a_pytree_param_site_through_marginalize():
    def population():
        numpyro.sample("theta", dist.Normal(centre_in_a_pytree(), 1))

    rng = np.random.default_rng(0)
    measured = rng.normal(2, 2**0.5, 10)
    catalog = pr.Catalog([{"theta": rng.normal(x, 1, 1000)} for x in measured], prior=pr.FLAT)
    svi = SVI(pr.marginalize(population, catalog), lambda: None, numpyro.optim.Adam(0.05), Trace_ELBO())
    trained = svi.run(jax.random.key(0), 300, progress_bar=False).params
    assert float(trained["network"]["layer"]["bias"]) == pytest.approx(measured.mean(), abs=0.15)


def test_reweight_uses_the_trained_value_of_a_pytree_param_site():
    def population():
        numpyro.sample("theta", dist.Normal(centre_in_a_pytree(), numpyro.sample("tau", dist.LogNormal(0, 1))))

    theta, tau = np.random.default_rng(0).normal(1, 1, 2000), np.linspace(0.8, 1.2, 8)
    trained = {"network": {"layer": {"bias": jnp.asarray(2.0)}}}  # As in SVI's result.
    result = pr.reweight({"tau": tau} | trained, population, one_event(theta=theta))
    assert_weights(result, stats.norm.logpdf(theta, 2, tau[:, None]))


# Supports

BOUNDED_BY_THEIR_BASE = {
    "shifted_exponential": (
        lambda a: dist.TransformedDistribution(dist.Exponential(1.0), AffineTransform(a, 1.0)),
        lambda x, a: stats.expon.logpdf(x, a),
    ),
    "log_uniform": (
        lambda a: dist.TransformedDistribution(dist.Uniform(0.0, jnp.log(a)), ExpTransform()),
        lambda x, a: stats.loguniform.logpdf(x, 1, a),
    ),
    "folded_uniform": (
        lambda a: dist.FoldedDistribution(dist.Uniform(-1.0, a)),
        lambda x, a: np.logaddexp(stats.uniform.logpdf(x, -1, a + 1), stats.uniform.logpdf(-x, -1, a + 1)),
    ),
}


@pytest.mark.parametrize("case", BOUNDED_BY_THEIR_BASE)
def test_a_transformed_distribution_keeps_the_bounds_of_its_base_with_validation_off(case):
    distribution, log_density = BOUNDED_BY_THEIR_BASE[case]

    def population():
        numpyro.sample("x", distribution(numpyro.sample("a", dist.Uniform(1.5, 3))))

    x, a = np.random.default_rng(0).uniform(0.1, 6, 2000), np.linspace(2, 2.1, 8)
    with numpyro.validation_enabled(False):
        result = pr.reweight({"a": a}, population, one_event(x=x))
    assert_weights(result, log_density(x, a[:, None]))


def test_a_masked_site_does_not_truncate_its_column():
    def population(has_excess):
        scale = numpyro.sample("scale", dist.LogNormal(0, 1))
        numpyro.sample("x", dist.Normal(0, scale))
        with numpyro.handlers.mask(mask=has_excess):
            numpyro.sample("excess", dist.HalfNormal(scale))

    (x, excess), scale = np.random.default_rng(0).normal(size=(2, 2000)), np.linspace(1, 2, 8)
    catalog = pr.Catalog({"A": {"x": x, "excess": excess}}, prior=pr.FLAT, covariates={"has_excess": [False]})
    assert_weights(pr.reweight({"scale": scale}, population, catalog), stats.norm.logpdf(x, 0, scale[:, None]))


# Each log density is in NumPy, up to a term in the hyperparameter alone.
CONSTRAINED = {
    "ZeroSumNormal": (lambda a: dist.ZeroSumNormal(a, (4,)), lambda x, a: -0.5 * (x**2).sum(-1) / a**2),
    "LKJ": (lambda a: dist.LKJ(3, a), lambda x, a: (a - 1) * np.linalg.slogdet(x)[1]),
    "LKJCholesky": (lambda a: dist.LKJCholesky(2, a), lambda x, a: 2 * (a - 1) * np.log(x[:, 1, 1])),
}


@pytest.mark.parametrize("case", CONSTRAINED)
def test_float32_samples_of_a_constrained_site_keep_their_rows(case):
    distribution, log_density = CONSTRAINED[case]

    def population():
        numpyro.sample("x", distribution(numpyro.sample("a", dist.Uniform(1, 3))))

    with jax.enable_x64(False):
        x = np.asarray(distribution(1.5).sample(jax.random.key(0), (2000,)))
    a = np.linspace(1.5, 2, 8)
    result = pr.reweight({"a": a}, population, one_event(x=x))
    assert_weights(result, log_density(x.astype(float), a[:, None]), tolerance=1e-3)


def test_von_mises_takes_angles_from_zero_to_two_pi():
    def population():
        numpyro.sample("angle", dist.VonMises(numpyro.sample("direction", dist.Uniform(-np.pi, np.pi)), 0.5))

    angle, direction = np.random.default_rng(0).vonmises(3, 4, 2000) % (2 * np.pi), np.linspace(2, 3, 8)
    result = pr.reweight({"direction": direction}, population, one_event(angle=angle))
    assert_weights(result, 0.5 * np.cos(angle - direction[:, None]))


# Array operations


def product_by_unpacking(v):
    a, b = v.T
    return a * b


def product_by_split(v):
    a, b = jnp.split(v, 2, axis=1)
    return (a * b)[:, 0]


def product_by_tile(v):
    return jnp.tile(v, (1, 2))[:, 2] * v[:, 1]


def product_by_reversal(v):
    return (v[:, ::-1] * v)[:, 0]


def product_by_cumprod(v):
    return jnp.cumprod(v, axis=1)[:, 1]


@pytest.mark.parametrize(
    "product", [product_by_unpacking, product_by_split, product_by_tile, product_by_reversal, product_by_cumprod]
)
def test_a_plate_allows_operations_along_the_axis_that_is_not_the_events(product):
    def joint():
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.plate("events", 3):
            v = numpyro.sample("v", dist.Normal(mu, 1).expand([2]).to_event(1))
            numpyro.sample("y", dist.Normal(product(v), 1))

    rng, mu = np.random.default_rng(0), np.linspace(0, 0.5, 8)
    events = {name: {"v": rng.normal(size=(500, 2)), "y": rng.normal(size=500)} for name in "ABC"}
    result = pr.reweight({"mu": mu}, joint, pr.Catalog(events, prior=pr.FLAT))
    for name, event in events.items():
        of_v = stats.norm.logpdf(event["v"], mu[:, None, None]).sum(-1)
        assert_weights(result, of_v + stats.norm.logpdf(event["y"], event["v"].prod(1)), name)


def test_a_one_sample_density_may_sum_a_vector_column_and_add_a_scalar_column():
    def log_density(event, hyper):
        normal = dist.Normal(hyper["mu"], 1)
        return normal.log_prob(event["v"]).sum() + normal.log_prob(event["x"])

    rng, mu = np.random.default_rng(0), np.linspace(0, 0.5, 8)
    v, x = rng.normal(size=(2000, 3)), rng.normal(size=2000)
    result = pr.reweight({"mu": mu}, pr.Density(log_density), one_event(v=v, x=x))
    assert_weights(result, stats.norm.logpdf(v, mu[:, None, None]).sum(-1) + stats.norm.logpdf(x, mu[:, None]))


def test_a_density_may_close_over_a_random_key():
    key = jax.random.key(0)

    def log_density(event, hyper):
        points = jax.random.uniform(key, (50,), jnp.float32)  # The density is normalised by Monte Carlo.
        return -hyper["rate"] * event["x"] - jnp.log(jnp.exp(-hyper["rate"] * points).mean())

    x, rate = np.random.default_rng(0).uniform(0, 1, 2000), np.linspace(0.5, 3, 8)
    result = pr.reweight({"rate": rate}, pr.Density(log_density), one_event(x=x))
    assert_weights(result, -rate[:, None] * x)


# More of the same kinds


def test_a_deterministic_site_may_repeat_a_column_but_not_contradict_it(rng):
    def population():
        numpyro.deterministic("double", 2 * numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal()))))

    theta, mu = rng.normal(size=500), np.linspace(0, 0.5, 8)
    result = pr.reweight({"mu": mu}, population, one_event(theta=theta, double=(2 * theta).astype(np.float32)))
    assert_weights(result, stats.norm.logpdf(theta, mu[:, None]))
    with pytest.raises(pr.InputError, match="fixes the column 'double'"):
        pr.reweight({"mu": mu}, population, one_event(theta=theta, double=rng.normal(2 * theta)), smooth=False)


@pytest.mark.parametrize(
    "site",
    [
        lambda mu: numpyro.deterministic("spin", 0.0),
        lambda mu: numpyro.deterministic("spin", 2 * mu),
        lambda mu: numpyro.sample("spin", dist.Normal(), obs=0.0),
    ],
    ids=["constant", "shared", "conditioned"],
)
@pytest.mark.parametrize("parameters", [None, ["theta"]])
def test_a_measured_column_is_never_dropped_for_a_fixed_value(site, parameters, rng):
    def population():
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("theta", dist.Normal(mu))
        site(mu)

    catalog = one_event(theta=rng.normal(size=100), spin=rng.normal(size=100))
    with pytest.raises(pr.InputError, match="'spin'"):
        pr.reweight({"mu": np.linspace(0, 1, 8)}, population, catalog, parameters=parameters)


@pytest.mark.parametrize("verb", ["reweight", "marginalize"])
def test_samples_rounded_to_two_decimals_keep_their_weight_at_an_infinite_bound(verb, rng):
    def population():
        numpyro.sample("e", dist.Beta(numpyro.sample("a", dist.Uniform(0.1, 4)), 3.0))

    catalog = one_event(e=rng.beta(1, 31, 20_000).round(2))  # No success in 30 trials: one sample in seven is 0.
    if verb == "reweight":
        found = pr.reweight({"a": [0.5]}, population, catalog)["sample_stats_posterior_reweighted"]["log_evidence"]
    else:
        given = numpyro.handlers.substitute(pr.marginalize(population, catalog), {"a": 0.5})
        found = numpyro.handlers.trace(given).get_trace()["log_evidence"]["value"]
    # Without those rows it would be 0.75 lower.
    assert found.item() == pytest.approx(np.log(31 * stats.betabinom.pmf(0, 30, 0.5, 3)), abs=0.1)


def test_a_sample_on_a_bound_where_the_default_prior_is_infinite(rng):
    def population():
        numpyro.sample("p", dist.Beta(numpyro.sample("a", dist.Uniform(1, 4)), 2.0))

    p = np.append(rng.beta(0.5, 5.5, 20_000), 0)
    result = pr.reweight({"a": [2.0]}, population, pr.Catalog({"A": {"p": p}}, prior={"p": dist.Beta(0.5, 0.5)}))
    assert pr.weights(result)["A"] @ p == pytest.approx(2 / 9, abs=0.01)


def test_a_mixture_of_one_family_keeps_each_components_bounds(rng):
    def population():
        high = numpyro.sample("a", dist.Uniform(1, 3)) * jnp.array([1, 2])
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.3, 0.7])), dist.Exponential(high)))

    x, a = rng.normal(1, 1, 500), np.linspace(1, 2, 8)[:, None]
    with numpyro.validation_enabled(False), np.errstate(divide="ignore"):
        expected = np.log(0.3 * stats.expon.pdf(x, 0, 1 / a) + 0.7 * stats.expon.pdf(x, 0, 0.5 / a))
        assert_weights(pr.reweight({"a": a[:, 0]}, population, one_event(x=x)), expected)


def test_a_tie_that_acts_only_in_a_far_tail_is_refused(rng):
    def joint():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("events", 4):
            x = numpyro.sample("x", dist.Normal(mu))
            numpyro.sample("y", dist.Normal(jnp.where(x[np.array([0, 1, 3, 2])] > 2.6, 3, jnp.interp(x, GRID, GRID))))

    catalog = pr.Catalog([{"x": x, "y": y} for x, y in rng.normal(size=(4, 2, 300))], prior=pr.FLAT)
    with pytest.raises(pr.InputError, match="'y' cannot be split"):
        pr.reweight({"mu": np.linspace(0, 1, 8)}, joint, catalog)


def test_a_reflected_component_keeps_its_side(rng):
    def population():
        a = numpyro.sample("a", dist.Uniform(1, 3))
        reflected = dist.TransformedDistribution(
            dist.Exponential(), AffineTransform(0.0, -a, dist.constraints.positive)
        )
        parts = [reflected, dist.Normal(a)]
        numpyro.sample(
            "x", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), parts, support=dist.constraints.real)
        )

    x, a = rng.normal(size=500), np.linspace(1, 2, 8)[:, None]
    expected = np.log(stats.expon.pdf(-x, 0, a) + stats.norm.pdf(x, a))
    assert_weights(pr.reweight({"a": a[:, 0]}, population, one_event(x=x)), expected)


def test_a_uniform_background_of_angles_covers_every_turn(rng):
    def population():
        parts = [dist.VonMises(numpyro.sample("a", dist.Normal()), 2.0), dist.Uniform(-np.pi, np.pi)]
        numpyro.sample(
            "x", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), parts, support=dist.constraints.circular)
        )

    x, a = rng.uniform(0, 2 * np.pi, 500), np.linspace(1, 2, 8)[:, None]
    expected = np.log(stats.vonmises.pdf(x, 2, a) + 0.5 / np.pi)
    assert_weights(pr.reweight({"a": a[:, 0]}, population, one_event(x=x)), expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_model_is_right_or_refused(seed):
    assert judge_generated(seed) in ("right", "refused")
